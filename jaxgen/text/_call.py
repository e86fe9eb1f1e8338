"""The arguments of one call of a pipeline, checked and resolved."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen._core.arguments import whole_number
from jaxgen._protocols.model import Model
from jaxgen.config._fields import LENGTHS
from jaxgen.config._read import overlay, read_config
from jaxgen.decode._request.drafts import Draft
from jaxgen.decode._request.plan import Plan, make_plan
from jaxgen.text._prompts.chats import Chat, Tool, template_arguments
from jaxgen.text._prompts.forms import Prompt, blame
from jaxgen.text._prompts.intake import Intake
from jaxgen.text._rules import ban, constrain, strings
from jaxgen.text._seeds import Seeds
from jaxgen.text._tokens.detokenize import Detokenizer
from jaxgen.text._tokens.languages import Languages
from jaxgen.text._tokens.stop_strings import StopStrings, stop_strings
from jaxgen.text._tokens.tokenizer import Tokenizer
from jaxgen.text._tokens.transcript import Transcript
from jaxgen.transforms._base import TransformLike, as_transform

BATCH_SIZE = 16
_NEW_TOKENS = 256


@dataclasses.dataclass(frozen=True)
class Job:
    """A prompt that is ready to run.

    Attributes:
        index: Its place among the caller's prompts.
        ids: The model's input.
        budget: The most tokens that it may get.
        plan: Only jobs that have the same one run together.
        lead: What its results' texts start with.
        context: The tokens that the new text goes on from; none if it is a text of its own.
        cached_tokens: How many of `ids` are not read for it.
    """

    index: int
    ids: list[int]
    budget: int
    plan: Plan
    lead: str = ""
    context: Sequence[int] = ()
    cached_tokens: int = 0


class Call:
    """Takes the arguments of `Pipeline.__call__`.

    Attributes:
        plan: That of every prompt but a chat.
        negative_ids: The one row that guidance steers away from, if the caller gave one.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        config: object,
        /,
        *,
        transform: "TransformLike | None" = None,
        strategy: decode.Strategy | None = None,
        draft: Draft | None = None,
        stop_when: Callable[[tx.Context], Array] | None = None,
        top_logprobs: int | None = None,
        seed: int | Iterable[int] | None = None,
        stop: str | Iterable[str] | None = None,
        bad_words: str | Iterable[str] | None = None,
        choices: Iterable[str] | None = None,
        regex: str | None = None,
        json_schema: Mapping[str, Any] | str | type | None = None,
        negative_prompt: Prompt | None = None,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
        include_prompt: bool = False,
        skip_special_tokens: bool = True,
        batch_size: int = BATCH_SIZE,
        progress: bool = False,
        **fields: object,
    ) -> None:
        if include_prompt and model.is_encoder_decoder:
            raise ValueError("include_prompt is for decoders: an encoder-decoder's text does not go on from its source")
        self.model, self.tokenizer, self.seeds, self.progress = model, tokenizer, Seeds(seed), progress
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._include_prompt, self._skip_special = include_prompt, skip_special_tokens

        languages = Languages(tokenizer, src_lang, tgt_lang)
        keywords = read_config(fields)
        if both := languages.settings.keys() & keywords.keys():
            raise ValueError(f"tgt_lang sets {both.pop()}: pass one of them")
        if stop is not None:
            keywords["stop_strings"] = keywords.get("stop_strings", []) + strings("stop", stop)
        own_config = read_config({} if config is None else config, excused=model.generation_config)
        given = overlay(keywords | languages.settings, own_config)
        self.stops = _configured_stops(given, model.generation_config)
        # A special token is usually left out of the text, where no search for a stop string would find it.
        self._stop_tokens = {token for token, text in tokenizer.special.items() if text in self.stops}
        self._intake = Intake(model, tokenizer, given, template_arguments(tools, chat_template_kwargs), languages)

        constraint = constrain(tokenizer, choices, regex, json_schema)
        self._is_constrained = bool(constraint)
        self._options: dict[str, Any] = {
            "generation_config": {**given, "stop_strings": []},
            "strategy": strategy,
            "transform": tx.chain(*constraint, *ban(tokenizer, bad_words), as_transform("transform", transform)),
            "draft": draft,
            "stop_when": stop_when,
            "top_logprobs": top_logprobs,
            **{name: keywords.get(name) for name in LENGTHS},
        }
        plan = make_plan(model, **self._options)
        self._has_length = (plan.limits.max_new_tokens, plan.limits.max_length) != (None, None)
        self.plan = self._completed(plan)
        self.strategy = self.plan.strategy
        self.negative_ids = None if negative_prompt is None else [self._negative_ids(negative_prompt)]
        self._checked: set[tuple[Plan, int]] = set()

    def job(self, index: int, prompt: Prompt) -> Job:
        """Encodes a prompt, and makes every check that `decode` would make, so that an error has the right index."""
        is_decoder = not self.model.is_encoder_decoder
        with blame(index):
            self.seeds.require_index(index)
            checked = self._intake.check(prompt)
            ids = self._intake.input_ids(checked, self.plan.limits.max_length if is_decoder else None)
            plan = self._chat_plan if isinstance(checked, Chat) else self.plan
            budget = self._checked_budget(plan, len(ids) if is_decoder else 1)
        # What a constraint matches is the text of the new tokens by themselves, with no space added.
        goes_on = is_decoder and not self._is_constrained and (not isinstance(checked, Chat) or checked.is_continued)
        lead = self._intake.text(checked) if self._include_prompt else ""
        return Job(index, ids, budget, plan, lead, ids if goes_on else ())

    def transcript(self, job: Job) -> Transcript:
        """An empty text for one of the job's results."""
        detokenizer = Detokenizer(
            self.tokenizer, job.context, skip_special=self._skip_special, tidy=not self._is_constrained
        )
        return Transcript(detokenizer, self.stops, {*job.plan.eos_token_ids.tolist(), *self._stop_tokens})

    @functools.cached_property
    def device_stops(self) -> StopStrings | None:
        """The stop strings as a `stop_when`, where that ends the same hypotheses as the host would."""
        if self.plan.stop_when is not None or self.strategy.ranks:
            return None
        try:
            return stop_strings(self.tokenizer.wrapped, self.stops)
        except ValueError:  # Its tokens spell no fixed bytes, as with WordPiece.
            return None

    @functools.cached_property
    def _chat_plan(self) -> Plan:
        """A turn ends with the tokenizer's end token, which a tuned checkpoint's config often does not name."""
        ends, end = self.plan.eos_token_ids.tolist(), self.tokenizer.wrapped.eos_token_id
        if "eos_token_id" in self._options["generation_config"] or end in (None, *ends) or end >= self.model.vocab_size:
            return self.plan
        return self._completed(make_plan(self.model, **self._options, eos_token_id=(*ends, end)))

    def _negative_ids(self, prompt: Prompt) -> list[int]:
        if self.plan.guidance_scale is None:
            raise ValueError("negative_prompt needs a guidance_scale other than 1")
        intake = dataclasses.replace(self._intake, template_arguments={}) if isinstance(prompt, str) else self._intake
        try:
            return intake.input_ids(intake.check(prompt))
        except ValueError as error:
            raise ValueError(f"negative_prompt: {error}") from error

    def _completed(self, plan: Plan) -> Plan:
        plan.check(self.model, None)
        if self._has_length:
            return plan
        return plan.with_limits(max_new_tokens=_NEW_TOKENS, max_length=self._intake.context)

    def _checked_budget(self, plan: Plan, length: int) -> int:
        if (total := plan.limits.max_length) is not None and total <= length:
            limit = "max_length" if self._has_length else "the model's context"
            advice = "" if self._has_length or self.model.max_positions else "; pass max_new_tokens to go past it"
            raise ValueError(f"it has {length} tokens, so {limit} ({total}) leaves no room for more{advice}")
        budget = (budgets := plan.limits.budgets(lengths := np.array([length]))).item()
        self._intake.require_room(length + budget, f"its {length} tokens and {budget} new ones make {length + budget}")
        if (plan, length) not in self._checked:
            plan.check(self.model, None, lengths, budgets)
            self._checked.add((plan, length))
        return budget


def _configured_stops(*configs: Mapping[str, Any]) -> list[str]:
    stops: Any = next((config["stop_strings"] for config in configs if config.get("stop_strings") is not None), [])
    return strings("stop_strings", stops)
