"""Matrices of short codes that are packed into 32-bit words, with a scale for each group of inputs."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxgen.models._formats.quantized import Quantized
from jaxgen.models._kernels.matmul import tied, two_rows_or_more, widened_on_cpu

_FEW_ROWS_ON_CPU, _FEW_ROWS_ON_GPU = 4, 16


class Packed(Quantized):
    """The matrix `(value(code) - zero) * step`. A subclass has the fields `words` and `scales`.

    A word holds consecutive codes of a row, the first in its lowest bits. A group is a whole number of words.
    """

    words: UInt32[Array, "*experts outputs words"]
    scales: Array
    bits: ClassVar[int]

    def value(self, codes: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
        raise NotImplementedError

    def steps(self) -> Float[Array, "outputs groups"]:
        return self.scales

    def zeros(self) -> Float[Array, "outputs groups"] | None:
        return None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.words.shape[-1] * 32 // self.bits

    def decoded(self) -> Float[Array, "outputs inputs"]:
        return _by_words(self, axis=2)

    def multiply(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return _product(x, self)


def as_words(rows: np.ndarray) -> np.ndarray:
    """The same bytes, as `[rows, words]`."""
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint32)


@jax.custom_jvp
def _product(x: Array, weight: Packed) -> Array:
    on_cpu = _by_planes if len(x) <= _FEW_ROWS_ON_CPU else _widened
    on_gpu = _summed if len(x) <= _FEW_ROWS_ON_GPU else tied(_decoded_product)
    return jax.lax.platform_dependent(x, weight, cpu=tied(on_cpu), cuda=on_gpu, default=tied(_decoded_product))


def _decoded_product(x: Array, weight: Packed) -> Array:
    return two_rows_or_more(x.astype(weight.dtype), weight.decoded().astype(weight.dtype))


# The derivative of the plain form is one matrix product, where that of the sums would be one for each row.
_product.defjvp(lambda primals, tangents: jax.jvp(lambda x, weight: x @ weight.decoded().T, primals, tangents))


def _values(weight: Packed, words: Array, places: np.ndarray | int) -> Array:
    """The value of the code at each of these places in a word."""
    return weight.value((words >> np.uint32(places * weight.bits)) & np.uint32(2**weight.bits - 1))


def _for_each_word(weight: Packed, of_groups: Array) -> Array:
    return of_groups.repeat(weight.words.shape[1] // of_groups.shape[1], axis=1)


def _by_words(weight: Packed, axis: int) -> Array:
    """Decodes with a word's codes side by side (`axis` 2), or with all words' first codes first (`axis` 1)."""
    places = np.arange(32 // weight.bits).reshape(-1, *[1] * (2 - axis))
    values = _values(weight, jnp.expand_dims(weight.words, axis), places)
    if (zeros := weight.zeros()) is not None:
        values -= jnp.expand_dims(_for_each_word(weight, zeros), axis)
    return (values * jnp.expand_dims(_for_each_word(weight, weight.steps()), axis)).reshape(weight.shape)


def _widened(x: Array, weight: Packed) -> Array:
    """A CPU decodes with vector instructions only along the words, so x is reordered to match."""
    reordered = x.reshape(len(x), -1, 32 // weight.bits).mT.reshape(x.shape)
    return widened_on_cpu(reordered, weight, lambda part: _by_words(part, axis=1))


def _planes(x: Array, weight: Packed) -> Float[Array, "places rows words"]:
    """The inputs that meet the first code of each word, those that meet the second, and so on."""
    return jax.lax.optimization_barrier(x.reshape(len(x), -1, 32 // weight.bits).transpose(2, 0, 1))


def _word_products(weight: Packed, words: Array, planes: Array, totals: Array, row_axis: int) -> Array:
    """Multiplies each word's codes as it decodes them, which leaves one float for each word and row."""
    parts = sum(_values(weight, words, place) * plane for place, plane in enumerate(planes))
    if (zeros := weight.zeros()) is not None:
        parts -= jnp.expand_dims(_for_each_word(weight, zeros), row_axis) * totals
    return parts * jnp.expand_dims(_for_each_word(weight, weight.steps()), row_axis)


def _by_planes(x: Array, weight: Packed) -> Array:
    planes = _planes(x, weight)[:, :, None]
    # Products with ones. Near a sum, XLA's CPU compiler would store every step of the decoding: ten times slower.
    places, words = jax.lax.optimization_barrier((jnp.ones(len(planes)), jnp.ones(planes.shape[-1])))
    return _word_products(weight, weight.words, planes, jnp.tensordot(places, planes, 1), row_axis=0) @ words


def _summed(x: Array, weight: Packed) -> Array:
    """A GPU's matrix kernels cannot decode, but a sum is one kernel that can. `make check-gpu` holds it to that."""
    barrier, planes, words = jax.lax.optimization_barrier, _planes(x, weight), weight.words[:, None]
    if len(x) > 1:
        # Each row seems to have words of its own. Otherwise XLA decodes them once for all rows, into memory.
        words |= barrier(jnp.zeros((len(x), 1), jnp.uint32))
    products = _word_products(weight, words, planes, barrier(planes.sum(axis=0)), row_axis=1).sum(axis=-1)
    # Flat, so that the rows stay the inner axis in memory: those that read the same words then run together.
    return barrier(products.ravel()).reshape(products.shape).T
