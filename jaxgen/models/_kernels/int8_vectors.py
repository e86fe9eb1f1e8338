"""Keys or values in 8 bits, with a scale for each token and head."""

from typing import NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8

from jaxgen._core.pytree import PyTree, static

LEVELS = 127


class Int8Vectors(PyTree):
    """Stands for `codes * scales / LEVELS`. Both arrays have the same leading axes, so `jax.tree.map` can move them.

    Attributes:
        scales: The largest magnitude in each vector. A vector that is not finite has the scale NaN.
        dtype: What the codes are converted to for a product.
    """

    codes: Int8[Array, "*vectors size"]
    scales: Float[Array, "*vectors 1"]
    dtype: np.dtype = static()

    @classmethod
    def of(cls, vectors: Float[Array, "*vectors size"]) -> "Int8Vectors":
        return cls(*_rounded(vectors), vectors.dtype)

    @classmethod
    def zeros_like(cls, vectors: Float[Array, "*vectors size"]) -> "Int8Vectors":
        return cls(jnp.zeros(vectors.shape, jnp.int8), jnp.zeros((*vectors.shape[:-1], 1), jnp.float32), vectors.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def size(self) -> int:
        return self.codes.size

    def __len__(self) -> int:
        return len(self.codes)


Vectors: TypeAlias = Float[Array, "..."] | Int8Vectors


def as_floats(vectors: Vectors) -> Array:
    if not isinstance(vectors, Int8Vectors):
        return vectors
    return (vectors.codes * (vectors.scales / LEVELS)).astype(vectors.dtype)


@jax.custom_jvp
def _rounded(vectors: Array) -> tuple[Array, Array]:
    vectors = vectors.astype(jnp.float32)
    scales = jnp.abs(vectors).max(axis=-1, keepdims=True)
    codes = jnp.round(jnp.nan_to_num(vectors / scales) * LEVELS).astype(jnp.int8)
    return codes, jnp.where(jnp.isfinite(vectors).all(axis=-1, keepdims=True), scales, jnp.nan)


@_rounded.defjvp
def _no_derivative(primals: object, tangents: object) -> NoReturn:
    raise TypeError(
        "no gradient passes through a cache in 8 bits: differentiate a model without cache_dtype, such as "
        "`trained = copy.copy(model); trained.cache_dtype = None`, which shares its weights"
    )
