"""The scores of given tokens, from the hidden states that predict them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen._core.buckets import largest_divisor
from jaxgen._core.logits import log_softmax, logprob_of, pick
from jaxgen._core.types import Tree
from jaxgen._protocols.model import Model
from jaxgen.decode._prefilling.feed import logits_of
from jaxgen.decode._request.outputs import States
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._scoring.reference import Reference
from jaxgen.decode._scoring.teacher_forcing import TargetStates
from jaxgen.strategies._prompts import Prompts
from jaxgen.transforms._base import apply, initial_state

_LOGITS_PER_CHUNK = 2**24


def per_token(
    model: Model,
    forced: TargetStates,
    tokens: Int[Array, "batch n slots"],
    prompts: Prompts | None,
    plan: Plan,
    reference: Reference | None,
    entropy: bool,
    sampled: bool,
) -> dict[str, Array]:
    """Projects a few positions at a time, so that neither pass of a gradient holds the logits of them all.

    Without `prompts` the transform is left out.
    """
    batch, width, slots = tokens.shape
    size = largest_divisor(slots, _LOGITS_PER_CHUNK // (batch * width * model.vocab_size))
    transform = plan.transform
    # Beam search adds up what its transforms make of the log-probabilities, and does not renormalise it.
    score_of = pick if plan.strategy.sums_logits else logprob_of

    def context(count: Any) -> Any:
        assert prompts is not None
        return prompts.context(tokens, jnp.full((batch, width), count, jnp.int32), plan.eos_token_ids)

    def transformed(state: Tree, position: tuple[Array, Array, Array, Array, States]) -> tuple[Tree, Array]:
        index, raw, given, chosen, layers = position
        before, after = (context(count).replace(state=state, logits=raw) for count in (index, index + 1))
        processed = apply(transform, given, before.replace(sampled=chosen if sampled else None, _layers=layers.hidden))
        return transform.update(chosen, score_of(processed, chosen), after), processed

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(
        state: Tree, positions: tuple[Array, Array, Array, Array | None, States]
    ) -> tuple[Tree, dict[str, Array]]:
        indices, states, chosen, other_states, layers = positions
        raw = logits_of(model, states)
        processed = log_softmax(raw) if plan.strategy.sums_logits else raw
        if prompts is not None:
            state, processed = jax.lax.scan(transformed, state, (indices, raw, processed, chosen, layers))
        fields = {
            "logprobs": logprob_of(raw, chosen),
            "token_scores": score_of(processed, chosen),
            "is_beaten": ~(pick(raw, chosen) >= raw.max(axis=-1)),
            **plan.recording.entries(raw, processed),
            **plan.layers.entries(layers),
        }
        if plan.recording.top_logprobs:
            fields["ranks"] = 1 + (raw > pick(raw, chosen)[..., None]).sum(axis=-1, dtype=jnp.int32)
        if entropy:
            fields["entropy"] = _entropy(log_softmax(processed))
        if reference is not None and other_states is not None:
            other = logits_of(reference.model, other_states)
            fields["reference_logprobs"] = logprob_of(other, chosen)
            fields["kl"] = _kl(log_softmax(raw), log_softmax(other))
        return state, fields

    arrays = forced.hidden, tokens, None if reference is None else reference.forced.hidden, forced.states
    by_position = jnp.arange(slots), *jax.tree.map(lambda array: jnp.moveaxis(array, 2, 0), arrays)
    chunks = jax.tree.map(lambda array: array.reshape(slots // size, size, *array.shape[1:]), by_position)
    _, fields = jax.lax.scan(chunk, None if prompts is None else initial_state(transform, context(0)), chunks)
    return jax.tree.map(lambda field: jnp.moveaxis(field.reshape(slots, *field.shape[2:]), 0, 2), fields)


def _entropy(logprobs: Float[Array, "*rows vocab"]) -> Float[Array, "*rows"]:
    chances = jnp.exp(logprobs)
    return (chances * jnp.where(chances > 0, -logprobs, 0.0)).sum(axis=-1)


def _kl(logprobs: Float[Array, "*rows vocab"], other: Float[Array, "*rows vocab"]) -> Float[Array, "*rows"]:
    """An infinite term is added apart from the product, whose gradient it would make NaN even at a masked position."""
    chances, is_banned = jnp.exp(logprobs), jnp.isneginf(other)
    terms = chances * jnp.where((chances > 0) & ~is_banned, logprobs - other, 0.0)
    return jnp.where((chances > 0) & is_banned, jnp.inf, terms).sum(axis=-1)
