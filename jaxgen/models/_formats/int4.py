"""Weights as 4-bit integers, with a scale and a zero point for each group of inputs."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8, UInt32

from jaxgen._core.pytree import PyTree, static
from jaxgen.models._formats.int8 import to_int8
from jaxgen.models._formats.packed import Packed, as_words
from jaxgen.models._formats.quantized import Quantized

_GROUP = 32
_SPANS = (15.0, 14.5, 15.5, 16.0)
"""The search tries to cover a group's range with so many steps. Over 15 clips its ends, for finer steps between."""


class Int4(PyTree, Packed):
    """`points` holds each group's zero point, in 256ths of the range of the codes."""

    words: UInt32[Array, "*experts outputs words"]
    scales: Float[Array, "*experts outputs groups"]
    points: UInt8[Array, "*experts outputs groups"]
    dtype: Any = static(default=None)

    array_dtypes: ClassVar = {"words": "uint32", "scales": "float32", "points": "uint8"}
    bits = 4
    words_per_run = 4

    def value(self, codes: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
        return codes.astype(jnp.int32).astype(jnp.float32)  # A CPU converts signed integers faster.

    def zeros(self) -> Float[Array, "outputs groups"]:
        return self.points.astype(jnp.float32) * 2.0 ** (self.bits - 8)


class GroupedInt8(Int4):
    bits = 8


def to_int4(rows: np.ndarray) -> Quantized:
    """Quantises groups of 32 inputs, or fewer if that does not divide a row. Rows that fill no whole words get int8."""
    if (size := math.gcd(rows.shape[1], _GROUP)) < 8:
        return to_int8(rows)
    # With a group in each column, NumPy's sums run along whole rows.
    groups = np.ascontiguousarray(rows.reshape(-1, size).T, np.float32)
    steps, zeros = _search(groups)
    points = np.clip(np.rint(zeros * 16), 0, 255)
    codes = _codes(groups, steps, points / 16).astype(np.uint8)
    words = as_words((codes[::2] | codes[1::2] << 4).T.reshape(len(rows), -1))
    arrays: Any = words, steps.reshape(len(rows), -1), points.astype(np.uint8).reshape(len(rows), -1)
    return Int4(*arrays)


def _codes(groups: np.ndarray, steps: np.ndarray | np.float32, zeros: np.ndarray) -> np.ndarray:
    codes = groups / steps
    codes += zeros
    return np.clip(np.rint(codes, out=codes), 0, 15, out=codes)


def _search(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's step and zero point. For each of a few roundings it fits both by least squares, and keeps the best.

    Large weights count for more in the fit, since they do in the model.
    """
    low, high = np.minimum(groups.min(axis=0), 0), np.maximum(groups.max(axis=0), 0)
    extent = np.maximum(high - low, np.float32(1e-30))
    unit = groups / extent
    importance = np.abs(unit) + np.sqrt(np.square(unit).mean(axis=0)) + np.float32(1e-9)
    importance /= importance.sum(axis=0)
    mean = _dot(importance, unit)
    centred = importance * (unit - mean)
    steps, zeros, best = np.full_like(extent, 1 / 15), -15 * low / extent, np.zeros_like(extent)
    for span in _SPANS:
        codes = _codes(unit, np.float32(1 / span), 7.5 - span * (low + high) / (2 * extent))
        mean_code = _dot(importance, codes)
        codes -= mean_code
        covariance = _dot(centred, codes)
        step = np.maximum(covariance / np.maximum(_dot(importance * codes, codes), 1e-9), np.float32(1e-6))
        zero = mean_code - mean / step
        is_better = (step * covariance > best) & (zero >= 0) & (zero < 16)  # The variance that the fit explains.
        steps, zeros, best = (
            np.where(is_better, *pair) for pair in ((step, steps), (zero, zeros), (step * covariance, best))
        )
    return steps * extent, zeros


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ig,ig->g", a, b)
