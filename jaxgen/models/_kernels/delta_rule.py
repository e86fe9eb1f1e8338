"""The gated delta rule (Yang et al. 2024): a matrix that decays, and is corrected to map each key to its value.

For each token, `state *= exp(log_decay)`, then `state += outer(key, rate * (value - key @ state))`, and the output is
`query @ state`. A token whose `rate` and `log_decay` are 0, as for padding, leaves the state unchanged.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgen._core.pytree import PyTree
from jaxgen.models._kernels.chunked import decays_between, scan_chunks

_CHUNK = 32


class HeadInputs(PyTree):
    """The inputs of each head, for each new token."""

    queries: Float[Array, "*heads new key"]
    keys: Float[Array, "*heads new key"]
    values: Float[Array, "*heads new value"]
    rates: Float[Array, "*heads new 1"]
    log_decays: Float[Array, "*heads new 1"]


def delta_rule(
    state: Float[Array, "*heads key value"], tokens: HeadInputs
) -> tuple[Float[Array, "*heads key value"], Float[Array, "*heads new value"]]:
    """The state after the tokens, and their outputs."""
    return _step(state, tokens) if tokens.keys.shape[-2] == 1 else scan_chunks(_chunk, state, tokens, _CHUNK)


def _step(state: Array, token: HeadInputs) -> tuple[Array, Array]:
    # Rearranged so that the key and the query multiply the old state in one product, which saves a pass over it.
    decay = jnp.exp(token.log_decays)
    recalled, answered = jnp.split(decay * (jnp.concatenate([token.keys, token.queries], axis=-2) @ state), 2, axis=-2)
    correction = token.rates * (token.values - recalled)
    overlap = (token.queries * token.keys).sum(axis=-1, keepdims=True)
    return decay * state + token.keys.mT * correction, answered + overlap * correction


def _chunk(state: Array, tokens: HeadInputs) -> tuple[Array, Array]:
    """Each token's correction depends linearly on those before it, so one triangular system gives them all."""
    total = tokens.log_decays.cumsum(axis=-2)
    between = decays_between(total)
    since_start, until_end = jnp.exp(total), jnp.exp(total[..., -1:, :] - total)
    surprises = tokens.rates * (tokens.values - since_start * (tokens.keys @ state))
    corrections = _unit_lower_inverse(tokens.rates * between * (tokens.keys @ tokens.keys.mT)) @ surprises
    outputs = since_start * (tokens.queries @ state) + (between * (tokens.queries @ tokens.keys.mT)) @ corrections
    return since_start[..., -1:, :] * state + (until_end * tokens.keys).mT @ corrections, outputs


def _unit_lower_inverse(matrix: Float[Array, "*heads size size"]) -> Float[Array, "*heads size size"]:
    """Inverts `I + tril(matrix, -1)`, by joining the inverses of diagonal blocks of size 1, 2, 4 and so on.

    It uses only matrix products. On a CPU `triangular_solve` calls BLAS, whose threads compete with XLA's.
    """
    size = matrix.shape[-1]
    inverse = jnp.eye(size, dtype=matrix.dtype)
    for level in range((size - 1).bit_length()):
        block = np.arange(size) >> level
        joining = jnp.where((block[:, None] == block + 1) & (block % 2 == 0), matrix, 0)
        inverse -= inverse @ joining @ inverse if level else joining
    return inverse
