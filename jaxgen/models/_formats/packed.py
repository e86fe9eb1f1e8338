"""Matrices of short codes that are packed into 32-bit words, with a scale for each group of inputs."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxgen._core.platforms import by_platform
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
    words_per_run: ClassVar[int] = 1
    """How many words of a group a CPU takes at once. More compile slower, and pay only if `value` is cheap."""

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
        count = self.words.shape[1]
        values = _values(self, self.words[..., None], np.arange(32 // self.bits))
        if (zeros := self.zeros()) is not None:
            values -= _repeated(zeros, count, axis=2)
        return (values * _repeated(self.steps(), count, axis=2)).reshape(self.shape)

    def multiply(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return _product(x, self)


def as_words(rows: np.ndarray) -> np.ndarray:
    """The same bytes, as `[rows, words]`."""
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint32)


@jax.custom_jvp
def _product(x: Array, weight: Packed) -> Array:
    on_cpu = _by_planes if len(x) <= _FEW_ROWS_ON_CPU else _widened
    on_gpu = _summed if len(x) <= _FEW_ROWS_ON_GPU else tied(_decoded_product)
    return by_platform(x, weight, cpu=tied(on_cpu), cuda=on_gpu, default=tied(_decoded_product))


def _decoded_product(x: Array, weight: Packed) -> Array:
    return two_rows_or_more(x.astype(weight.dtype), weight.decoded().astype(weight.dtype))


@_product.defjvp
def _derivative(primals: tuple[Array, Packed], tangents: tuple[Array, Packed]) -> tuple[Array, Array]:
    """The derivative of the plain form is one matrix product, where that of the sums would be one for each row."""

    def plain(x: Array, weight: Packed) -> Array:
        return x @ weight.decoded().T

    # Under `vmap`, JAX assumes that this has its mapped axis where `_product` does. A branch puts it first in both.
    return jax.jvp(lambda x, weight: by_platform(x, weight, cpu=plain, default=plain), primals, tangents)


def _values(weight: Packed, words: Array, places: np.ndarray | int) -> Array:
    """The value of the code at each of these places in a word."""
    return weight.value((words >> np.uint32(places * weight.bits)) & np.uint32(2**weight.bits - 1))


def _repeated(of_groups: Array, count: int, axis: int) -> Array:
    """Repeats each group's number to fill `count` columns, and adds an axis to broadcast along."""
    return jnp.expand_dims(of_groups.repeat(count // of_groups.shape[1], axis=1), axis)


def _by_groups(weight: Packed) -> Array:
    """`decoded`, with a copy of its word for each code. A CPU then fills its vectors, which is six times as fast."""
    per_word, steps = 32 // weight.bits, weight.steps()
    places = np.tile(np.arange(per_word), weight.words.shape[1])
    values = _values(weight, weight.words.repeat(per_word, axis=1), places).reshape(*steps.shape, -1)
    if (zeros := weight.zeros()) is not None:
        values -= zeros[..., None]
    return (values * steps[..., None]).reshape(weight.shape)


def _widened(x: Array, weight: Packed) -> Array:
    return widened_on_cpu(x, weight, _by_groups)


def _planes(x: Array, length: int) -> Float[Array, "length rows runs"]:
    """Cuts each row into runs of inputs. The first plane holds the first input of each run, and so on."""
    planes = x.reshape(len(x), -1, length).transpose(2, 0, 1)
    # Flat, or XLA leaves x in its own order and shuffles it again for each row of the weight.
    return jax.lax.optimization_barrier(planes.ravel()).reshape(planes.shape)


def _run_products(weight: Packed, words: list[Array], planes: Array, totals: Array, row_axis: int) -> Array:
    """Multiplies the codes as it decodes them, which leaves one float for each run and row.

    `words` holds the first word of each run, the second, and so on. `totals` is the sum of the planes.
    """
    values = (_values(weight, word, place) for word in words for place in range(32 // weight.bits))
    parts = sum(value * plane for value, plane in zip(values, planes, strict=True))
    if (zeros := weight.zeros()) is not None:
        parts -= _repeated(zeros, planes.shape[-1], row_axis) * totals
    return parts * _repeated(weight.steps(), planes.shape[-1], row_axis)


def _by_planes(x: Array, weight: Packed) -> Array:
    # XLA uses only a part of each vector if neighbouring runs share a scale, so a run is best a whole group.
    count = math.gcd(weight.words.shape[1] // weight.steps().shape[1], weight.words_per_run)
    words = list(jnp.unstack(weight.words.reshape(len(weight.words), -1, count), axis=2))
    planes = _planes(x, count * 32 // weight.bits)[:, :, None]
    # Products with ones. Near a sum, XLA's CPU compiler would store every step of the decoding: ten times slower.
    places, runs = jax.lax.optimization_barrier((jnp.ones(len(planes)), jnp.ones(planes.shape[-1])))
    return _run_products(weight, words, planes, jnp.tensordot(places, planes, 1), row_axis=0) @ runs


def _summed(x: Array, weight: Packed) -> Array:
    """A GPU's matrix kernels cannot decode, but a sum is one kernel that can. `make check-gpu` holds it to that."""
    barrier, planes, words = jax.lax.optimization_barrier, _planes(x, 32 // weight.bits), weight.words[:, None]
    if len(x) > 1:
        # Each row seems to have words of its own. Otherwise XLA decodes them once for all rows, into memory.
        words |= barrier(jnp.zeros((len(x), 1), jnp.uint32))
    products = _run_products(weight, [words], planes, barrier(planes.sum(axis=0)), row_axis=1).sum(axis=-1)
    # Flat, so that the rows stay the inner axis in memory: those that read the same words then run together.
    return barrier(products.ravel()).reshape(products.shape).T
