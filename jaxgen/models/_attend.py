"""Attention over stretches of keys and values that a batch shares, a prompt's hypotheses share, or each one owns."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._buckets import largest_divisor
from jaxgen._mesh import mesh_of
from jaxgen._pytree import PyTree, static

_SCORES_PER_CHUNK = {"cpu": 2**22, "default": 2**27}
"""A CPU is fastest when a chunk's scores stay in its caches; an accelerator needs large products to be busy."""

_LEAST_SPAN = 128
_LEAST_SKIPPED_BYTES = 2**25
"""A branch makes an accelerator wait for the host, which takes about as long as reading this much."""


class Segment(PyTree):
    """Keys and values. The first axis has size 1 if a batch shares them, and the third if a prompt's hypotheses do."""

    keys: Float[Array, "#batch heads #n slots size"]
    values: Float[Array, "#batch heads #n slots size"]
    positions: Int[Array, "#batch slots"]
    visible: Bool[Array, "#batch #n slots"]
    filled: Int[Array, " #batch"] | None = None  # No query needs the slots from here on, so they may be skipped.

    @property
    def slots(self) -> int:
        return self.keys.shape[3]

    def first(self, slots: int) -> "Segment":
        keys, values = self.keys[:, :, :, :slots], self.values[:, :, :, :slots]
        return Segment(keys, values, self.positions[:, :slots], self.visible[..., :slots])


class Pattern(PyTree):
    """Which keys a query sees, and what is done to their scores.

    Attributes:
        causal: No key after the query.
        window: No key this far behind the query, or further.
        bias: One number per head for each offset from query to key, centred on 0 and clipped at the ends.
        soft_cap: Scores become `soft_cap * tanh(scores / soft_cap)`, before the bias.
    """

    causal: bool = static()
    window: int | None = static(default=None)
    bias: Float[Array, "offsets heads"] | None = None
    soft_cap: float | None = static(default=None)


def attend(
    queries: Float[Array, "batch n new heads size"],
    positions: Int[Array, "#batch #n new"],
    segments: Sequence[Segment],
    pattern: Pattern,
) -> Float[Array, "batch n new heads size"]:
    """One softmax over all the segments, for scaled queries. A query that sees nothing gets a finite result."""
    # The segment with the most to skip comes last.
    segments = sorted((s for s in segments if s.slots), key=lambda s: s.keys.size * (s.filled is not None))
    if not _spans(segments[-1], queries.shape[2], 0):
        return _in_full(queries, positions, segments, pattern)
    on_cpu, elsewhere = (functools.partial(_in_spans, least) for least in (0, _LEAST_SKIPPED_BYTES))
    return jax.lax.platform_dependent(queries, positions, segments, pattern, cpu=on_cpu, default=elsewhere)


