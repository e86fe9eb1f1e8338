"""Attention over stretches of keys and values that hypotheses either share or own."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._mesh import mesh_of
from jaxgen._pytree import PyTree, static

_SCORES_PER_CHUNK = {"cpu": 2**22, "default": 2**27}
"""A CPU is fastest when a chunk's scores stay in its caches; an accelerator needs large products to be busy."""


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
    scores = math.prod(queries.shape[:-1]) * sum(segment.keys.shape[3] for segment in segments)
    if scores <= min(_SCORES_PER_CHUNK.values()):
        return _attend(queries, positions, segments, pattern)
    forms = {
        platform: functools.partial(_in_chunks, queries.shape[2] * limit // scores)
        for platform, limit in _SCORES_PER_CHUNK.items()
    }
    return jax.lax.platform_dependent(queries, positions, list(segments), pattern, **forms)


def _in_chunks(most: int, queries: Array, positions: Array, segments: Sequence[Segment], pattern: Pattern) -> Array:
    new = queries.shape[2]
    size = max(size for size in range(1, min(max(most, 16), new) + 1) if new % size == 0)
    if size == new:
        return _attend(queries, positions, segments, pattern)

    # A few queries at a time, so that memory grows with the length and not with its square. Results replace their
    # queries: XLA would make each layer's empty array for them at the start, and hold them all at once.
    def chunk(index: Array, rows: Array) -> Array:
        these, at = (jax.lax.dynamic_slice_in_dim(array, index * size, size, axis=2) for array in (rows, positions))
        mixed = jax.checkpoint(_attend, prevent_cse=False)(these, at, segments, pattern)
        return jax.lax.dynamic_update_slice_in_dim(rows, mixed, index * size, axis=2)

    return jax.lax.fori_loop(0, new // size, chunk, queries.astype(jnp.float32))


def _attend(queries: Array, positions: Array, segments: Sequence[Segment], pattern: Pattern) -> Array:
    batch, n, new, heads, size = queries.shape
    if _is_fusable(queries, segments, pattern) and (implementation := _fused_implementation()):
        keys, values = (array[:, :, 0].swapaxes(1, 2) for array in (segments[0].keys, segments[0].values))
        mask = jnp.broadcast_to(_seen(positions, segments[0], pattern), (batch, 1, new, keys.shape[1]))
        fused = jax.nn.dot_product_attention(
            queries[:, 0].astype(keys.dtype), keys, values, mask=mask, scale=1.0, implementation=implementation
        )
        return fused[:, None].astype(jnp.float32)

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
    if pattern.bias is not None:
        offsets = _offsets(positions, segment)
        bias = jnp.take(pattern.bias.T, offsets + len(pattern.bias) // 2, axis=1, mode="clip")
        scores += bias.reshape(scores.shape[1], -1, *offsets.shape).transpose(2, 0, 3, 1, 4, 5)
    return jnp.where(_seen(positions, segment, pattern)[:, None, :, None], scores, jnp.finfo(jnp.float32).min)


def _offsets(positions: Array, segment: Segment) -> Int[Array, "batch #n new slots"]:
    return segment.positions[:, None, None] - positions[..., None]


def _seen(positions: Array, segment: Segment, pattern: Pattern) -> Bool[Array, "#batch #n #new slots"]:
    seen, offsets = segment.visible[:, :, None], _offsets(positions, segment)
    if pattern.causal:
        seen &= offsets <= 0
    return seen if pattern.window is None else seen & (offsets > -pattern.window)


def _is_fusable(queries: Array, segments: Sequence[Segment], pattern: Pattern) -> bool:
    """Whether this is a pass over many tokens, in half precision and on one device, of a shape that cuDNN takes."""
    (_, n, new, _, size), keys = queries.shape, segments[0].keys
    is_plain = n == len(segments) == 1 and pattern.bias is None and mesh_of(keys) is None
    return is_plain and keys.dtype.itemsize == 2 and new % 16 == keys.shape[3] % 2 == size % 8 == 0 and size <= 128


def _fused_implementation() -> Any:
    """cuDNN's kernel needs an NVIDIA GPU from Ampere on. JAX looks for it while tracing, so this choice cannot wait."""
    device = jax.local_devices()[0]
    has_kernel = "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
    return "cudnn" if has_kernel else None
