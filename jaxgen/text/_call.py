"""The arguments of one call of a pipeline, checked and resolved."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen._arguments import whole_number
from jaxgen._model import Model
from jaxgen.config._fields import LENGTHS
from jaxgen.config._read import overlay, read_config
from jaxgen.config._resolve import Settings
from jaxgen.decode._plan import Draft
from jaxgen.decode._request import make_plan
from jaxgen.text._chats import Chat, Tool, template_arguments
from jaxgen.text._detokenize import Detokenizer
from jaxgen.text._intake import Intake
from jaxgen.text._languages import Languages
from jaxgen.text._prompts import Prompt, blame
from jaxgen.text._rules import ban, constrain, strings
from jaxgen.text._seeds import Seeds
from jaxgen.text._tokenizer import Tokenizer
from jaxgen.text._transcript import Transcript
from jaxgen.transforms._base import TransformLike, as_transform

BATCH_SIZE = 16
_NEW_TOKENS = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Decoding:
    """How some of a call's prompts are decoded.

    Attributes:
        arguments: What every function of `decode` is given, but for the lengths and the key.
    """

    settings: Settings
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Job:
    """A prompt that is ready to run.

    Attributes:
        index: Its place among the caller's prompts.
        ids: The model's input.
        budget: The most tokens that it may get.
        decoding: Only jobs that have the same one run together.
        lead: What its results' texts start with.
        context: The tokens that the new text goes on from; none if it is a text of its own.
    """

    index: int
    ids: list[int]
    budget: int
    decoding: Decoding
    lead: str = ""
    context: Sequence[int] = ()


class Call:
    """Takes the arguments of `Pipeline.__call__`.

    Attributes:
        decoding: That of every prompt but a chat.
        lengths: `max_new_tokens` and `max_length`, for a batch.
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
        self.stops = _stop_strings(given, model.generation_config)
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
        self.decoding = self._decoding()
        self.strategy = self.decoding.settings.strategy

        self.lengths: dict[str, Any] = {name: getattr(self.decoding.settings, name) for name in LENGTHS}
        self._has_length = any(length is not None for length in self.lengths.values())
        if not self._has_length:
            self.lengths = {"max_new_tokens": _NEW_TOKENS, "max_length": self._intake.context}
        self._checked: set[tuple[Decoding, int, int]] = set()

    def job(self, index: int, prompt: Prompt) -> Job:
        """Encodes a prompt, and makes every check that `decode` would make, so that an error has the right index."""
        is_decoder = not self.model.is_encoder_decoder
        with blame(index):
            self.seeds.require_index(index)
            checked = self._intake.check(prompt)
            ids = self._intake.input_ids(checked, self.lengths["max_length"] if is_decoder else None)
            decoding = self._chat_decoding if isinstance(checked, Chat) else self.decoding
            length = len(ids) if is_decoder else 1
            budget = self._budget(length)
            if (decoding, length, budget) not in self._checked:
                self._check(decoding.settings, np.array([length]), np.array([budget]))
                self._checked.add((decoding, length, budget))
        # What a constraint matches is the text of the new tokens by themselves, with no space added.
        goes_on = is_decoder and not self._is_constrained and (not isinstance(checked, Chat) or checked.is_continued)
        lead = self._intake.text(checked) if self._include_prompt else ""
        return Job(index, ids, budget, decoding, lead, ids if goes_on else ())

    def transcript(self, job: Job) -> Transcript:
        """An empty text for one of the job's results."""
        detokenizer = Detokenizer(
            self.tokenizer, job.context, skip_special=self._skip_special, tidy=not self._is_constrained
        )
        return Transcript(detokenizer, self.stops, {*job.decoding.settings.eos_token_ids, *self._stop_tokens})

    @functools.cached_property
    def _chat_decoding(self) -> Decoding:
        """A turn ends with the tokenizer's end token, which a tuned checkpoint's config often does not name."""
        ends, end = self.decoding.settings.eos_token_ids, self.tokenizer.wrapped.eos_token_id
        if "eos_token_id" in self._options["generation_config"] or end in (None, *ends) or end >= self.model.vocab_size:
            return self.decoding
        return self._decoding(eos_token_id=(*ends, end))

    def _decoding(self, **changes: object) -> Decoding:
        plan, settings = make_plan(self.model, **self._options, **changes)
        self._check(settings)
        # The config is resolved once, here, so that its warnings do not come again with every batch.
        arguments = {
            "strategy": settings.strategy,
            "transform": settings.transform,
            "draft": plan.draft,
            "stop_when": plan.stop_when,
            "eos_token_id": settings.eos_token_ids,
            "top_logprobs": self._options["top_logprobs"],
            "return_logits": settings.return_logits,
        }
        if settings.decoder_start_token_id != self.model.decoder_start_token_id:
            # This one setting has no argument of its own.
            arguments |= {name: self._options[name] for name in ("generation_config", "transform")}
        return Decoding(settings, arguments)

    def _check(self, settings: Settings, lengths: np.ndarray | None = None, budgets: np.ndarray | None = None) -> None:
        setup = tx.Setup(self.model.vocab_size, settings.eos_token_ids, None, lengths, budgets)
        settings.strategy.check(setup)
        settings.transform.check(setup)

    def _budget(self, length: int) -> int:
        new, total = self.lengths["max_new_tokens"], self.lengths["max_length"]
        if total is not None and total <= length:
            limit = "max_length" if self._has_length else "the model's context"
            advice = "" if self._has_length or self.model.max_positions else "; pass max_new_tokens to go past it"
            raise ValueError(f"it has {length} tokens, so {limit} ({total}) leaves no room for more{advice}")
        budget = min(limit for limit in (new, None if total is None else total - length) if limit is not None)
        self._intake.require_room(length + budget, f"its {length} tokens and {budget} new ones make {length + budget}")
        return budget


def _stop_strings(*configs: Mapping[str, Any]) -> list[str]:
    stops: Any = next((config["stop_strings"] for config in configs if config.get("stop_strings") is not None), [])
    return strings("stop_strings", stops)
