"""The two file formats that hold tensors. Both read slices of a tensor, flattened to at most two axes."""

import json
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_CODES = {
    "U8": "uint8",
    "I8": "int8",
    "U32": "uint32",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
}


class SafetensorsFile:
    """Validated by safetensors, but read with `np.memmap`: the library's reader copies each slice and holds the GIL."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safetensors.safe_open(path, "numpy") as checked:
                names = checked.keys()
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None
        with path.open("rb") as file:
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._start = file.tell()
        self.metadata: dict[str, str] = self._header.get("__metadata__") or {}
        self.shapes = {name: tuple(self._header[name]["shape"]) for name in names}
        self.dtypes = {name: _FLOATS.get(kind := self._header[name]["dtype"], kind) for name in names}

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        _check_floats(self, name)
        return self.mapped(name).reshape(_matrix(self.shapes[name]))[index]

    def mapped(self, name: str) -> np.ndarray:
        """The tensor in its own shape and dtype, of which only the parts that are used get read."""
        if (dtype := _CODES.get(self.dtypes[name], self.dtypes[name])) not in (*_CODES.values(), *_FLOATS.values()):
            raise ValueError(f"{name} in {self.path} has the dtype {dtype}, which is not supported")
        # Mapped for each read: pages of a mapping that stays open would count as a second copy of the weights.
        start = self._start + self._header[name]["data_offsets"][0]
        with self.path.open("rb") as file:
            return np.asarray(np.memmap(file, jnp.dtype(dtype), "r", start, self.shapes[name]))


class TorchFile:
    def __init__(self, path: Path) -> None:
        try:
            import torch
        except ImportError:
            raise ImportError(f"{path} is a PyTorch file, which only PyTorch can read: pip install torch") from None
        self.path = path
        try:
            # weights_only refuses any pickle that would run code. Only the newer, zipped format can be mapped.
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:
            raise ValueError(f"{path} is truncated, or holds more than tensors ({type(error).__name__})") from error
        if not isinstance(content, dict) or not all(isinstance(value, torch.Tensor) for value in content.values()):
            raise ValueError(f"{path} must hold a dict of tensors")
        self._tensors = content
        self.metadata: dict[str, str] = {}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in content.items()}
        self.dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in content.items()}

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        _check_floats(self, name)
        return self._tensors[name].reshape(_matrix(self.shapes[name]))[index].detach().float().numpy()

    def mapped(self, name: str) -> np.ndarray:
        raise ValueError(f"quantised weights are read only from safetensors, and {name} is in {self.path}")


class StackedExperts:
    """Presents a tensor of shape `[experts, rows, ...]` as the tensors of each expert.

    Args:
        file: The file that holds the tensor.
        name: The tensor's name, such as `layers.0.mlp.experts.gate_up_proj`.
        held: The tensors whose rows follow each other in it, in equal shares, with `{}` for the expert's number.
        is_transposed: Whether the file has each expert's rows on the last axis.
    """

    def __init__(self, file: SafetensorsFile | TorchFile, name: str, held: Sequence[str], is_transposed: bool) -> None:
        shape, self._is_transposed = file.shapes[name], is_transposed
        shape = (shape[0], *shape[:0:-1]) if is_transposed else shape
        if len(shape) < 2 + held[0].endswith(".weight") or shape[1] % len(held):
            raise ValueError(f"the tensor {name} has shape {shape}, which is not that of stacked experts")
        self._file, self._name, rows = file, name, shape[1] // len(held)
        self._starts = {
            tensor.replace("{}", str(expert)): (expert, index * rows)
            for expert in range(shape[0])
            for index, tensor in enumerate(held)
        }
        self.shapes: dict[str, tuple[int, ...]] = dict.fromkeys(self._starts, (rows, *shape[2:]))
        self.dtypes = dict.fromkeys(self._starts, file.dtypes[name])

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        (expert, first), (rows, *rest) = self._starts[name], _matrix(self.shapes[name])
        (start, stop, _), columns = index[0].indices(rows), math.prod(rest)
        if self._is_transposed:
            whole = self._file.read(self._name, (slice(expert, expert + 1),)).reshape(columns, -1).T
            return whole[first + start : first + stop, *index[1:]]
        flat = slice((first + start) * columns, (first + stop) * columns)
        return self._file.read(self._name, (slice(expert, expert + 1), flat)).reshape(-1, *rest)[:, *index[1:]]

    def mapped(self, name: str) -> np.ndarray:
        if self._is_transposed:
            raise ValueError(f"{self._name} holds quantised experts with their axes swapped, which is not supported")
        expert, first = self._starts[name]
        return self._file.mapped(self._name)[expert, first : first + self.shapes[name][0]]


class JoinedShards:
    """Presents tensors that hold consecutive rows of a table as that table. They may be in different files."""

    def __init__(self, name: str, shards: Sequence[tuple[SafetensorsFile | TorchFile, str]]) -> None:
        shapes = [file.shapes[shard] for file, shard in shards]
        if len({shape[1:] for shape in shapes}) > 1 or len(shapes[0]) != 2:
            raise ValueError(f"the shards of {name} have shapes that do not make one table: {shapes[:4]}")
        self._shards, self._starts = shards, np.cumsum([0, *(shape[0] for shape in shapes)]).tolist()
        self.shapes: dict[str, tuple[int, ...]] = {name: (self._starts[-1], shapes[0][1])}
        self.dtypes = {name: shards[0][0].dtypes[shards[0][1]]}

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        start, stop, _ = index[0].indices(self._starts[-1])
        parts = [
            file.read(shard, (slice(max(start - first, 0), stop - first), *index[1:]))
            for (file, shard), first, end in zip(self._shards, self._starts, self._starts[1:], strict=False)
            if first < stop and start < end
        ]
        return np.concatenate(parts)

    def mapped(self, name: str) -> np.ndarray:
        return self.read(name, (slice(0, 1),))  # A format looks at this only to find that it is not quantised.


def open_tensors(path: Path) -> SafetensorsFile | TorchFile:
    return TorchFile(path) if path.suffix == ".bin" else SafetensorsFile(path)


def _check_floats(file: SafetensorsFile | TorchFile, name: str) -> None:
    if (dtype := file.dtypes[name]) not in _FLOATS.values():
        raise ValueError(f"{name} in {file.path} has the dtype {dtype}; only floats are supported")


def _matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape or (1,)) if len(shape) <= 2 else (shape[0], math.prod(shape[1:]))
