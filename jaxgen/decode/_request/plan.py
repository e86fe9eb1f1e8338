"""How to decode: everything about a call that is checked once, whatever its prompts are."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.arguments import is_traced, whole_number
from jaxgen._core.errors import TooLongError
from jaxgen._core.pytree import PyTree, static
from jaxgen._core.types import Tensor
from jaxgen._protocols.model import Model
from jaxgen._protocols.sites import check_prompt_count
from jaxgen.config._fields import SUPPORTED
from jaxgen.config._read import suggestion
from jaxgen.config._resolve import Resolved, resolve
from jaxgen.decode._request.drafts import Draft, PromptLookup
from jaxgen.decode._request.outputs import KeyCounts, Layers, Recording
from jaxgen.strategies._base import Strategy
from jaxgen.strategies._stopping import Stopping
from jaxgen.transforms._base import Setup, Transform, as_transform, takes_padding
from jaxgen.transforms._context import UNLIMITED
from jaxgen.transforms._settings import Setting


@dataclasses.dataclass(frozen=True)
class Limits:
    """The settings that only the host needs. `max_new_tokens` is one number, or one per prompt."""

    max_new_tokens: int | tuple[int, ...] | None = None
    max_length: int | None = None
    decoder_start_token_id: int | None = None
    is_checkpoints: bool = False  # Whether the length is the checkpoint's own, which is cut to what fits.

    def within(self, tokens: int, longest: int) -> "Limits":
        """Cuts a checkpoint's own length to rows of so many tokens, if that leaves room after the longest prompt."""
        if not self.is_checkpoints or tokens <= longest:
            return self
        if isinstance(self.max_new_tokens, int):
            return dataclasses.replace(self, max_new_tokens=min(self.max_new_tokens, tokens - longest))
        return dataclasses.replace(self, max_length=self.max_length and min(self.max_length, tokens))

    def budgets(self, lengths: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
        """How many tokens prompts of these lengths may get."""
        if self.max_length is not None and self.max_length <= lengths.max():
            raise TooLongError(
                f"max_length ({self.max_length}) leaves no room after a prompt of {lengths.max()} tokens"
            )
        return np.minimum(self.new_tokens(len(lengths)), min(self.max_length or UNLIMITED, UNLIMITED) - lengths)

    def new_tokens(self, batch: int) -> Int[np.ndarray, " batch"]:
        """`max_new_tokens` for each prompt."""
        each = (self.max_new_tokens,) * batch if not isinstance(self.max_new_tokens, tuple) else self.max_new_tokens
        if len(each) != batch:
            raise ValueError(f"max_new_tokens has {len(each)} values for {batch} prompts: pass one, or one each")
        return np.array([UNLIMITED if new is None else min(new, UNLIMITED) for new in each], np.int32)

    def steps(self, shortest: int) -> int:
        """The length of the results' token axis."""
        if self.max_new_tokens is not None:
            return max(self.max_new_tokens) if isinstance(self.max_new_tokens, tuple) else self.max_new_tokens
        if self.max_length is None:
            raise ValueError("pass max_new_tokens or max_length, as an argument or in a generation config")
        return self.max_length - shortest


class Plan(PyTree):
    """A call's arguments and its generation config, resolved and checked. Any number of batches can run on one."""

    strategy: Strategy
    transform: Transform
    stopping: Stopping
    draft: Draft | None
    eos_token_ids: Int[Tensor, " ends"]
    pad_token_id: Int[Tensor, ""]
    recording: Recording
    layers: Layers
    guidance_scale: Float[Tensor, ""] | None  # `None` without guidance.
    limits: Limits = static(default=Limits())
    # In an engine, the rows of a search may differ in their numbers. Those leaves are then here, with a row for each.
    rows: list[Array | None] | None = None

    @property
    def has_rows(self) -> bool:
        return self.rows is not None

    def of_row(self, values: list[Any]) -> "Plan":
        """The plan of one row, from its part of `rows`."""
        shared, structure = jax.tree.flatten(self.replace(rows=None))
        return jax.tree.unflatten(
            structure, [one if own is None else own for one, own in zip(shared, values, strict=True)]
        )

    def with_limits(self, **changes: Any) -> "Plan":
        """The same plan with another `max_new_tokens`, `max_length` or `decoder_start_token_id`."""
        return self.replace(limits=dataclasses.replace(self.limits, **changes))

    def with_keys(self, counts: KeyCounts) -> "Plan":
        """With room for a request's attention weights, if it returns them."""
        return self.replace(layers=self.layers.with_keys(counts)) if counts else self

    @property
    def for_device(self) -> "Plan":
        """Without the limits, so that new ones compile nothing."""
        return self.replace(limits=Limits())

    @property
    def for_results(self) -> "Plan":
        """Without what ranking does not use, so that other rules compile nothing for it."""
        return self if self.has_rows else self.replace(transform=as_transform("transform", None), stopping=Stopping({}))

    def takes_padding(self, model: Model) -> bool:
        """Whether rows of padding and a context with room to spare change no result, and cost next to nothing."""
        if not all(map(takes_padding, (self.strategy, self.transform, self.stopping))):
            return False
        return not self.has_values_per_prompt(model)

    def has_values_per_prompt(self, model: Model) -> bool:
        """Whether some setting is tied to the number of prompts."""
        try:
            self.check(model, None)
        except ValueError:
            return True
        return False

    def check(
        self, model: Model, batch_size: int | None, lengths: np.ndarray | None = None, budgets: np.ndarray | None = None
    ) -> None:
        """Lets the strategy and the transform object to a run. The arguments are the fields of `Setup`."""
        setup = Setup(model.vocab_size, tuple(self.eos_token_ids.tolist()), batch_size, lengths, budgets)
        self.strategy.check(setup)
        self.transform.check(setup)
        self.stopping.check(setup)
        if self.draft is not None and self.draft.draft_model is not None:
            check_prompt_count(self.draft.draft_model, batch_size)


def make_plan(
    model: Model,
    *,
    max_new_tokens: object = None,
    max_length: object = None,
    strategy: Any = None,
    transform: object = None,
    stop_when: object = None,
    prune_when: object = None,
    draft: object = None,
    eos_token_id: object = None,
    pad_token_id: object = None,
    top_logprobs: object = None,
    return_logits: Any = None,
    return_hidden: object = None,
    return_attention: object = None,
    generation_config: Any = None,
    **unknown: Any,
) -> Plan:
    """Takes the arguments of `generate` that do not belong to its prompts."""
    if unknown:
        raise TypeError(f"unexpected argument {', '.join(unknown)}; {_advice(*next(iter(unknown.items())))}")
    if not model.predicts_tokens:
        raise ValueError("this model has a classification head in place of a language model's; use classify")
    each = _budget_per_prompt(max_new_tokens)
    settings = resolve(
        model,
        generation_config,
        strategy=strategy,
        transform=transform,
        max_new_tokens=max(each) if each else max_new_tokens,
        max_length=max_length,
        eos_token_id=eos_token_id,
        pad_token_id=pad_token_id,
        return_logits=return_logits,
    )
    asked = settings.return_hidden if return_hidden is None else return_hidden
    attention = settings.return_attention if return_attention is None else return_attention
    layers = Layers.of(model, asked, attention, (settings.transform, settings.strategy))
    if layers.watched and isinstance(draft, Draft) and draft.draft_model is not None:
        raise ValueError("a DraftModel runs the transforms without the model, so it cannot serve their hidden_layers")
    return Plan(
        strategy=settings.strategy,
        transform=settings.transform,
        stopping=Stopping.of(stop_when=stop_when, prune_when=prune_when),
        draft=_checked_draft(model, draft, settings),
        eos_token_ids=np.asarray(settings.eos_token_ids, np.int32),
        pad_token_id=np.asarray(settings.pad_token_id, np.int32),
        recording=Recording.of(top_logprobs, settings.return_logits, model.vocab_size),
        layers=layers,
        guidance_scale=_checked_guidance(model, settings.guidance_scale),
        limits=Limits(
            each or settings.max_new_tokens,
            settings.max_length,
            settings.decoder_start_token_id,
            settings.length_is_checkpoints,
        ),
    )


def _advice(name: str, value: object) -> str:
    """For an argument that another library takes."""
    if name in ("n", "num_return_sequences", "num_beams"):
        return f"pass strategy=decode.{'Beam' if name == 'num_beams' else 'Sample'}({value!r:.20})"
    if name in SUPPORTED:
        return f"pass it in generation_config={{{name!r}: ...}}, or pass a strategy or a transform"
    return f"the arguments are those of decode.generate{suggestion(name, inspect.getfullargspec(make_plan).kwonlyargs)}"


def _budget_per_prompt(value: Any) -> tuple[int, ...]:
    if is_traced(value) or not np.ndim(value):
        return ()
    return tuple(whole_number("max_new_tokens", one, 0) for one in np.asarray(value).tolist())


def _checked_guidance(model: Model, scale: float) -> np.ndarray | None:
    if scale == 1:
        return None
    if model.is_encoder_decoder:
        raise ValueError("guidance_scale is for decoders, and this model is an encoder-decoder")
    return Setting.real("guidance_scale", scale).value


def _checked_draft(model: Model, draft: object, settings: Resolved) -> Draft | None:
    if draft is None and settings.prompt_lookup_num_tokens:
        draft = PromptLookup(settings.prompt_lookup_num_tokens, settings.max_matching_ngram_size or 3)
    if draft is None:
        return None
    if not isinstance(draft, Draft):
        raise TypeError(f"draft must be a decode.Draft, such as PromptLookup or DraftModel; got {type(draft).__name__}")
    if settings.strategy.reorders:
        name = type(settings.strategy).__name__
        raise ValueError(
            f"a draft (or prompt_lookup_num_tokens) works with greedy search and sampling, not with {name}"
        )
    draft.check(model)
    return draft
