"""The product of activations and weights, in the form that is fastest on each platform."""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen._core.logits import sums
from jaxgen._core.mesh import mesh_of, rows_for
from jaxgen.models._formats.int8 import Quantized

_Product: TypeAlias = Callable[[Array, Array], Array]

_FEW_ROWS = 64
_FEW_NARROW_ROWS = 8
_SUMS_PER_LOOP = 4
_WIDENED_AT_ONCE = 2**21
_LEAST_THREADED_SIZE = 800_000


def project(x: Float[Array, "*rows inputs"], weight: Array | Quantized) -> Float[Array, "*rows outputs"]:
    """`x @ weight.T` for an `[outputs, inputs]` weight, multiplied in its dtype and accumulated in float32."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product = _int8(rows, weight) if isinstance(weight, Quantized) else _float(rows, weight)
    return product.reshape(*x.shape[:-1], weight.shape[0])


def look_up(weight: Array | Quantized, ids: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
    """Rows of a weight, in float32."""
    if not isinstance(weight, Quantized):
        return jnp.take(*_kept_narrow(weight, ids), axis=0, mode="clip").astype(jnp.float32)

    def take(ids: Array) -> Array:
        return weight.values.take(ids, axis=0, mode="clip") * weight.scales.take(ids, mode="clip")[..., None]

    # For a single row, a TPU copies the table.
    return _doubled(take, ids.ravel()).reshape(*ids.shape, -1) if _is_single(ids.size, weight.values) else take(ids)


def _kept_narrow(weight: Array, index: Array) -> tuple[Array, Array]:
    """A CPU widens bfloat16 before it takes a part. Unless tied to the index, it widens the whole, outside any loop."""
    if weight.dtype != jnp.bfloat16:
        return weight, index
    return jax.lax.platform_dependent((weight, index), cpu=jax.lax.optimization_barrier, default=lambda both: both)


def _plain(x: Array, weight: Array) -> Array:
    return jnp.einsum("mk,nk->mn", x, weight.astype(x.dtype), preferred_element_type=jnp.float32)


def _float(x: Array, weight: Array) -> Array:
    x = x.astype(weight.dtype)
    if weight.dtype.itemsize < 4 and len(x) > _FEW_NARROW_ROWS:
        return jax.lax.platform_dependent(x, weight, cpu=_widened_on_cpu, default=_plain)
    if len(x) > _FEW_ROWS:
        return _plain(x, weight)
    return jax.lax.platform_dependent(x, weight, cpu=_few_rows_on_cpu, cuda=_on_gpu, default=_two_rows_or_more)


def _two_rows_or_more(x: Array, weight: Array) -> Array:
    """A single row misses the matrix kernel: a CPU takes ten times as long, and a TPU widens the weight in memory."""
    return _doubled(lambda rows: _plain(rows, weight), x) if _is_single(len(x), weight) else _plain(x, weight)


def _is_single(rows: int, weight: Array) -> bool:
    """Whether a device gets only one of the rows."""
    return rows <= rows_for(mesh_of(weight), 1)


def _doubled(function: Callable[[Array], Array], rows: Array) -> Array:
    """Runs each row twice. The barriers keep XLA from dropping the copies."""
    return jax.lax.optimization_barrier(function(jax.lax.optimization_barrier(rows.repeat(2, axis=0))))[::2]


def _on_gpu(x: Array, weight: Array) -> Array:
    return _one_row(x, weight) if len(x) == 1 else _plain(x, weight)


def _summed(x: Array, weight: Array) -> Array:
    return (x.astype(jnp.float32) * weight.astype(jnp.float32)).sum(axis=-1)[None]


_summed_or_batched = jax.custom_batching.custom_vmap(_summed)


@_summed_or_batched.def_vmap
def _batched(size: int, is_mapped: list[bool], x: Array, weight: Array) -> tuple[Array, bool]:
    """Mapped rows that share a weight belong in the matrix kernel."""
    axes = [0 if mapped else None for mapped in is_mapped]
    return jax.vmap(_summed if is_mapped[1] else _plain, axes)(x, weight), True


@jax.custom_jvp
def _one_row(x: Array, weight: Array) -> Array:
    """As a sum, a GPU needs one kernel for it, and picks out an expert without a copy. See `make check-gpu`."""
    return _summed_or_batched(x, weight)


# `custom_vmap` has no reverse derivative.
_one_row.defjvp(lambda primals, tangents: jax.jvp(_plain, primals, tangents))


def _few_rows_on_cpu(x: Array, weight: Array) -> Array:
    rows, barrier = len(x), jax.lax.optimization_barrier
    if weight.dtype != jnp.float32:
        return _two_rows_or_more(x, weight)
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
    def scaled(product: _Product) -> Callable[..., Array]:
        return lambda x, values, scales: product(x, values) * scales

    def narrow(product: _Product) -> Callable[..., Array]:
        return scaled(lambda x, values: product(x.astype(weight.dtype), values))

    def tied(product: Callable[..., Array]) -> Callable[..., Array]:
        """To x, so that XLA cannot hoist a conversion out of the loop and hold the whole model widened."""
        return lambda x, values, scales: product(*jax.lax.optimization_barrier((x, values)), scales)

    on_cpu = tied(scaled(_integer_product) if len(x) <= _FEW_NARROW_ROWS else _widened_on_cpu)
    forms = {"cpu": on_cpu, "cuda": narrow(_on_gpu), "default": tied(narrow(_two_rows_or_more))}
    return jax.lax.platform_dependent(x, weight.values, weight.scales, **forms)


def _widened_on_cpu(x: Array, values: Array, scales: Array | None = None) -> Array:
    """Multiplies in float32, whose kernels are the fastest on any CPU.

    It converts a block of the weight at a time, so that the floats are still in the cache when they are read.
    """
    # Barriers are gone before the schedule is made, so a condition that is computed from x, and always true, keeps a
    # conversion in its place. Unlike a factor of 1, a `where` is never moved into the matrix kernel.
    # One element of many float32 rows would make XLA store what they are computed from too, which a sum does not.
    probe = x.sum() if len(x) > _FEW_ROWS and x.dtype == jnp.float32 else x[0, 0]
    always = jnp.minimum(jnp.isnan(probe).astype(jnp.float32), 0) == 0
    x = x.astype(jnp.float32)

    def widened(part: Array, scales: Array | None) -> Array:
        floats = part.astype(jnp.float32) if scales is None else part * scales[:, None]
        return _float(x, jnp.where(always, floats, 0))

    count = values.size // _WIDENED_AT_ONCE
    if count < 2 or mesh_of(values) is not None:
        return widened(values, scales)
    size = -(-len(values) // count)  # The last block is moved back to fit.

    def block(index: Array, product: Array) -> Array:
        whole, start = _kept_narrow(values, index * size)
        part = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), (whole, scales))
        return jax.lax.dynamic_update_slice_in_dim(product, widened(*part), start, axis=1)

    return jax.lax.fori_loop(0, count, block, jnp.zeros((len(x), len(values)), jnp.float32))


@jax.custom_jvp
def _integer_product(x: Array, values: Array) -> Array:
    """Multiplies in integers, with each row of activations in fixed point.

    A row's magnitudes add up to 2**24, the most that cannot overflow 32 bits. So an outlier does not swamp the other
    activations, and the result is the float product up to rounding, whichever form a batch's size selects.
    """
    unit = jnp.maximum(jnp.abs(x).sum(axis=-1, keepdims=True), 1e-30) / 2**24
    # The divisor is 1. XLA stores the result of a division, where it would round x again for each weight.
    fixed = jax.lax.div(jnp.rint(x / unit).astype(jnp.int32), 1 + jnp.isnan(x).astype(jnp.int32))
    # For one row this is three times as fast as the integer matrix kernel, which repacks the weights. With few rows,
    # parts of the matrix make up the number of sums.
    count = max(1, _SUMS_PER_LOOP // len(x))
    size = -(-len(values) // count)
    starts = [min(index * size, len(values) - size) for index in range(count)]
    totals = sums(values[start : start + size].astype(jnp.int32) * row for start in starts for row in fixed)
    parts = [jnp.stack(totals[i * len(x) : (i + 1) * len(x)])[:, i * size - start :] for i, start in enumerate(starts)]
    return jnp.concatenate(parts, axis=1) * unit


_integer_product.defjvps(lambda tangent, _, x, values: _plain(tangent, values.astype(tangent.dtype)), None)
