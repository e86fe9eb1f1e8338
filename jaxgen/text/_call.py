"""The arguments of one call of a pipeline, checked and resolved."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgen import transforms as tx
from jaxgen._arguments import whole_number
from jaxgen._model import Model
from jaxgen.config._fields import LENGTHS
from jaxgen.config._read import overlay, read_config
from jaxgen.decode._request import make_plan
from jaxgen.text._detokenize import Detokenizer
from jaxgen.text._inputs import InputRules
from jaxgen.text._prompts import blame, render
from jaxgen.text._rules import ban, constrain, strings
from jaxgen.text._seeds import Seeds
from jaxgen.text._tokenizer import Tokenizer
from jaxgen.text._transcript import Transcript
from jaxgen.transforms._base import as_transform

BATCH_SIZE = 16
_NEW_TOKENS = 256


@dataclasses.dataclass(frozen=True)
class Job:
    """A prompt that is ready to run.

    Attributes:
        index: Its place among the caller's prompts.
        ids: The model's input.
        budget: The most tokens that it may get.
        lead: What its results' texts start with.
        is_continued: Whether the new text goes on from `ids`.
    """

    index: int
    ids: list[int]
    budget: int
    lead: str
    is_continued: bool


class Call:
    """Takes the arguments of `Pipeline.__call__`.

    Attributes:
        arguments: What every function of `decode` is given, but for the lengths and the key.
        lengths: `max_new_tokens` and `max_length`, for a batch.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        config: Any,
        /,
        *,
        transform: Any = None,
        strategy: Any = None,
        draft: Any = None,
        seed: Any = None,
        stop: Any = None,
        bad_words: Any = None,
        choices: Any = None,
        regex: Any = None,
        json_schema: Any = None,
        include_prompt: bool = False,
        skip_special_tokens: bool = True,
        batch_size: int = BATCH_SIZE,
        progress: bool = False,
        **fields: Any,
    ) -> None:
        if include_prompt and model.is_encoder_decoder:
            raise ValueError("include_prompt is for decoders: an encoder-decoder's text does not go on from its source")
        self.model, self.seeds, self.progress = model, Seeds(seed), progress
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._include_prompt, self._skip_special = include_prompt, skip_special_tokens

        keywords = read_config(fields)
        if stop is not None:
            keywords["stop_strings"] = keywords.get("stop_strings", []) + strings("stop", stop)
        config = overlay(keywords, read_config({} if config is None else config, excused=model.generation_config))
        self.stops = _stop_strings(config, model.generation_config)
        self._input = InputRules(model, tokenizer, config)

        constraint = constrain(tokenizer, choices, regex, json_schema)
        self._is_constrained = bool(constraint)
        own = tx.chain(*constraint, *ban(tokenizer, bad_words), as_transform("transform", transform))
        config = {**config, "stop_strings": []}
        lengths = {name: keywords.get(name) for name in LENGTHS}
        plan, settings = make_plan(
            model, generation_config=config, strategy=strategy, transform=own, draft=draft, **lengths
        )
        self.strategy, self._settings = settings.strategy, settings
        # A special token is usually left out of the text, where no search for a stop string would find it.
        named = (token for token, text in tokenizer.special.items() if text in self.stops)
        self._last_tokens = {*settings.eos_token_ids, *named}

        self.lengths: dict[str, Any] = {name: getattr(settings, name) for name in LENGTHS}
        self._has_length = any(length is not None for length in self.lengths.values())
        if not self._has_length:
            self.lengths = {"max_new_tokens": _NEW_TOKENS, "max_length": self._input.context}

        # The config is resolved once, here, so that its warnings do not come again with every batch.
        self.arguments: dict[str, Any] = {
            "strategy": settings.strategy,
            "transform": settings.transform,
            "draft": plan.draft,
            "eos_token_id": settings.eos_token_ids,
            "return_logits": settings.return_logits,
        }
        if settings.decoder_start_token_id != model.decoder_start_token_id:
            # This one setting has no argument of its own.
            self.arguments |= {"generation_config": config, "transform": own}
        self._checked: set[tuple[int, int]] = set()
        self._check(tx.Setup(model.vocab_size, settings.eos_token_ids, None))

    def job(self, index: int, prompt: Any) -> Job:
        """Encodes a prompt, and makes every check that `decode` would make, so that an error has the right index."""
        with blame(index):
            self.seeds.require_index(index)
            rendered = render(self._input.tokenizer, prompt)
            ids = self._input.input_ids(rendered)
            length = 1 if self.model.is_encoder_decoder else len(ids)
            budget = self._budget(length)
            if (length, budget) not in self._checked:
                ends = self._settings.eos_token_ids
                self._check(tx.Setup(self.model.vocab_size, ends, None, np.array([length]), np.array([budget])))
                self._checked.add((length, budget))
        lead = rendered.text if self._include_prompt else ""
        return Job(index, ids, budget, lead, rendered.is_continued and not self.model.is_encoder_decoder)

    def transcript(self, job: Job) -> Transcript:
        """An empty text for one of the job's results."""
        # What a constraint matches is the text of the new tokens by themselves, with no space added or tidied away.
        free = not self._is_constrained
        after = job.ids if job.is_continued and free else ()
        detokenizer = Detokenizer(self._input.tokenizer, after, skip_special=self._skip_special, tidy=free)
        return Transcript(detokenizer, self.stops, self._last_tokens)

    def _check(self, setup: tx.Setup) -> None:
        self.strategy.check(setup)
        self._settings.transform.check(setup)

    def _budget(self, length: int) -> int:
        new, total = self.lengths["max_new_tokens"], self.lengths["max_length"]
        if total is not None and total <= length:
            limit = "max_length" if self._has_length else "the model's context"
            advice = "" if self._has_length or self.model.max_positions else "; pass max_new_tokens to go past it"
            raise ValueError(f"it has {length} tokens, so {limit} ({total}) leaves no room for more{advice}")
        budget = min(limit for limit in (new, None if total is None else total - length) if limit is not None)
        self._input.require_room(length + budget, f"its {length} tokens and {budget} new ones make {length + budget}")
        return budget


def _stop_strings(*configs: Mapping[str, Any]) -> list[str]:
    stops: Any = next((config["stop_strings"] for config in configs if config.get("stop_strings") is not None), [])
    return strings("stop_strings", stops)
