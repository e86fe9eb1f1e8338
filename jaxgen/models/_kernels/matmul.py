"""The product of activations and weights, in the form that is fastest on each platform.

"Narrow" weights are bfloat16, float16 or int8, and to "widen" them is to convert them to float32. Each work-around here
has a test in `test_workarounds.py` or `test_narrow_weights.py`, or a row in `benchmarks/workarounds.py`.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen._core.logits import sums
from jaxgen._core.mesh import mesh_of, rows_for, varying_like
from jaxgen._core.platforms import by_platform, multiplies_bfloat16
from jaxgen._core.pytree import take_rows
from jaxgen._core.types import Tree

T = TypeVar("T")
_Product: TypeAlias = Callable[[Array, Array], Array]

_FEW_ROWS = 64
_FEW_NARROW_ROWS = 8
_SUMS_PER_LOOP = 4
_WIDENED_AT_ONCE = 2**21
_LEAST_THREADED_SIZE = 800_000


def float_rows(weight: Array, ids: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
    return jnp.take(*_kept_narrow(weight, ids), axis=0, mode="clip").astype(jnp.float32)


def decoded_rows(weight: T, decode: Callable[[T], Array], ids: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
    """Rows of a quantised weight, whose arrays all have the rows on their first axis."""

    def take(ids: Array) -> Array:
        return decode(take_rows(weight, ids))

    # To gather a single row, a TPU copies the whole table. For two it does not.
    rows = _doubled(take, ids.ravel()) if _is_single(ids.size, weight) else take(ids.ravel())
    return rows.reshape(*ids.shape, rows.shape[-1])


def _kept_narrow(weight: Array, index: Array) -> tuple[Array, Array]:
    """Makes a bfloat16 weight seem to depend on the index that is about to slice it.

    XLA's CPU compiler widens bfloat16 before it slices. Without the barrier it moves that conversion out of the
    decoding loop, and keeps a float32 copy of the whole weight.
    """
    if weight.dtype != jnp.bfloat16:
        return weight, index
    both = varying_like((weight, index), weight, index)
    return by_platform(both, cpu=jax.lax.optimization_barrier, default=lambda both: both)


def _plain(x: Array, weight: Array) -> Array:
    return jnp.einsum("mk,nk->mn", x, weight.astype(x.dtype), preferred_element_type=jnp.float32)


def float_product(x: Array, weight: Array) -> Array:
    """`x @ weight.T`, multiplied in the weight's dtype and accumulated in float32."""
    x = x.astype(weight.dtype)
    if weight.dtype.itemsize < 4 and len(x) > _FEW_NARROW_ROWS:
        is_native = weight.dtype == jnp.bfloat16 and multiplies_bfloat16()
        return by_platform(x, weight, cpu=_plain if is_native else widened_on_cpu, default=_plain)
    if len(x) > _FEW_ROWS:
        return _plain(x, weight)
    return by_platform(x, weight, cpu=_few_rows_on_cpu, cuda=_on_gpu, default=two_rows_or_more)


def two_rows_or_more(x: Array, weight: Array) -> Array:
    """Doubles a single row. For one row XLA does not use its matrix kernel, and widens the weight in memory."""
    return _doubled(lambda rows: _plain(rows, weight), x) if _is_single(len(x), weight) else _plain(x, weight)


def _is_single(rows: int, weight: Tree) -> bool:
    """Whether each device gets at most one row, once the batch is sharded."""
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
    """Under `vmap`, single rows that share a weight are many rows again, so they use the matrix kernel."""
    axes = [0 if mapped else None for mapped in is_mapped]
    return jax.vmap(_summed if is_mapped[1] else _plain, axes)(x, weight), True


@jax.custom_jvp
def _one_row(x: Array, weight: Array) -> Array:
    """One row's product as a multiply and a sum. A GPU fuses that into one kernel, with the slicing of an expert."""
    return _summed_or_batched(x, weight)


# `custom_vmap` has no reverse derivative.
_one_row.defjvp(lambda primals, tangents: jax.jvp(_plain, primals, tangents))


def _few_rows_on_cpu(x: Array, weight: Array) -> Array:
    rows, barrier = len(x), jax.lax.optimization_barrier
    if weight.dtype != jnp.float32:
        return two_rows_or_more(x, weight)
    if rows == 1 and weight.size < _LEAST_THREADED_SIZE and len(weight) % 4 == 0:
        # A small product runs on one core, but a batch of its four quarters is spread over the cores.
        quarters = weight.reshape(4, -1, weight.shape[1])
        return barrier(quarters @ barrier(jnp.broadcast_to(x.T, (4, *x.T.shape)))).reshape(1, -1)
    # The kernels repack their right operand, which for a few rows costs more than the product, so the weight on the
    # left is twice as fast. The barriers keep XLA from folding the transposes back in.
    x = jnp.pad(x, ((0, _padded_rows(rows) - rows), (0, 0)))
    return barrier(weight @ barrier(x.T)).T[:rows]


