"""Runs a recurrence over a prompt a chunk at a time, so that the work inside a chunk is matrix products."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen._core.mesh import varying_like

T = TypeVar("T")


def scan_chunks(
    chunk: Callable[[Array, T], tuple[Array, Array]], state: Array, tokens: T, largest: int
) -> tuple[Array, Array]:
    """The last state, and the outputs. Time is the last axis but one, and zeros must leave the state unchanged."""
    new = jax.tree.leaves(tokens)[0].shape[-2]
    size = min(new, largest)

    def in_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -new % size), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], -1, size, x.shape[-1]), -3, 0)

    state, outputs = jax.lax.scan(chunk, varying_like(state, tokens), jax.tree.map(in_chunks, tokens))
    outputs = jnp.moveaxis(outputs, 0, -3)
    return state, outputs.reshape(*outputs.shape[:-3], -1, outputs.shape[-1])[..., :new, :]


def decays_between(total: Float[Array, "*heads new 1"]) -> Float[Array, "*heads new new"]:
    """How much of each token is left at each later one, from the running sum of the decays' logarithms."""
    # Masked before the exponential, which would overflow above the diagonal.
    return jnp.exp(jnp.where(jnp.tri(total.shape[-2], dtype=bool), total - total.mT, -jnp.inf))