def _spans(segment: Segment, new: int, least_bytes: int) -> list[int]:
    """A sixteenth and a quarter of the slots. A span is copied before it is read, so a half would gain nothing."""
    per_slot = 2 * segment.keys.dtype.itemsize * segment.keys.size // segment.slots
    spans = [] if segment.filled is None else [segment.slots // 16, segment.slots // 4]
    return [span for span in spans if span >= max(new, _LEAST_SPAN) and 3 * span * per_slot >= least_bytes]


def _in_spans(least_bytes: int, queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    """Reads the last segment as far as the shortest span that holds its filled slots, so that room costs little."""
    *others, last = segments
    if not (spans := _spans(last, queries.shape[2], least_bytes)) or last.filled is None:
        return _in_full(queries, positions, segments, pattern)

    def within(span: int) -> Array:
        return _in_full(queries, positions, [*others, last.first(span)], pattern)

    branches = [functools.partial(within, span) for span in (*spans, last.slots)]
    return jax.lax.switch((last.filled.max() > jnp.asarray(spans)).sum(), branches)


def _in_full(queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    scores = math.prod(queries.shape[:-1]) * sum(segment.slots for segment in segments)
    if scores <= min(_SCORES_PER_CHUNK.values()):
        return _at_once(queries, positions, segments, pattern)
    forms = {
        platform: functools.partial(_in_chunks, queries.shape[2] * limit // scores)
        for platform, limit in _SCORES_PER_CHUNK.items()
    }
    return jax.lax.platform_dependent(queries, positions, segments, pattern, **forms)


def _in_chunks(most: int, queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    new = queries.shape[2]
    if (size := largest_divisor(new, max(most, 16))) == new:
        return _at_once(queries, positions, segments, pattern)

    # A few queries at a time, so that memory grows with the length and not with its square. Results replace their
    # queries: XLA would make each layer's empty array for them at the start, and hold them all at once.
    def chunk(index: Array, rows: Array) -> Array:
        these, at = (jax.lax.dynamic_slice_in_dim(array, index * size, size, axis=2) for array in (rows, positions))
        mixed = jax.checkpoint(_at_once, prevent_cse=False)(these, at, segments, pattern)
        return jax.lax.dynamic_update_slice_in_dim(rows, mixed, index * size, axis=2)

    return jax.lax.fori_loop(0, new // size, chunk, queries.astype(jnp.float32))


def _at_once(queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    if _is_fusable(queries, segments, pattern) and _fused_implementation():
        return jax.lax.platform_dependent(queries, positions, segments, pattern, cuda=_fused, default=_plain)
    return _plain(queries, positions, segments, pattern)


def _plain(queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    batch, n, new, heads, size = queries.shape
    kv_heads, dtype = segments[0].keys.shape[1], segments[0].keys.dtype
    # Query heads that share a key head become more queries of it, so keys are read once and never repeated.
    grouped = queries.reshape(batch, n, new, kv_heads, -1, size).transpose(0, 3, 1, 4, 2, 5).astype(dtype)
    scores = [_masked(_product("bhnqd,bhnsd->bhnqs", grouped, s.keys), positions, s, pattern) for s in segments]
    top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, [part.max(axis=-1, keepdims=True) for part in scores]))
    weights = [jnp.exp(part - top) for part in scores]
    parts = [_product("bhnqs,bhnsd->bhnqd", w.astype(dtype), s.values) for w, s in zip(weights, segments, strict=True)]
    mixed = functools.reduce(jnp.add, parts) / sum(part.sum(axis=-1, keepdims=True) for part in weights)
    return jnp.transpose(mixed, (0, 2, 4, 1, 3, 5)).reshape(batch, n, new, heads, size)


def _product(equation: str, rows: Array, other: Array) -> Array:
    """All the rows that share `other` are multiplied by it together."""
    if len(other) < len(rows):
        return _product(equation, rows.swapaxes(0, 1)[None], other)[0].swapaxes(0, 1)
    merged = rows.reshape(*other.shape[:3], -1, rows.shape[-1])
    return jnp.einsum(equation, merged, other, preferred_element_type=jnp.float32).reshape(*rows.shape[:-1], -1)


def _masked(
    scores: Float[Array, "batch kv_heads n group new slots"], positions: Array, segment: Segment, pattern: Pattern
) -> Array:
    if pattern.soft_cap is not None:
        scores = pattern.soft_cap * jnp.tanh(scores / pattern.soft_cap)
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


def _is_fusable(queries: Array, segments: list[Segment], pattern: Pattern) -> bool:
    """Whether this is a pass over many tokens, in half precision and on one device, of a shape that cuDNN takes."""
    (_, n, new, _, size), keys = queries.shape, segments[0].keys
    is_plain = n == len(segments) == 1 and pattern.bias is None and pattern.soft_cap is None and mesh_of(keys) is None
    return is_plain and keys.dtype.itemsize == 2 and new % 16 == keys.shape[3] % 2 == size % 8 == 0 and size <= 128


@jax.custom_jvp
def _fused(queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    keys, values = (array[:, :, 0].swapaxes(1, 2) for array in (segments[0].keys, segments[0].values))
    mask = jnp.broadcast_to(_seen(positions, segments[0], pattern), (len(keys), 1, queries.shape[2], keys.shape[1]))
    return _kernel(queries[:, 0].astype(keys.dtype), keys, values, mask)[:, None].astype(jnp.float32)


# cuDNN's wrapper has no forward derivative.
_fused.defjvp(lambda primals, tangents: (_fused(*primals), jax.jvp(_plain, primals, tangents)[1]))


@jax.custom_batching.sequential_vmap  # cuDNN's wrapper raises on a mapped mask.
def _kernel(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
    implementation = _fused_implementation()
    return jax.nn.dot_product_attention(queries, keys, values, mask=mask, scale=1.0, implementation=implementation)


def _fused_implementation() -> Literal["cudnn"] | None:
    """cuDNN's kernel needs an NVIDIA GPU from Ampere on, and JAX looks for one while it traces."""
    device = jax.local_devices()[0]
    has_kernel = "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
    return "cudnn" if has_kernel else None