def _padded_rows(rows: int) -> int:
    """The kernel is faster on rows that fill its SIMD vectors: 8 rows take less time than 5."""
    return rows if rows <= 2 else rows + -rows % (8 if rows > 4 else 4)


def int8_product(x: Array, values: Array, scales: Array, dtype: DTypeLike) -> Array:
    def scaled(product: _Product) -> Callable[..., Array]:
        return lambda x, values, scales: product(x, values) * scales

    def narrow(product: _Product) -> Callable[..., Array]:
        return scaled(lambda x, values: product(x.astype(dtype), values))

    def widened(x: Array, values: Array, scales: Array) -> Array:
        return widened_on_cpu(x, (values, scales), lambda part: part[0] * part[1][:, None])

    on_cpu = tied(scaled(_integer_product) if len(x) <= _FEW_NARROW_ROWS else widened)
    forms = {"cpu": on_cpu, "cuda": narrow(_on_gpu), "default": tied(narrow(two_rows_or_more))}
    return by_platform(x, values, scales, **forms)


def tied(product: Callable[..., Array]) -> Callable[..., Array]:
    """Makes the weight seem to depend on x. Otherwise XLA widens every weight once, before the decoding loop."""
    return lambda x, weight, *rest: product(*jax.lax.optimization_barrier((x, weight)), *rest)


def widened_on_cpu(x: Array, weight: T, decode: Callable[[T], Array] = jnp.float32) -> Array:
    """Multiplies in float32, whose kernels are the fastest on a CPU with no instruction for the weight's dtype.

    It decodes a block of the weight's rows at a time, so that the floats are still in the cache when they are read.
    """
    # XLA removes barriers before it orders the operations, and may then widen all the weights first. A `where` whose
    # condition is computed from x, and is always true, makes each conversion wait for its own input.
    # With many float32 rows the condition uses their sum: to read one element, XLA would also store x's own inputs.
    probe = x.sum() if len(x) > _FEW_ROWS and x.dtype == jnp.float32 else x[0, 0]
    always = jnp.minimum(jnp.isnan(probe).astype(jnp.float32), 0) == 0
    x, outputs = x.astype(jnp.float32), len(jax.tree.leaves(weight)[0])

    def widened(part: T) -> Array:
        return float_product(x, jnp.where(always, decode(part), 0))

    count = outputs * x.shape[1] // _WIDENED_AT_ONCE
    if count < 2 or mesh_of(weight) is not None:
        return widened(weight)
    size = -(-outputs // count)  # The last block overlaps the one before it, so that all have one size.

    def block(index: Array, product: Array) -> Array:
        start = index * size
        part = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(*_kept_narrow(array, start), size), weight)
        return jax.lax.dynamic_update_slice_in_dim(product, widened(part), start, axis=1)

    return jax.lax.fori_loop(0, count, block, varying_like(jnp.zeros((len(x), outputs), jnp.float32), x, weight))


@jax.custom_jvp
def _integer_product(x: Array, values: Array) -> Array:
    """Multiplies in integers, with each row of activations in fixed point.

    Each row is scaled so that its magnitudes add up to 2**24, the most at which a product with int8 fits in 32 bits.
    That is as precise as float32, so the result does not depend on whether the batch size selects this form.
    """
    unit = jnp.maximum(jnp.abs(x).sum(axis=-1, keepdims=True), 1e-30) / 2**24
    # Dividing by 1 makes XLA store the rounded x. Otherwise it rounds x again for each row of the weight.
    fixed = jax.lax.div(jnp.rint(x / unit).astype(jnp.int32), 1 + jnp.isnan(x).astype(jnp.int32))
    # Plain sums are faster than the integer matrix kernel, which repacks the weights. `sums` needs several terms to
    # avoid storing them, so for few rows of x the weight is cut into parts that each give one.
    count = max(1, _SUMS_PER_LOOP // len(x))
    size = -(-len(values) // count)
    starts = [min(index * size, len(values) - size) for index in range(count)]
    totals = sums(values[start : start + size].astype(jnp.int32) * row for start in starts for row in fixed)
    parts = [jnp.stack(totals[i * len(x) : (i + 1) * len(x)])[:, i * size - start :] for i, start in enumerate(starts)]
    return jnp.concatenate(parts, axis=1) * unit


_integer_product.defjvps(lambda tangent, _, x, values: _plain(tangent, values.astype(tangent.dtype)), None)
