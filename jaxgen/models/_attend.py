"""Attention over stretches of keys and values that hypotheses either share or own."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._pytree import PyTree, static

_SCORES_PER_CHUNK = 2**22


class Segment(PyTree):
    """Keys and values. The third axis has size 1 if all of a prompt's hypotheses look at the same ones."""

    keys: Float[Array, "batch heads #n slots size"]
    values: Float[Array, "batch heads #n slots size"]
    positions: Int[Array, "#batch slots"]
    visible: Bool[Array, "#batch #n slots"]


class Pattern(PyTree):
    """Which keys a query sees, and how their scores are biased.

    Attributes:
        causal: No key after the query.
        window: No key this far behind the query, or further.
        bias: One number per head for each offset from query to key, centred on 0 and clipped at the ends.
    """

    causal: bool = static()
    window: int | None = static(default=None)
    bias: Float[Array, "offsets heads"] | None = None


def attend(
    queries: Float[Array, "batch n new heads size"],
    positions: Int[Array, "#batch #n new"],
    segments: Sequence[Segment],
    pattern: Pattern,
) -> Float[Array, "batch n new heads size"]:
    """One softmax over all the segments, for scaled queries. A query that sees nothing gets a finite result."""
    new = queries.shape[2]
    scores = math.prod(queries.shape[:-1]) * sum(segment.keys.shape[3] for segment in segments)
    most = max(16, new * _SCORES_PER_CHUNK // max(scores, 1))
    size = max(size for size in range(1, min(most, new) + 1) if new % size == 0)
    if size == new:
        return _attend(queries, positions, segments, pattern)

    # A few queries at a time, so that memory grows with the length and not with its square.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(start: Array) -> Array:
        these, at = (jax.lax.dynamic_slice_in_dim(array, start, size, axis=2) for array in (queries, positions))
        return _attend(these, at, segments, pattern)

    return jnp.moveaxis(jax.lax.map(chunk, jnp.arange(0, new, size)), 0, 2).reshape(queries.shape)


def _attend(queries: Array, positions: Array, segments: Sequence[Segment], pattern: Pattern) -> Array:
    batch, n, new, heads, size = queries.shape
    kv_heads, dtype = segments[0].keys.shape[1], segments[0].keys.dtype
    # Query heads that share a key head become more queries of it, so keys are read once and never repeated.
    grouped = queries.reshape(batch, n, new, kv_heads, -1, size).transpose(0, 3, 1, 4, 2, 5).astype(dtype)

    def product(equation: str, rows: Array, other: Array) -> Array:
        merged = rows.reshape(*other.shape[:3], -1, rows.shape[-1])
        return jnp.einsum(equation, merged, other, preferred_element_type=jnp.float32).reshape(*rows.shape[:-1], -1)

    scores = [_masked(product("bhnqd,bhnsd->bhnqs", grouped, s.keys), positions, s, pattern) for s in segments]
    top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, [part.max(axis=-1, keepdims=True) for part in scores]))
    weights = [jnp.exp(part - top) for part in scores]
    mixed: Any = sum(
        product("bhnqs,bhnsd->bhnqd", w.astype(dtype), s.values) for w, s in zip(weights, segments, strict=True)
    )
    mixed = mixed / sum(part.sum(axis=-1, keepdims=True) for part in weights)
    return jnp.transpose(mixed, (0, 2, 4, 1, 3, 5)).reshape(batch, n, new, heads, size)


def _masked(
    scores: Float[Array, "batch kv_heads n group new slots"], positions: Array, segment: Segment, pattern: Pattern
) -> Array:
    offset = segment.positions[:, None, None] - positions[..., None]
    seen = segment.visible[:, :, None]
    if pattern.causal:
        seen &= offset <= 0
    if pattern.window is not None:
        seen &= offset > -pattern.window
    if pattern.bias is not None:
        bias = jnp.take(pattern.bias.T, offset + len(pattern.bias) // 2, axis=1, mode="clip")
        scores += bias.reshape(scores.shape[1], -1, *offset.shape).transpose(2, 0, 3, 1, 4, 5)
    return jnp.where(seen[:, None, :, None], scores, jnp.finfo(jnp.float32).min)
