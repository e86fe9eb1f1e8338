"""JAX's `ragged_paged_attention`, for a TPU. It takes the real queries of all rows one after another."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jaxtyping import Array

from jaxgen.models._kernels.paged.layouts import InterleavedPages, Pages, Pool
from jaxgen.models._kernels.paged.plain import Step

NAME, PLATFORM = "the TPU's kernel for pages", "tpu"

_SLOTS_AT_ONCE, _QUERIES_AT_ONCE = 512, 32
"""The kernel's own default, for shapes that it was not tuned for, is more than a chip's fast memory holds."""

_LARGEST_TABLE = 2**17
"""The table must fit in the scalar memory."""


def laid_out(pages: Pages, shards: int) -> Pool:
    keys = pages.keys
    if not isinstance(keys, jax.Array) or keys.dtype not in (jnp.bfloat16, jnp.float32):
        return pages
    words = 2 * keys.shape[1] // shards * keys.dtype.itemsize // 4  # Of 32 bits, across a shard's heads.
    fills_tiles = keys.shape[-1] % 128 == 0 and (words in (1, 2, 4) or words % 8 == 0)
    return InterleavedPages.of(pages.shapes, shards) if fills_tiles and keys.shape == pages.values.shape else pages


def serves(pool: Pool, step: Step) -> bool:
    has_extras = step.pattern.sinks is not None or not step.pattern.is_usual
    return isinstance(pool, InterleavedPages) and not has_extras and step.table.pages.size <= _LARGEST_TABLE


def attend(pool: InterleavedPages, step: Step) -> tuple[Pool, Array]:
    if step.mask.shape[2] == 1:
        pool = step.write(pool)
        return pool, _attend(pool, step)
    # The kernel adds its mask to the scores, so a NaN in a key would reach the earlier queries, whose pages other
    # requests may share. The key gets its NaN only afterwards.
    keys, values = jax.tree.leaves(step.new)
    pool = step.replace(new=(jnp.nan_to_num(keys), values)).write(pool)
    sees_nan = jnp.isnan(keys).any(axis=(1, 4)).cumsum(axis=-1) > 0
    mixed = jnp.where(sees_nan[..., None, None], jnp.nan, _attend(pool, step))
    # Without the barrier, XLA could write first, and would then have to copy the pool.
    pool, mixed = jax.lax.optimization_barrier((pool, mixed))
    return step.write(pool), mixed


def _attend(pool: InterleavedPages, step: Step) -> Array:
    (rows, _, new, heads, size), page_size = step.queries.shape, pool.both.shape[2]
    mask = step.mask[:, 0]
    counts = mask.sum(axis=1, dtype=jnp.int32)
    # The kernel takes no empty row and no empty batch. So idle rows go last, and the first row has a query regardless.
    order, real_first = jnp.argsort(counts == 0), jnp.argsort(~mask.ravel())
    row_count, counts = jnp.maximum((counts > 0).sum(dtype=jnp.int32), 1), jnp.maximum(counts[order], 1)
    mixed = ragged_paged_attention(
        step.queries.reshape(rows * new, heads, size)[real_first].astype(pool.both.dtype),
        pool.both[:, 0],
        step.positions[order, 0, 0] + counts,
        step.table.pages[order],
        jnp.cumulative_sum(jnp.where(np.arange(rows) < row_count, counts, 0), include_initial=True),
        row_count[None],
        sliding_window=step.pattern.window,
        soft_cap=step.pattern.soft_cap,
        num_kv_pages_per_block=min(max(_SLOTS_AT_ONCE // page_size, 1), step.table.pages.shape[1]),
        num_queries_per_block=min(_QUERIES_AT_ONCE, rows * new),
    )
    mixed = jnp.take(mixed, jnp.argsort(real_first), axis=0, mode="clip").reshape(step.queries.shape)
    return jnp.where(step.mask[..., None, None], mixed, 0).astype(jnp.float32)
