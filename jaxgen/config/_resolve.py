"""Decides where each setting of a run comes from: an argument, the call's config, the checkpoint's, or a default."""

import dataclasses
from typing import Any

from jaxgen._core.arguments import check_in_vocabulary, token_ids, whole_number
from jaxgen._protocols.model import Model
from jaxgen.config._build import build_chain, build_strategy, warn_of_unused, warn_of_unused_truncations
from jaxgen.config._fields import DEFAULTS, LENGTHS
from jaxgen.config._read import read_config, refuse_unsupported, showing_through
from jaxgen.strategies._base import Strategy
from jaxgen.transforms._base import Transform, as_transform

_INT32 = 2**31


@dataclasses.dataclass(frozen=True)
class Resolved:
    strategy: Strategy
    transform: Transform
    max_new_tokens: int | None
    max_length: int | None
    length_is_checkpoints: bool
    eos_token_ids: tuple[int, ...]
    pad_token_id: int
    decoder_start_token_id: int | None
    return_logits: str | None
    return_hidden: bool
    return_attention: bool
    guidance_scale: float
    prompt_lookup_num_tokens: int | None
    max_matching_ngram_size: int | None


def resolve(
    model: Model,
    generation_config: Any,
    *,
    strategy: Strategy | None,
    transform: Any,
    max_new_tokens: object,
    max_length: object,
    eos_token_id: object,
    pad_token_id: object,
    return_logits: str | None,
) -> Resolved:
    given: dict[str, Any] = {}
    fields = dict(DEFAULTS)
    if generation_config is not None:
        # The caller's config may be a copy of the checkpoint's, with that one's fields for other engines.
        given = read_config(generation_config, excused=model.generation_config)
        inherited = read_config(showing_through(given, model.generation_config), of_checkpoint=True)
        refuse_unsupported(given, model.cache_dtype)
        refuse_unsupported(inherited, model.cache_dtype, "the checkpoint's generation config")
        # transformers' top-k of 50 belongs to its own sampling, and not to a strategy that the caller brings.
        fields |= ({} if strategy is None else {"top_k": 0}) | inherited | given
        fields |= {name: DEFAULTS[name] for name in DEFAULTS if fields[name] is False}
        if fields["stop_strings"]:
            raise ValueError(
                "stop_strings needs a tokenizer: use jaxgen.Pipeline, or set it to [] and pass "
                "stop_when=jaxgen.text.stop_strings(tokenizer, strings)"
            )

    length_is_checkpoints = max_new_tokens is None and max_length is None and not given.keys() & set(LENGTHS)
    if max_new_tokens is None and max_length is None:
        max_new_tokens = fields["max_new_tokens"]
        max_length = fields["max_length"] if max_new_tokens is None else None

    if eos_token_id is None:
        eos_token_id = given.get("eos_token_id")
    ends = token_ids("eos_token_id", model.eos_token_id if eos_token_id is None else eos_token_id)
    if eos_token_id is not None and ends != token_ids("eos_token_id", model.eos_token_id):
        check_in_vocabulary("eos_token_id", ends, model.vocab_size)
    pad = next(id for id in (pad_token_id, given.get("pad_token_id"), model.pad_token_id, *ends, 0) if id is not None)
    if (pad := whole_number("pad_token_id", pad, -_INT32)) >= _INT32:
        raise ValueError(f"pad_token_id must fit in int32, got {pad}")

    if strategy is not None and not isinstance(strategy, Strategy):
        raise TypeError(f"strategy must be an instance of decode.Strategy, such as decode.Beam(4); got {strategy!r}")
    chosen = build_strategy(fields) if strategy is None else strategy
    transform = as_transform("transform", transform)
    if generation_config is not None:
        warn_of_unused(given, chosen, chosen_by_config=strategy is None)
        if strategy is None:
            warn_of_unused_truncations(transform, chosen)
        transform = build_chain(fields, chosen, transform, len(ends))

    return Resolved(
        strategy=chosen,
        transform=transform,
        max_new_tokens=None if max_new_tokens is None else whole_number("max_new_tokens", max_new_tokens, 0),
        max_length=None if max_length is None else whole_number("max_length", max_length, 1),
        length_is_checkpoints=length_is_checkpoints,
        eos_token_ids=tuple(dict.fromkeys(ends)),
        pad_token_id=pad,
        decoder_start_token_id=given.get("decoder_start_token_id", model.decoder_start_token_id),
        return_logits=_logits_asked_for(fields) if return_logits is None else return_logits,
        return_hidden=fields["output_hidden_states"],
        return_attention=fields["output_attentions"],
        guidance_scale=fields["guidance_scale"],
        prompt_lookup_num_tokens=fields["prompt_lookup_num_tokens"],
        max_matching_ngram_size=fields["max_matching_ngram_size"],
    )


def _logits_asked_for(fields: dict[str, Any]) -> str | None:
    if fields["output_logits"] and fields["output_scores"]:
        raise ValueError("output_logits and output_scores are both set, and a result holds one kind of logits: set one")
    return "raw" if fields["output_logits"] else "processed" if fields["output_scores"] else None
