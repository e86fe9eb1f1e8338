"""What a quantised weight must offer, and the two things that layers do with any weight."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen._core.pytree import PyTree, static
from jaxgen.models._kernels.matmul import decoded_rows, float_product, float_rows


class Quantized:
    """A matrix in few bits. A format is a `PyTree` that subclasses this.

    Each of its arrays has the matrix's rows on its first axis. A second axis covers the columns, in equal shares and in
    order. Looking up, fusing, stacking, sharding and saving all follow from that.

    Attributes:
        dtype: That of the model's other weights, as the last field.
        array_dtypes: The dtype of each array, by its field.
    """

    dtype: Any
    array_dtypes: ClassVar[Mapping[str, str]]

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def decoded(self) -> Float[Array, "outputs inputs"]:
        """The matrix in float32."""
        raise NotImplementedError

    def multiply(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        """`x @ decoded().T`."""
        raise NotImplementedError


class Fused(PyTree, Quantized):
    """A fused projection whose modules the checkpoint holds in different formats. `groups` is as in `Stored`."""

    parts: tuple[Any, ...]
    groups: int = static()
    dtype: Any = static()

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, _, inputs = self.parts[0].shape
        return *experts, sum(part.shape[-2] for part in self.parts), inputs

    def decoded(self) -> Float[Array, "outputs inputs"]:
        return self._interleaved([as_floats(part).T for part in self.parts]).T

    def multiply(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return self._interleaved([project(x, part) for part in self.parts])

    def _interleaved(self, parts: list[Array]) -> Array:
        return jnp.concatenate([y.reshape(len(y), self.groups, -1) for y in parts], axis=2).reshape(len(parts[0]), -1)


def project(x: Float[Array, "*rows inputs"], weight: Array | Quantized) -> Float[Array, "*rows outputs"]:
    """`x @ weight.T` for an `[outputs, inputs]` weight, accumulated in float32."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product = weight.multiply(rows) if isinstance(weight, Quantized) else float_product(rows, weight)
    return product.reshape(*x.shape[:-1], weight.shape[0])


def look_up(weight: Array | Quantized, ids: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
    """Rows of a weight, in float32."""
    return decoded_rows(weight, as_floats, ids) if isinstance(weight, Quantized) else float_rows(weight, ids)


def as_floats(weight: Array | Quantized) -> Float[Array, "outputs inputs"]:
    return weight.decoded() if isinstance(weight, Quantized) else weight
