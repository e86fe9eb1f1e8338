"""Finds where to cut a distribution without sorting the vocabulary."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgen._logits import largest

SHORTLIST = 64
"""How many of the likeliest tokens are tried before the whole vocabulary is searched."""


def cut_below(logits: Float[Array, "*rows vocab"], floor: Float[Array, "*rows 1"], keep: int = 1) -> Array:
    """Bans what is under `floor`, but never the `keep` likeliest. Ties with the floor stay, and so does NaN."""
    top = logits.max(axis=-1, keepdims=True) if keep == 1 else largest(logits, min(keep, logits.shape[-1]))[0][..., -1:]
    return jnp.where(logits < jnp.minimum(floor, top), -jnp.inf, logits)


def highest_floor(rows: tuple[int, ...], is_enough: Callable[[Array], Bool[Array, "*rows 1"]]) -> Array:
    """The greatest float32 for which `is_enough` holds, or `-inf`. It must hold for every smaller one too.

    Floats are ordered as their bits are, once those of the negative ones are flipped, so settling one bit per pass
    finds the exact value in 32 passes.
    """
    sign = jnp.uint32(1 << 31)

    def as_float(rank: Array) -> Array:
        value = jax.lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
        return jnp.where(jnp.isnan(value), jnp.where(rank >= sign, jnp.inf, -jnp.inf), value)

    def settle(bit: Array, rank: Array) -> Array:
        trial = rank | (sign >> bit.astype(jnp.uint32))
        return jnp.where(is_enough(as_float(trial)), trial, rank)

    return as_float(jax.lax.fori_loop(0, 32, settle, jnp.zeros((*rows, 1), jnp.uint32)))


def floor_by_count(values: Float[Array, "*rows vocab"], count: Any) -> Float[Array, "*rows 1"]:
    """The `count`-th largest value, for a count that is only known at run time."""
    values = jax.lax.stop_gradient(values)
    return highest_floor(values.shape[:-1], lambda floor: (values >= floor).sum(axis=-1, keepdims=True) >= count)


def floor_by_mass(values: Float[Array, "*rows vocab"], weights: Float[Array, "*rows vocab"], mass: Any) -> Array:
    """The greatest floor such that the values at or above it have weights that sum to `mass` or more."""
    values, weights, mass = jax.lax.stop_gradient((values, weights, mass))
    top, indices = largest(values, min(SHORTLIST, values.shape[-1]))
    reached = jnp.cumsum(jnp.take_along_axis(weights, indices, axis=-1), axis=-1) >= mass
    floor = jnp.where(reached, top, -jnp.inf).max(axis=-1, keepdims=True)
    if values.shape[-1] <= SHORTLIST:
        return floor
    settled = reached[..., -1:] | jnp.isneginf(top[..., -1:])

    def is_enough(trial: Array) -> Array:
        return jnp.where(values >= trial, weights, 0.0).sum(axis=-1, keepdims=True) >= mass

    def search() -> Array:
        # A settled row keeps its floor, so that not even rounding depends on its neighbours.
        return jnp.where(settled, floor, highest_floor(values.shape[:-1], is_enough))

    return jax.lax.cond(settled.all(), lambda: floor, search)
