"""The state space of Mamba-2 (Dao and Gu 2024): a matrix for each head that decays, and gains an outer product.

For each token, `state = exp(log_decay) * state + outer(value, key)`, and the output is `state @ query`. The heads of a
group share their keys and queries. A token whose `value` and `log_decay` are 0 leaves the state unchanged.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen._core.pytree import PyTree
from jaxgen.models._kernels.chunked import decays_between, scan_chunks

_CHUNK = 64


class GroupInputs(PyTree):
    """The inputs of each group of heads, for each new token."""

    queries: Float[Array, "*groups 1 new key"]
    keys: Float[Array, "*groups 1 new key"]
    values: Float[Array, "*groups heads new value"]
    log_decays: Float[Array, "*groups heads new 1"]


def state_space(
    state: Float[Array, "*groups heads value key"], tokens: GroupInputs
) -> tuple[Float[Array, "*groups heads value key"], Float[Array, "*groups heads new value"]]:
    """The state after the tokens, and their outputs."""
    if tokens.keys.shape[-2] > 1:
        return scan_chunks(_chunk, state, tokens, _CHUNK)
    state = jnp.exp(tokens.log_decays) * state + tokens.values.mT * tokens.keys
    return state, _answers(state, tokens.queries)


def _answers(state: Array, queries: Array) -> Array:
    return jnp.einsum("...hvk,...tk->...htv", state, queries[..., 0, :, :])


def _chunk(state: Array, tokens: GroupInputs) -> tuple[Array, Array]:
    """Within a chunk, the recurrence is attention with a decaying mask."""
    total = tokens.log_decays.cumsum(axis=-2)
    since_start, until_end = jnp.exp(total), jnp.exp(total[..., -1:, :] - total)
    within = (decays_between(total) * (tokens.queries @ tokens.keys.mT)) @ tokens.values
    gained = jnp.einsum("...htv,...tk->...hvk", until_end * tokens.values, tokens.keys[..., 0, :, :])
    return since_start[..., -1:, :] * state + gained, since_start * _answers(state, tokens.queries) + within
