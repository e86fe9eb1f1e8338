"""The product of activations and weights, in the form that is fastest on each platform."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen.models._quantized import Quantized

_FEW_ROWS = 64
_FEW_INT8_ROWS = 8
_LEAST_THREADED_SIZE = 800_000


def project(x: Float[Array, "*rows inputs"], weight: Any) -> Float[Array, "*rows outputs"]:
    """`x @ weight.T` for an `[outputs, inputs]` weight, multiplied in its dtype and accumulated in float32."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product = _int8(rows, weight) if isinstance(weight, Quantized) else _float(rows, weight)
    return product.reshape(*x.shape[:-1], weight.shape[0])


def look_up(weight: Any, ids: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
    """Rows of a weight, in float32."""
    take = functools.partial(jnp.take, indices=ids, axis=0, mode="clip")
    if isinstance(weight, Quantized):
        return take(weight.values) * take(weight.scales)[..., None]
    return take(weight).astype(jnp.float32)


def _plain(x: Array, weight: Array) -> Array:
    return jnp.einsum("mk,nk->mn", x, weight, preferred_element_type=jnp.float32)


def _float(x: Array, weight: Array) -> Array:
    x = x.astype(weight.dtype)
    if len(x) > _FEW_ROWS:
        return _plain(x, weight)
    return jax.lax.platform_dependent(x, weight, cpu=_few_rows_on_cpu, default=_plain)


def _few_rows_on_cpu(x: Array, weight: Array) -> Array:
    rows, barrier = len(x), jax.lax.optimization_barrier
    if weight.dtype != jnp.float32:
        # A single row falls off the fast kernel, by a factor of ten.
        return _plain(jnp.pad(x, ((0, rows == 1), (0, 0))), weight)[:rows]
    if rows == 1 and weight.size < _LEAST_THREADED_SIZE and len(weight) % 4 == 0:
        # A small product runs on one core, but a batch of four quarters is shared out: 23 GB/s against 16.
        quarters = weight.reshape(4, -1, weight.shape[1])
        return barrier(quarters @ barrier(jnp.broadcast_to(x.T, (4, *x.T.shape)))).reshape(1, -1)
    # The kernels repack their right operand, which for a few rows costs more than the product, so the weight on the
    # left is twice as fast. The barriers keep XLA from folding the transposes back in. Whole vectors are faster than
    # partial ones: 8 rows take 0.7 times as long as 5.
    x = jnp.pad(x, ((0, -rows % (8 if rows > 4 else 4) if rows > 2 else 0), (0, 0)))
    return barrier(weight @ barrier(x.T)).T[:rows]


def _int8(x: Array, weight: Quantized) -> Array:
    def widened(x: Array, values: Array) -> Array:
        # Tied to x, so that XLA cannot hoist the conversion out of the loop and hold the whole model in floats.
        x, values = jax.lax.optimization_barrier((x, values))
        return _plain(x.astype(weight.dtype), values.astype(weight.dtype))

    def on_cpu(x: Array, values: Array) -> Array:
        if len(x) <= _FEW_INT8_ROWS:
            return _two_digit_product(x, values)
        # Here barriers are gone before the schedule is made, so the tie is a factor of 1 that is computed from x.
        one = 1 + jnp.minimum(jnp.isnan(x[0, 0]).astype(jnp.float32), 0)
        return _float(x, values * one)

    return jax.lax.platform_dependent(x, weight.values, cpu=on_cpu, default=widened) * weight.scales


@jax.custom_jvp
def _two_digit_product(x: Array, values: Array) -> Array:
    """Multiplies in integers, with each activation as two 8-bit digits.

    The CPU's integer kernel needs two rows anyway. With 16 bits an outlier does not swamp the other activations, and
    the result is that of the float product up to rounding, so it does not matter which form a batch's size selects.
    """
    unit = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True), 1e-30) / 127
    high = jnp.rint(x / unit)
    digits = jnp.concatenate([high, jnp.rint((x / unit - high) * 254)]).astype(jnp.int8)
    products = jnp.einsum("mk,nk->mn", digits, values, preferred_element_type=jnp.int32)
    # Adding 0 * x carries a NaN through, which the integers would lose.
    return (products[: len(x)] + products[len(x) :] / 254) * (unit + (0 * x).sum(axis=-1, keepdims=True))


_two_digit_product.defjvps(lambda tangent, _, x, values: _plain(tangent, values.astype(tangent.dtype)), None)
