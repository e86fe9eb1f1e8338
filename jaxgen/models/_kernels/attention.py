"""Computes attention in the form that suits its size and the platform, and skips the slots that are empty."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.arguments import is_switched_on
from jaxgen._core.buckets import largest_divisor, power_of_two
from jaxgen._core.mesh import mesh_of
from jaxgen._core.platforms import by_platform
from jaxgen.models._kernels.int8_vectors import as_floats
from jaxgen.models._kernels.segments import Pattern, Segment, grouped, normalized, plain, seen, ungrouped, weigh

_SCORES_PER_CHUNK = {"cpu": 2**22, "default": 2**27}
"""A CPU is fastest when a chunk's scores stay in its caches; an accelerator needs large products to be busy."""

_FEW = 8
_BYTES_PER_BLOCK = 2**19
_LEAST_SPAN = 128
_LEAST_SKIPPED_BYTES = 2**25
"""On an accelerator, a branch that skips empty cache slots is used only if it saves reading this many bytes."""


def attend(
    queries: Float[Array, "batch n new heads size"],
    positions: Int[Array, "#batch #n new"],
    segments: Sequence[Segment],
    pattern: Pattern,
) -> Float[Array, "batch n new heads size"]:
    """One softmax over all the segments, for scaled queries. A fully masked query gets a finite result."""
    # Only the last segment's empty slots are skipped, so the largest segment that can have some goes last.
    segments = sorted((s for s in segments if s.slots), key=lambda s: s.keys.size * (s.filled is not None))
    if not _spans(segments[-1], queries.shape[2], 0):
        return _in_full(queries, positions, segments, pattern)
    on_cpu: Callable[..., Array]
    on_cpu, elsewhere = (functools.partial(_in_spans, least) for least in (0, _LEAST_SKIPPED_BYTES))
    if 1 < len(segments[-1].keys) <= _FEW and queries.shape[2] <= _FEW and mesh_of(queries) is None:
        on_cpu = _by_rows
    # A GPU would copy each span, and wait for the host at each branch.
    forms = {"cpu": on_cpu, "cuda": _in_full, "default": elsewhere}
    return by_platform(queries, positions, segments, pattern, **forms)


