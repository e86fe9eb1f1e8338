"""Operations along the vocabulary axis that are fast and make no NaN."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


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
    """The k largest entries of each row, in descending order, and their indices."""
    # Without the barrier, a slice of the result hides the top-k from XLA's CPU compiler, which then sorts the whole
    # vocabulary: 177 ms against 2 ms for 16 x 50257. One barrier around both results crashes its partitioner.
    values, indices = jax.lax.top_k(logits, k)
    return jax.lax.optimization_barrier(values), jax.lax.optimization_barrier(indices)
