"""Weights as 8-bit integers, with a scale for each row."""

from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.pytree import PyTree, static
from jaxgen.models._formats.quantized import Quantized
from jaxgen.models._kernels.matmul import int8_product


class Int8(PyTree, Quantized):
    """The matrix `values * scales[:, None]`."""

    values: Int[Array, "*experts outputs inputs"]
    scales: Float[Array, "*experts outputs"]
    dtype: Any = static(default=None)

    array_dtypes: ClassVar = {"values": "int8", "scales": "float32"}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def decoded(self) -> Float[Array, "outputs inputs"]:
        return self.values * self.scales[:, None]

    def multiply(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return int8_product(x, self.values, self.scales, self.dtype)


def to_int8(rows: np.ndarray) -> Quantized:
    """Rounds each row to multiples of a 127th of its largest magnitude."""
    rows = rows.astype(np.float32)
    scales: Any = np.maximum(np.abs(rows).max(axis=1), np.finfo(np.float32).tiny * 127) / 127
    return Int8(np.rint(rows / scales[:, None]).astype(np.int8), scales)
