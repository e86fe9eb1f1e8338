"""Puts the weights of a checkpoint on their devices, converted or quantised as requested."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxgen._core.mesh import EXPERT, MODEL, spec
from jaxgen._core.types import Tree
from jaxgen.models._checkpoints.checkpoint import Checkpoint
from jaxgen.models._formats import Quantizer
from jaxgen.models._formats.quantized import Fused, Quantized
from jaxgen.models._formats.stored import Stored

_ALIGNMENT = 64
_MOST_THREADS = 4

_Slice: TypeAlias = tuple[range, ...]


@dataclasses.dataclass(frozen=True)
class _Shards:
    """One array of a weight: the slice that each of this host's devices gets."""

    shape: tuple[int, ...]
    sharding: NamedSharding | None
    slices: dict[jax.Device | None, np.ndarray]

    def on_devices(self) -> jax.Array:
        parts = [jax.device_put(array, device, may_alias=True) for device, array in self.slices.items()]
        jax.block_until_ready(parts)
        if self.sharding is None:
            return parts[0]
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, parts)


def sharding_of(weight: Stored, mesh: Mesh, shape: tuple[int, ...] | None = None) -> NamedSharding:
    """The sharding of a weight or, given its shape, of one array of its quantised form."""
    sizes, is_stacked = list(shape or weight.shape), weight.copies is not None
    axes: list[str | None] = [EXPERT if is_stacked else None] + [None] * (len(sizes) - 1)
    if weight.split is not None and (axis := weight.split[0] + is_stacked) < len(sizes):
        sizes[axis], axes[axis] = math.gcd(sizes[axis], weight.split[1]), MODEL
    return NamedSharding(mesh, spec(mesh, tuple(sizes), tuple(axes)))


def read_weights(
    checkpoint: Checkpoint,
    weights: Sequence[Stored],
    dtype: np.dtype,
    quantizer_of: Callable[[Stored], Quantizer | None],
    mesh: Mesh | None,
) -> Iterator[jax.Array | Quantized]:
    """Yields the weights in order. Threads read only a few ahead, so the host never holds a whole model for a GPU."""

    def read(weight: Stored) -> Tree:
        parts = tuple(
            _read(checkpoint, part, dtype, quantizer_of(weight), mesh) for part in checkpoint.by_format(weight)
        )
        return parts[0] if len(parts) == 1 else Fused(parts, weight.groups, dtype)

    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    ahead: collections.deque[Future[Tree]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for index in range(len(weights)):
            ahead.extend(pool.submit(read, later) for later in weights[index + len(ahead) : index + 2 * threads])
            # Transfer in the caller's thread, because `jax.default_device` is thread-local.
            yield jax.tree.map(_Shards.on_devices, ahead.popleft().result())


def _read(
    checkpoint: Checkpoint, weight: Stored, dtype: np.dtype, quantizer: Quantizer | None, mesh: Mesh | None
) -> Tree:
    """Reads the shards of this host's devices, each distinct one once. It reads in blocks, to avoid a second copy."""
    is_quantized = checkpoint.is_quantized(weight)
    if not is_quantized and (quantizer is None or not weight.is_projection):
        dtype, fill = np.dtype(np.float32) if weight.is_precise else dtype, functools.partial(_fill, checkpoint)
        return _sharded(weight, [jax.ShapeDtypeStruct(weight.shape, dtype)], mesh, fill)[0]

    def blocks(copy: Stored, rows: range) -> Iterator[tuple[int, Tree]]:
        # Whole rows, so that a scale does not depend on how the columns are sharded.
        for start, block in checkpoint.blocks(copy, rows):
            yield start, block if is_quantized or quantizer is None else quantizer(block)

    def fill_quantized(copy: Stored, slices: Sequence[_Slice], arrays: Sequence[np.ndarray]) -> None:
        for start, block in blocks(copy, rows := slices[0][0]):
            for (_, *columns), array, part in zip(slices, arrays, jax.tree.leaves(block), strict=True):
                array[start - rows.start :][: len(part)] = part[:, *(slice(x.start, x.stop) for x in columns)]

    first, structure = jax.tree.flatten(next(blocks(weight.unstacked()[0], range(1)))[1].replace(dtype=dtype))
    kinds = [jax.ShapeDtypeStruct((*weight.shape[:-1], *part.shape[1:]), part.dtype) for part in first]
    return jax.tree.unflatten(structure, _sharded(weight, kinds, mesh, fill_quantized))


def _sharded(
    weight: Stored, kinds: Sequence[jax.ShapeDtypeStruct], mesh: Mesh | None, fill: Callable[..., None]
) -> list[_Shards]:
    """Makes the slices of a weight's arrays, and calls `fill` for each expert that they hold a part of."""

    @functools.cache
    def read(slices: tuple[_Slice, ...]) -> list[np.ndarray]:
        arrays = [_aligned(tuple(map(len, ranges)), kind.dtype) for ranges, kind in zip(slices, kinds, strict=True)]
        if weight.copies is None:
            fill(weight, slices, arrays)
        else:
            copies = weight.unstacked()
            for index, *parts in zip(slices[0][0], *arrays, strict=True):
                fill(copies[index], [ranges[1:] for ranges in slices], parts)
        return arrays

    shardings = [None if mesh is None else sharding_of(weight, mesh, kind.shape) for kind in kinds]
    slices = [_slices(kind.shape, sharding) for kind, sharding in zip(kinds, shardings, strict=True)]
    held = {device: read(tuple(each[device] for each in slices)) for device in slices[0]}
    return [
        _Shards(kind.shape, shardings[index], {device: arrays[index] for device, arrays in held.items()})
        for index, kind in enumerate(kinds)
    ]


def _slices(shape: tuple[int, ...], sharding: NamedSharding | None) -> dict[jax.Device | None, _Slice]:
    whole = tuple(map(range, shape))
    if sharding is None:
        return {None: whole}
    indices = sharding.addressable_devices_indices_map(shape)
    return {device: tuple(a[b] for a, b in zip(whole, index or (), strict=True)) for device, index in indices.items()}


def _fill(checkpoint: Checkpoint, weight: Stored, slices: Sequence[_Slice], arrays: Sequence[np.ndarray]) -> None:
    (ranges,), (array,) = slices, arrays
    for start, block in checkpoint.blocks(weight, *ranges):
        part = array[start - ranges[0].start :][: len(block)]
        if (block.dtype, part.dtype) == (jnp.bfloat16, np.float32):
            # A bfloat16 is the upper half of a float32, and this shift is faster than the cast.
            np.left_shift(block.view(np.uint16), 16, out=part.view(np.uint32), dtype=np.uint32)
        else:
            part[...] = block


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX's CPU backend can adopt without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
