"""Puts one weight of a checkpoint on its devices, in the form that was asked for."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxgen._mesh import MODEL, spec
from jaxgen.models._checkpoint import Checkpoint
from jaxgen.models._quantized import Quantized, quantize_rows
from jaxgen.models._stored import Stored

_ALIGNMENT = 64


def sharding_of(weight: Stored, mesh: Mesh) -> NamedSharding:
    axis, pieces = weight.split or (0, 0)
    return NamedSharding(mesh, spec(mesh, (pieces,) * (axis + 1), (*(None,) * axis, MODEL) if pieces else ()))


def read_weight(checkpoint: Checkpoint, weight: Stored, dtype: Any, quantize: bool, mesh: Mesh | None) -> Any:
    """Reads each slice that this host's devices hold once, a block at a time, so no second copy is ever whole."""
    quantize = quantize and weight.is_projection
    whole = (slice(None),) * len(weight.shape)
    sharding = None if mesh is None else sharding_of(weight, mesh)
    places: Any = {None: whole} if sharding is None else sharding.addressable_devices_indices_map(weight.shape)
    slices: dict[Any, list[np.ndarray]] = {}
    shards = []
    for device, index in places.items():
        ranges = tuple(range(size)[part] for size, part in zip(weight.shape, index, strict=True))
        if ranges not in slices:
            slices[ranges] = (_read_quantized if quantize else _read)(checkpoint, weight, ranges, dtype)
        shards.append(jax.block_until_ready(jax.device_put(slices[ranges], device, may_alias=True)))

    def joined(parts: Any) -> jax.Array:
        if sharding is None:
            return parts[0]
        rank = parts[0].ndim
        own = NamedSharding(sharding.mesh, jax.P(*tuple(sharding.spec)[:rank]))
        return jax.make_array_from_single_device_arrays(weight.shape[:rank], own, list(parts))

    arrays = [joined(parts) for parts in zip(*shards, strict=True)]
    return Quantized(arrays[0], arrays[1], dtype) if quantize else arrays[0]


def _read(checkpoint: Checkpoint, weight: Stored, ranges: tuple[range, ...], dtype: Any) -> list[np.ndarray]:
    array = _aligned(tuple(map(len, ranges)), dtype)
    for start, block in checkpoint.blocks(weight, *ranges):
        array[start - ranges[0].start :][: len(block)] = block
    return [array]


def _read_quantized(checkpoint: Checkpoint, weight: Stored, ranges: tuple[range, ...], dtype: Any) -> list[np.ndarray]:
    rows, columns = ranges
    values, scales = _aligned((len(rows), len(columns)), np.dtype(np.int8)), np.empty(len(rows), np.float32)
    # Whole rows, so that a scale does not depend on how the columns are split.
    for start, block in checkpoint.blocks(weight, rows):
        part = slice(start - rows.start, start - rows.start + len(block))
        integers, scales[part] = quantize_rows(block)
        values[part] = integers[:, columns.start : columns.stop]
    return [values, scales]


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that JAX's CPU backend can adopt without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
