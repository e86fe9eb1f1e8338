"""Turns the arguments of a call into its `Plan`."""

from typing import Any

import numpy as np

from jaxgen._arguments import is_traced, whole_number
from jaxgen._model import Model
from jaxgen.config._resolve import Resolved, resolve
from jaxgen.decode._drafts import DraftModel, PromptLookup
from jaxgen.decode._layers import Layers
from jaxgen.decode._plan import Draft, Limits, Plan
from jaxgen.decode._records import Recording
from jaxgen.transforms._base import traceable
from jaxgen.transforms._settings import Setting


def make_plan(
    model: Model,
    *,
    max_new_tokens: object = None,
    max_length: object = None,
    strategy: Any = None,
    transform: object = None,
    stop_when: object = None,
    draft: object = None,
    eos_token_id: object = None,
    pad_token_id: object = None,
    top_logprobs: object = None,
    return_logits: Any = None,
    return_hidden: object = None,
    generation_config: Any = None,
    **unknown: Any,
) -> Plan:
    """Takes the arguments of `generate` that do not belong to its prompts."""
    if unknown:
        raise TypeError(f"unexpected argument {', '.join(unknown)}; the arguments are those of decode.generate")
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
    layers = Layers.of(model, asked, (settings.transform, settings.strategy))
    if layers.watched and isinstance(draft, DraftModel):
        raise ValueError("a DraftModel runs the transforms without the model, so it cannot serve their hidden_layers")
    return Plan(
        strategy=settings.strategy,
        transform=settings.transform,
        stop_when=None if stop_when is None else traceable("stop_when", stop_when),
        draft=_checked_draft(model, draft, settings),
        eos_token_ids=np.asarray(settings.eos_token_ids, np.int32),
        pad_token_id=np.asarray(settings.pad_token_id, np.int32),
        recording=Recording.of(top_logprobs, settings.return_logits, model.vocab_size),
        layers=layers,
        guidance_scale=_checked_guidance(model, settings.guidance_scale),
        limits=Limits(each or settings.max_new_tokens, settings.max_length, settings.decoder_start_token_id),
    )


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
