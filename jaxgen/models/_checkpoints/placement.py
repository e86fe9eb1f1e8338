"""Puts the weights of a checkpoint on their devices, converted or quantised as requested."""

import collections
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxgen._core.mesh import MODEL, spec
from jaxgen.models._checkpoints.checkpoint import Checkpoint
from jaxgen.models._formats.int8 import Quantized, quantize_rows
from jaxgen.models._formats.stored import Stored

_ALIGNMENT = 64
_MOST_THREADS = 4

_Shards: TypeAlias = dict[jax.Device | None, list[np.ndarray]]
"""Each device's slice of a weight: one array, or int8 values and their scales."""


def sharding_of(weight: Stored, mesh: Mesh) -> NamedSharding:
    axis, pieces = weight.split or (0, 0)
    axis += weight.copies is not None
    return NamedSharding(mesh, spec(mesh, (pieces,) * (axis + 1), (*(None,) * axis, MODEL) if pieces else ()))


def read_weights(
    checkpoint: Checkpoint, weights: Sequence[Stored], dtype: np.dtype, quantize: bool, mesh: Mesh | None
) -> Iterator[jax.Array | Quantized]:
    """Yields the weights in order. Threads read only a few ahead, so the host never holds a whole model for a GPU."""
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    ahead: collections.deque[Future[_Shards]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for index, weight in enumerate(weights):
            for later in weights[index + len(ahead) : index + 2 * threads]:
                ahead.append(pool.submit(_read, checkpoint, later, dtype, quantize and later.is_projection, mesh))
            # Transfer in the caller's thread, because `jax.default_device` is thread-local.
            arrays = _on_devices(ahead.popleft().result(), weight, mesh)
            yield arrays[0] if len(arrays) == 1 else Quantized(arrays[0], arrays[1], dtype)


def _on_devices(shards: _Shards, weight: Stored, mesh: Mesh | None) -> list[jax.Array]:
    held = jax.block_until_ready([jax.device_put(arrays, device, may_alias=True) for device, arrays in shards.items()])
    if mesh is None:
        return held[0]

    def joined(parts: Sequence[jax.Array]) -> jax.Array:
        rank = parts[0].ndim
        sharding = NamedSharding(mesh, jax.P(*tuple(sharding_of(weight, mesh).spec)[:rank]))
        return jax.make_array_from_single_device_arrays(weight.shape[:rank], sharding, list(parts))

    return [joined(parts) for parts in zip(*held, strict=True)]


def _read(checkpoint: Checkpoint, weight: Stored, dtype: np.dtype, quantize: bool, mesh: Mesh | None) -> _Shards:
    """Reads the shards of this host's devices, each distinct one once. It reads in blocks, to avoid a second copy."""

    def read(ranges: tuple[range, ...]) -> list[np.ndarray]:
        shape = tuple(map(len, ranges))
        arrays = (
            [_aligned(shape, np.dtype(np.int8)), np.empty(shape[:-1], "f4")] if quantize else [_aligned(shape, dtype)]
        )
        fill = _fill_quantized if quantize else _fill
        if weight.copies is None:
            fill(checkpoint, weight, ranges, *arrays)
        else:
            for copy, *parts in zip(weight.unstacked(), *arrays, strict=True):
                fill(checkpoint, copy, ranges[1:], *parts)
        return arrays

    whole = tuple(map(range, weight.shape))
    if mesh is None:
        return {None: read(whole)}
    indices = sharding_of(weight, mesh).addressable_devices_indices_map(weight.shape)
    shards = {device: tuple(a[b] for a, b in zip(whole, index or (), strict=True)) for device, index in indices.items()}
    slices = {ranges: read(ranges) for ranges in set(shards.values())}
    return {device: slices[ranges] for device, ranges in shards.items()}


def _fill(checkpoint: Checkpoint, weight: Stored, ranges: tuple[range, ...], array: np.ndarray) -> None:
    for start, block in checkpoint.blocks(weight, *ranges):
        part = array[start - ranges[0].start :][: len(block)]
        if (block.dtype, part.dtype) == (jnp.bfloat16, np.float32):
            # A bfloat16 is the upper half of a float32, and this shift is faster than the cast.
            np.left_shift(block.view(np.uint16), 16, out=part.view(np.uint32), dtype=np.uint32)
        else:
            part[...] = block


def _fill_quantized(
    checkpoint: Checkpoint, weight: Stored, ranges: tuple[range, ...], values: np.ndarray, scales: np.ndarray
) -> None:
    rows, columns = ranges
    # Whole rows, so that a scale does not depend on how the columns are sharded.
    for start, block in checkpoint.blocks(weight, rows):
        part = slice(start - rows.start, start - rows.start + len(block))
        integers, scales[part] = quantize_rows(block)
        values[part] = integers[:, columns.start : columns.stop]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX's CPU backend can adopt without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
