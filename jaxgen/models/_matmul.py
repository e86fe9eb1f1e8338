"""The product of activations and weights, in the form that is fastest on each platform."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_FEW_ROWS = 64


def project(x: Float[Array, "*rows inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "*rows outputs"]:
    """`x @ weight.T`, multiplied in the weight's dtype and accumulated in float32."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).astype(weight.dtype)
    if len(rows) > _FEW_ROWS:
        product = _plain(rows, weight)
    else:
        product = jax.lax.platform_dependent(rows, weight, cpu=_few_rows_on_cpu, default=_plain)
    return product.reshape(*x.shape[:-1], len(weight))


def _plain(x: Array, weight: Array) -> Array:
    return jnp.einsum("mk,nk->mn", x, weight, preferred_element_type=jnp.float32)


def _few_rows_on_cpu(x: Array, weight: Array) -> Array:
    if weight.dtype == jnp.float32:
        # XLA's CPU kernels repack their right operand, which for a few rows costs more than the product: the weight on
        # the left is about twice as fast. The barrier keeps XLA from folding the transpose back in.
        return jax.lax.optimization_barrier(_plain(weight, x)).T
    # In other dtypes a single row falls off the fast kernel, by a factor of ten.
    return _plain(jnp.pad(x, ((0, len(x) == 1), (0, 0))), weight)[: len(x)]