def _spans(segment: Segment, new: int, least_bytes: int) -> list[int]:
    """The lengths to which a partly filled segment may be cut: a sixteenth and a quarter of its slots.

    Such a span is copied before it is read, so cutting to a half would gain nothing.
    """
    per_slot = 2 * segment.keys.dtype.itemsize * segment.keys.size // segment.slots
    spans = [] if segment.filled is None else [segment.slots // 16, segment.slots // 4]
    return [span for span in spans if span >= max(new, _LEAST_SPAN) and 3 * span * per_slot >= least_bytes]


def _in_spans(least_bytes: int, queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    """Cuts the last segment to the shortest span that holds its filled slots, so that empty slots cost little."""
    *others, last = segments
    if not (spans := _spans(last, queries.shape[2], least_bytes)) or last.filled is None:
        return _in_full(queries, positions, segments, pattern)

    def within(span: int) -> Array:
        return _in_full(queries, positions, [*others, last.part(0, span)], pattern)

    branches = [functools.partial(within, span) for span in (*spans, last.slots)]
    return jax.lax.switch((last.filled.max() > jnp.asarray(spans)).sum(), branches)


@jax.custom_jvp
def _by_rows(queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    """Reads each row of the last segment a block at a time, as far as it is filled.

    A block's copy stays in the CPU's caches, and padding and short rows cost nothing: see `benchmarks/workarounds.py`.
    """
    *others, last = segments
    assert last.filled is not None
    batch, rows = len(queries), grouped(queries, last.keys)
    per_slot = 2 * last.keys.dtype.itemsize * last.keys.size // (batch * last.slots)
    size = min(power_of_two(_BYTES_PER_BLOCK // per_slot, _LEAST_SPAN), last.slots // 2)
    blocks = -(-last.slots // size)
    counts = -(-last.filled // size)
    ends = (counts * np.tri(batch, dtype=np.int32)).sum(axis=1, dtype=jnp.int32)  # A `cumsum`, in one kernel.

    def read(index: Array, parts: Array) -> Array:
        row, block = (ends <= index).sum(dtype=jnp.int32), index - jnp.where(ends <= index, ends, 0).max()
        own, at, sight = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, row, 1), (rows, positions, pattern.sight)
        )
        sums = weigh(own, at, [last.block(row, block * size, size)], pattern.replace(sight=sight))
        part = jnp.concatenate(sums, axis=-1)
        return jax.lax.dynamic_update_slice(parts, part[None], (block, row, *[0 * row] * 5))

    # Each block gives its top score, total weight and weighted values. A skipped block's top is so low it adds nothing.
    unread = np.array([np.finfo(np.float32).min, 1, *[0] * rows.shape[-1]], np.float32)
    parts = jnp.broadcast_to(unread, (blocks, *rows.shape[:-1], len(unread)))
    parts = jax.lax.fori_loop(jnp.int32(0), ends[-1], read, parts)
    if others:
        parts = jnp.concatenate([parts, jnp.concatenate(weigh(rows, positions, others, pattern), axis=-1)[None]])
    parts = parts.reshape(len(parts), -1, len(unread))  # XLA's kernel for this sum can crash on seven axes.
    top = parts[..., :1].max(axis=0)
    merged = (jnp.exp(parts[..., :1] - top) * parts[..., 1:]).sum(axis=0)
    top, total, mixed = (x.reshape(*rows.shape[:-1], -1) for x in (top, merged[..., :1], merged[..., 1:]))
    return ungrouped(normalized(top, total, mixed, pattern))


# A loop of unknown length has no reverse derivative.
_by_rows.defjvp(lambda primals, tangents: jax.jvp(_in_full, primals, tangents))


def _in_full(queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    scores = math.prod(queries.shape[:-1]) * sum(segment.slots for segment in segments)
    if scores <= min(_SCORES_PER_CHUNK.values()):
        return _at_once(queries, positions, segments, pattern)
    forms = {
        platform: functools.partial(_in_chunks, queries.shape[2] * limit // scores)
        for platform, limit in _SCORES_PER_CHUNK.items()
    }
    return by_platform(queries, positions, segments, pattern, **forms)


def _in_chunks(most: int, queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    new = queries.shape[2]
    if (size := largest_divisor(new, max(most, 16))) == new:
        return _at_once(queries, positions, segments, pattern)

    # A few queries at a time, so that memory grows with the length and not with its square. Results overwrite their
    # queries: given a separate output array, XLA would allocate every layer's at the start and hold them all.
    def chunk(index: Array, rows: Array) -> Array:
        these, at, sight = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, index * size, size, axis=2), (rows, positions, pattern.sight)
        )
        mixed = jax.checkpoint(_at_once, prevent_cse=False)(these, at, segments, pattern.replace(sight=sight))
        return jax.lax.dynamic_update_slice_in_dim(rows, mixed, index * size, axis=2)

    return jax.lax.fori_loop(0, new // size, chunk, queries.astype(jnp.float32))


def _at_once(queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    if _is_fusable(queries, segments, pattern) and _fused_implementation():
        return by_platform(queries, positions, segments, pattern, cuda=_fused, default=plain)
    return plain(queries, positions, segments, pattern)


def _is_fusable(queries: Array, segments: list[Segment], pattern: Pattern) -> bool:
    """Whether this is a prefill or a scoring pass, in half precision, on one device and of a shape that cuDNN takes."""
    (_, n, new, _, size), keys = queries.shape, segments[0].keys
    has_extras = not pattern.is_usual or pattern.soft_cap is not None or pattern.sinks is not None
    is_plain = n == len(segments) == 1 and not has_extras and mesh_of(keys) is None
    return is_plain and keys.dtype.itemsize == 2 and new % 16 == keys.shape[3] % 2 == size % 8 == 0 and size <= 128


@jax.custom_jvp
def _fused(queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    keys, values = (as_floats(held)[:, :, 0].swapaxes(1, 2) for held in (segments[0].keys, segments[0].values))
    mask = jnp.broadcast_to(seen(positions, segments[0], pattern), (len(keys), 1, queries.shape[2], keys.shape[1]))
    return _kernel(queries[:, 0].astype(keys.dtype), keys, values, mask)[:, None].astype(jnp.float32)


# cuDNN's wrapper has no forward derivative. The value comes from `plain` too, as a second derivative needs that.
_fused.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))


@jax.custom_batching.sequential_vmap  # cuDNN's wrapper raises on a mapped mask.
def _kernel(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
    implementation = _fused_implementation()
    return jax.nn.dot_product_attention(queries, keys, values, mask=mask, scale=1.0, implementation=implementation)


def _fused_implementation() -> Literal["cudnn"] | None:
    """cuDNN's kernel needs an NVIDIA GPU from Ampere on, and JAX looks for one while it traces."""
    is_wanted = is_switched_on("JAXGEN_CUDNN")
    device = jax.local_devices()[0]
    has_kernel = "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
    return "cudnn" if has_kernel and is_wanted else None
