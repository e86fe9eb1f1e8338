"""What a format reads a quantised checkpoint through."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxgen.models._formats.quantized import Quantized

FLOATS = ("float32", "bfloat16", "float16")


class Module:
    """The tensors of one linear module, by the ends of their names.

    Attributes:
        name: The module's, such as `model.layers.0.mlp.up_proj`.
        outputs: The rows of its matrix, by the config.
        inputs: The columns.
        used: The whole names of the tensors that have been asked for.
    """

    def __init__(self, name: str, shape: tuple[int, int], find: Callable[[str], np.ndarray | None]) -> None:
        self.name, (self.outputs, self.inputs), self._find = name, shape, find
        self.used: set[str] = set()

    def has(self, end: str) -> bool:
        return self._find(f"{self.name}.{end}") is not None

    def skip(self, end: str) -> None:
        """Accepts a tensor that is not needed, if it is there."""
        self.used.add(f"{self.name}.{end}")

    def tensor(self, end: str, dtypes: Sequence[str] | None, shape: tuple[int | None, ...] | None = None) -> np.ndarray:
        """A tensor, mapped and not yet read. `None` allows any dtype, shape or size."""
        self.used.add(name := f"{self.name}.{end}")
        if (array := self._find(name)) is None:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        if dtypes is not None and array.dtype.name not in dtypes:
            raise ValueError(f"the tensor {name} has the dtype {array.dtype}, and must be {' or '.join(dtypes)}")
        if shape is not None and (
            len(shape) != array.ndim or any(a not in (None, b) for a, b in zip(shape, array.shape, strict=True))
        ):
            raise ValueError(f"the tensor {name} has shape {array.shape}, and config.json implies {shape}")
        return array

    def share_of_inputs(self, size: int) -> int:
        """How many words or groups of `size` inputs a row has."""
        if self.inputs % size:
            raise ValueError(f"{self.name} has {self.inputs} inputs, and its format needs a multiple of {size}")
        return self.inputs // size


Reader: TypeAlias = Callable[[Module, slice], Quantized | None]
"""Gives some rows of a module, in NumPy arrays; or `None` if the checkpoint has left that module in floats."""


def require(settings: Mapping[str, Any], **allowed: Sequence[object]) -> None:
    """Raises unless each field of a `quantization_config` has one of these values. `None` stands for a missing one."""
    for name, values in allowed.items():
        if (value := settings.get(name)) not in values:
            supported = " or ".join(repr(each) for each in values if each is not None) or "none"
            raise ValueError(f"{name}={value!r} in quantization_config is not supported, only {supported}")
