"""Operations along the vocabulary axis that are fast and make no NaN."""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.buckets import power_of_two

_LEAST_BLOCK = 32


def log_normalizer(logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows 1"]:
    """`logsumexp`, but 0 for a row with every token banned, so that subtracting it keeps `-inf`."""
    top = jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    top = jnp.where(jnp.isneginf(top), 0.0, top)
    total = jnp.exp(logits - top).sum(axis=-1, keepdims=True)
    return top + jnp.log(jnp.where(total == 0, 1.0, total))


def log_softmax(logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows vocab"]:
    """Log-probabilities. A row with every token banned stays `-inf`."""
    return logits - log_normalizer(logits)


def pick(logits: Float[Array, "*rows vocab"], tokens: Int[Array, "*rows"]) -> Float[Array, "*rows"]:
    """Each row's entry for its token."""
    return jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")[..., 0]


def logprob_of(logits: Float[Array, "*rows vocab"], tokens: Int[Array, "*rows"]) -> Float[Array, "*rows"]:
    """Each row's log-probability of its token."""
    return pick(logits, tokens) - log_normalizer(logits)[..., 0]


def largest(logits: Float[Array, "*rows vocab"], k: int) -> tuple[Float[Array, "*rows k"], Int[Array, "*rows k"]]:
    """The k largest entries of each row, in descending order, and their indices. Of two that tie, the first wins."""
    *rows, size = logits.shape
    block = power_of_two(math.isqrt(size // k))
    if block < _LEAST_BLOCK:
        return _top_k(logits, k)
    # The k largest entries lie in the k blocks with the largest maxima. A maximum is cheaper than a top-k, and on a
    # mesh it does not gather the whole vocabulary onto each device.
    padding = [(0, 0)] * len(rows) + [(0, -size % block)]
    blocks = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*rows, -1, block)
    best = jnp.sort(_top_k(blocks.max(axis=-1), k)[1], axis=-1)
    values, within = _top_k(jnp.take_along_axis(blocks, best[..., None], axis=-2, mode="clip").reshape(*rows, -1), k)
    return values, jnp.take_along_axis(best, within // block, axis=-1) * block + within % block


def _top_k(logits: Array, k: int) -> tuple[Array, Array]:
    # Without the barrier, a slice of the result hides the top-k from XLA's CPU compiler, which then sorts the whole
    # vocabulary: 177 ms against 2 ms for 16 x 50257. One barrier around both results crashes its partitioner.
    values, indices = jax.lax.top_k(logits, k)
    return jax.lax.optimization_barrier(values), jax.lax.optimization_barrier(indices)


def sums(terms: Iterable[Int[Array, "*rows size"]]) -> tuple[Int[Array, "*rows"], ...]:
    """The sum of each of several int32 arrays along its last axis.

    XLA's CPU compiler stores the operand of a single sum first. Several in one reduction become one loop, which
    computes the terms as it goes and reads their common inputs once. It is vectorised for integers, but not for floats.
    """
    terms = tuple(terms)
    zeros = (np.int32(0),) * len(terms)
    return jax.lax.reduce(terms, zeros, lambda a, b: tuple(map(jax.lax.add, a, b)), (terms[0].ndim - 1,))
