"""Finds where to cut a distribution without sorting the vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen._core.logits import largest, sums
from jaxgen._core.types import Tensor

SHORTLIST = 64
"""How many of the likeliest tokens are tried before the whole vocabulary is searched."""


def cut_below(logits: Float[Array, "*rows vocab"], floor: Float[Array, "*rows 1"], keep: int = 1) -> Array:
    """Bans what is under `floor`, but never the `keep` likeliest. Ties with the floor stay, and so does NaN."""
    top = logits.max(axis=-1, keepdims=True) if keep == 1 else largest(logits, min(keep, logits.shape[-1]))[0][..., -1:]
    return jnp.where(logits < jnp.minimum(floor, top), -jnp.inf, logits)


def floor_by_count(
    values: Float[Array, "*rows vocab"], count: Tensor | int, weights: Tensor | int = 1
) -> Float[Array, "*rows 1"]:
    """The greatest float32 that `count` values reach, or `-inf`. A value counts as often as its integer weight says.

    Floats are ordered as their bits are, once those of the negative ones are flipped, so settling two bits per pass
    finds the exact value in 16 passes.
    """
    values, sign = jax.lax.stop_gradient(values), jnp.uint32(1 << 31)

    def as_float(rank: Array) -> Array:
        value = jax.lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
        return jnp.where(jnp.isnan(value), jnp.where(rank >= sign, jnp.inf, -jnp.inf), value)

    def settle(index: Array, rank: Array) -> Array:
        step = (sign >> 1) >> (2 * index).astype(jnp.uint32)
        reached = sums(jnp.where(values >= as_float(rank + n * step), jnp.int32(weights), 0) for n in (1, 2, 3))
        return rank + sum(step * (total[..., None] >= count) for total in reached)

    return as_float(jax.lax.fori_loop(0, 16, settle, jnp.zeros((*values.shape[:-1], 1), jnp.uint32)))


def floor_by_mass(values: Float[Array, "*rows vocab"], weights: Float[Array, "*rows vocab"], mass: Tensor) -> Array:
    """The greatest floor such that the values at or above it have probabilities that sum to `mass` or more."""
    values, weights, mass = jax.lax.stop_gradient((values, weights, mass))
    top, indices = largest(values, min(SHORTLIST, values.shape[-1]))
    reached = jnp.cumsum(jnp.take_along_axis(weights, indices, axis=-1), axis=-1) >= mass
    floor = jnp.where(reached, top, -jnp.inf).max(axis=-1, keepdims=True)
    if values.shape[-1] <= SHORTLIST:
        return floor
    settled = reached[..., -1:] | jnp.isneginf(top[..., -1:])

    def search(floor: Array) -> Array:
        # In units of 2**-30, a sum is exact, and each weight is off by less than a float32 sum near 1 would be.
        count, units = (jnp.rint(share * 2**30).astype(jnp.int32) for share in (mass, weights))
        # A settled row keeps its floor, so that not even rounding depends on its neighbours.
        return jnp.where(settled, floor, floor_by_count(values, count, units))

    # A loop of at most one turn, and no `cond`: under `vmap`, as in the engine, that would always run both branches.
    return jax.lax.while_loop(lambda loop: loop[0], lambda loop: (~loop[0], search(loop[1])), (~settled.all(), floor))[
        1
    ]
