"""Weights as 8-bit integers."""

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen._core.pytree import PyTree, static


class Quantized(PyTree):
    """The matrix `values * scales[:, None]`. `dtype` is that of the model's other weights."""

    values: Int[Array, "*experts outputs inputs"]
    scales: Float[Array, "*experts outputs"]
    dtype: DTypeLike = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def quantize_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rounds each row to multiples of a 127th of its largest magnitude."""
    rows = rows.astype(np.float32)
    scales = np.maximum(np.abs(rows).max(axis=1), np.finfo(np.float32).tiny * 127) / 127
    return np.rint(rows / scales[:, None]).astype(np.int8), scales
