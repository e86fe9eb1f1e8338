"""Teacher-forced scoring."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._arguments import token_ids
from jaxgen._logits import logprob_of, pick
from jaxgen._mesh import jit, replicated
from jaxgen._model import Model
from jaxgen._pytree import expand_to, where_rows
from jaxgen.decode._inputs import (
    Inputs,
    check_positions,
    checked_model,
    feed,
    last_prompt_token,
    logits_of,
    prefill,
    read_inputs,
)
from jaxgen.decode._memory import require_memory
from jaxgen.decode._records import Recording
from jaxgen.decode._results import Scores, perplexity, trim
from jaxgen.decode._tokens import IGNORED_LABEL, Tokens
from jaxgen.strategies._prompts import Prompts
from jaxgen.transforms._base import Setup, Transform, TransformLike, apply, as_transform, initial_state
from jaxgen.transforms._context import first

_LOGITS_PER_CHUNK = 2**24


def score(
    model: Model,
    input_ids: Any,
    targets: Any = None,
    *,
    attention_mask: Any = None,
    target_mask: Any = None,
    transform: "TransformLike | None" = None,
    decoder_input_ids: Any = None,
    top_logprobs: int | None = None,
    return_logits: Literal["raw", "processed"] | None = None,
) -> Scores:
    """Scores given continuations of the prompts. It is traceable and differentiable.

    Args:
        model: From `jaxgen.load_model`, or any `Model`.
        input_ids: The prompts or sources, as for `generate`.
        targets: `[batch, length]`, `[batch, n, length]` or ragged lists; n candidates share one pass over their prompt.
            For an encoder-decoder they are labels, with no start token. -100 is padding. Without targets a decoder
            scores `input_ids` itself, whose first real token has no score.
        attention_mask: 1 on the real tokens of `input_ids`.
        target_mask: 1 on the real tokens of `targets`.
        transform: Applied as in `generate`, and then renormalised, to give `token_scores`.
        decoder_input_ids: For an encoder-decoder: a start of the output that is not scored, as for `generate`.
        top_logprobs: Also return this many of the likeliest tokens at each position.
        return_logits: Also return the whole distribution at each position, before or after the transform.

    Raises:
        ValueError: An argument has a bad value. Under the caller's `jit`, a row with a bad value scores NaN instead.
        TypeError: An argument has a bad type.
    """
    model = checked_model(model)
    inputs = read_inputs(model, input_ids, attention_mask, decoder_input_ids, model.decoder_start_token_id)
    recording = Recording.of(top_logprobs, return_logits, model.vocab_size)
    batch, lengths = len(inputs.prompt.ids), inputs.prompt.known_lengths
    if targets is None:
        if model.is_encoder_decoder:
            raise ValueError("an encoder-decoder needs targets: input_ids is its source")
        if target_mask is not None:
            raise ValueError("target_mask needs targets; to mask input_ids, pass attention_mask")
        scored = Tokens.read("input_ids", input_ids)
        check_positions(model, lengths, "input_ids")
    else:
        scored = _read_targets(targets, target_mask, batch, model.vocab_size)
        if (counts := scored.known_lengths) is not None:
            # A target's last token is only predicted, so it takes no position.
            needed = counts + (0 if lengths is None else expand_to(lengths, counts.ndim) - 1)
            check_positions(model, needed, "the prompt and its target")
    size = scored.ids.size * recording.bytes_per_position(model.vocab_size)
    require_memory(size, f"return_logits or top_logprobs for {scored.ids.size:,} positions")

    ends = token_ids("eos_token_id", model.eos_token_id)
    if transform is not None:
        transform = as_transform("transform", transform)
        transform.check(Setup(model.vocab_size, ends, batch, None if targets is None else lengths))
    padded = None if targets is None else scored.padded()
    return trim(_score(model, inputs, padded, transform, np.asarray(ends, np.int32), recording), scored.ids.shape[-1])


def _read_targets(targets: Any, mask: Any, batch: int, vocab_size: int) -> Tokens:
    read = Tokens.read("targets", targets, "target_mask", mask, ranks=(2, 3))
    if len(read.ids) != batch:
        raise ValueError(
            f"targets has {len(read.ids)} rows for {batch} prompts; for n candidates each, pass [batch, n, length]"
        )
    return read.replace(mask=(read.ids != IGNORED_LABEL) & read.mask).require_vocabulary("targets", vocab_size)


@jit
def _score(
    model: Model, inputs: Inputs, targets: Tokens | None, transform: Transform | None, ends: Array, recording: Recording
) -> Scores:
    if targets is None:
        ids, mask = inputs.prompt.ids, inputs.prompt.mask
        inputs = Inputs(Tokens(pick(ids, mask.argmax(axis=1))[:, None], mask.any(axis=1, keepdims=True)))
        targets = Tokens(ids, mask & (jnp.cumsum(mask, axis=1) > 1))
    candidates = targets if targets.ids.ndim == 3 else jax.tree.map(lambda rows: rows[:, None], targets)
    tokens, lengths, valid = candidates.packed(model.vocab_size)
    _, width, slots = tokens.shape

    prompts, cache = prefill(model, inputs)
    valid &= prompts.valid[:, None]
    if model.max_positions is not None:
        valid &= prompts.lengths[:, None] + lengths - 1 <= model.max_positions
    before = jnp.roll(tokens, 1, axis=-1).at[..., 0].set(last_prompt_token(prompts))
    hidden, _ = feed(model, before, prompts.lengths - 1, first(lengths, slots), cache.fork(width, slots, False))
    fields = _per_token(model, hidden, tokens, prompts, transform, ends, recording)

    # Back to where each token stood among the caller's padding.
    place = jnp.maximum(jnp.cumsum(candidates.mask, axis=-1) - 1, 0)
    fields = jax.tree.map(lambda field: jax.vmap(jax.vmap(lambda row, at: row[at]))(field, place), fields)
    for name in ("logprobs", "token_scores"):
        fields[name] = jnp.where(valid[..., None], fields[name], jnp.nan)
    fields = where_rows(candidates.mask, fields, jax.tree.map(jnp.zeros_like, fields))
    is_greedy = valid & ~fields.pop("is_beaten").any(axis=-1)
    total = jnp.where(valid, fields["logprobs"].sum(axis=-1), jnp.nan)
    scores = Scores(
        **fields, mask=candidates.mask, total_logprob=total, perplexity=perplexity(total, lengths), is_greedy=is_greedy
    )
    return replicated(scores if targets.ids.ndim == 3 else jax.tree.map(lambda field: field[:, 0], scores))


def _per_token(
    model: Model,
    hidden: Float[Array, "batch n slots hidden"],
    tokens: Int[Array, "batch n slots"],
    prompts: Prompts,
    transform: Transform | None,
    ends: Array,
    recording: Recording,
) -> dict[str, Array]:
    """Projects a few positions at a time, so that neither pass of a gradient holds the logits of them all."""
    batch, width, slots = tokens.shape
    most = max(1, _LOGITS_PER_CHUNK // (batch * width * model.vocab_size))
    size = max(size for size in range(1, min(most, slots) + 1) if slots % size == 0)

    def context(count: Any) -> Any:
        return prompts.context(tokens, jnp.full((batch, width), count, jnp.int32), ends)

    def transformed(state: Any, position: tuple[Array, Array, Array]) -> tuple[Any, Array]:
        assert transform is not None
        index, raw, chosen = position
        processed = apply(transform, raw, context(index).replace(state=state))
        return transform.update(
            chosen, logprob_of(processed, chosen), context(index + 1).replace(state=state)
        ), processed

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(state: Any, positions: tuple[Array, Array, Array]) -> tuple[Any, dict[str, Array]]:
        indices, states, chosen = positions
        raw = processed = logits_of(model, states)
        if transform is not None:
            state, processed = jax.lax.scan(transformed, state, (indices, raw, chosen))
        return state, {
            "logprobs": logprob_of(raw, chosen),
            "token_scores": logprob_of(processed, chosen),
            "is_beaten": ~(pick(raw, chosen) >= raw.max(axis=-1)),
            **recording.entries(raw, processed),
        }

    by_position = jnp.arange(slots), jnp.moveaxis(hidden, 2, 0), jnp.moveaxis(tokens, 2, 0)
    chunks = jax.tree.map(lambda array: array.reshape(slots // size, size, *array.shape[1:]), by_position)
    _, fields = jax.lax.scan(chunk, None if transform is None else initial_state(transform, context(0)), chunks)
    return jax.tree.map(lambda field: jnp.moveaxis(field.reshape(slots, *field.shape[2:]), 0, 2), fields)
