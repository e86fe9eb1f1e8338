"""A Mosaic GPU kernel for Hopper, in half precision, for prefill and decoding alike.

A block of threads takes one tile of up to 64 queries of one key-value head, and one split of their run's keys. It reads
each key once for the whole tile, and keeps a running softmax (Dao 2023). The splits are merged afterwards.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from jaxgen.models._kernels.paged import plain
from jaxgen.models._kernels.paged.layouts import Pages, Pool
from jaxgen.models._kernels.segments import Pattern

NAME, PLATFORM = "the Hopper kernel for pages", "cuda"

QUERIES, KEYS = 64, 64
"""In a tile, and in a block of keys. With 128 keys a thread would need all of its registers."""

_BUFFERS = 2
_BLOCKS_OF_THREADS, _MOST_SPLITS, _LEAST_SPLIT = 8 * 132, 32, 4
"""Runs are split until there are 8 blocks of threads for each core of an H100, but not below 4 blocks of keys."""

_LOWEST = -1e30
_MATRIX, _COLUMN = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)


def laid_out(pages: Pages, shards: int) -> Pool:
    return pages


def serves(pool: Pool, step: plain.Step) -> bool:
    keys, values = pool.shapes
    is_half = isinstance(keys, jax.Array) and keys.dtype.itemsize == 2
    has_sizes = keys.shape == values.shape and keys.shape[3] % KEYS == 0 and keys.shape[4] in (64, 128, 256)
    return is_half and has_sizes and step.pattern.is_usual


def attend(pool: Pages, step: plain.Step) -> tuple[Pool, Array]:
    return plain.attend_with(weighed, pool, step)


def weighed(pool: Any, runs: plain.Runs, pattern: Pattern) -> Array:
    """A `plain.Weighing`."""
    count, heads, n, group, new, size = runs.queries.shape
    real = n * group * new
    tiles = -(-real // QUERIES)
    queries = runs.queries.reshape(count, heads, real, size)
    positions = jnp.broadcast_to(runs.positions[:, :, None], (count, n, group, new)).reshape(count, real)
    # Only as many rows of a tile are moved as there are queries, in the units of 8 that a copy takes.
    used = min(QUERIES, real + -real % 8)
    queries = jnp.pad(queries, [(0, 0), (0, 0), (0, tiles * used - real), (0, 0)])
    positions = jnp.pad(positions, [(0, 0), (0, tiles * QUERIES - real)], mode="edge")
    splits = max(1, min(_BLOCKS_OF_THREADS // (count * heads * tiles), _MOST_SPLITS))
    mixed, log_total = _call(
        queries.reshape(count, heads, tiles, used, size),
        positions.reshape(count, tiles, QUERIES),
        pool.keys[:, :, 0],
        pool.values[:, :, 0],
        runs.pages,
        _spans(runs, pool.keys.shape[3], pattern.window, splits),
        pattern,
    )
    top = log_total.max(axis=0)
    shares = jnp.exp(log_total - top)[..., :used, None]
    parts = top[..., :used, None], shares.sum(axis=0), (shares * mixed).sum(axis=0)
    sums = jnp.concatenate(parts, axis=-1).reshape(count, heads, tiles * used, -1)[:, :, :real]
    return sums.reshape(count, heads, n, group, new, -1)


def _spans(runs: plain.Runs, page_size: int, window: int | None, splits: int) -> Int[Array, "runs splits 2"]:
    """The first block of keys and the number of blocks, for each split of the keys that a run's queries can see."""
    first = runs.first * (page_size // KEYS)
    end = jnp.minimum(runs.end * (page_size // KEYS), runs.positions.max(axis=(1, 2)) // KEYS + 1)
    if window is not None:
        first = jnp.maximum(first, (runs.positions.min(axis=(1, 2)) - window + 1) // KEYS)
    each = jnp.maximum(-((first - end) // splits), _LEAST_SPLIT)[:, None]
    starts = first[:, None] + each * np.arange(splits, dtype=np.int32)
    return jnp.stack([starts, jnp.clip(end[:, None] - starts, 0, each)], axis=-1)


def _call(
    queries: Array, positions: Array, keys: Array, values: Array, pages: Array, spans: Array, pattern: Pattern
) -> tuple[Array, Array]:
    """For each split: the queries' results over its keys, and the logarithms of their total weights."""
    (runs, heads, tiles, used, size), splits, dtype = queries.shape, spans.shape[1], keys.dtype

    def for_products(*shape: int) -> Any:
        return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))

    return plgpu.kernel(
        functools.partial(_kernel, pattern, tiles),
        out_type=(
            jax.ShapeDtypeStruct((splits, runs, heads, tiles, used, size), dtype),
            jax.ShapeDtypeStruct((splits, runs, heads, tiles, QUERIES), jnp.float32),
        ),
        scratch_types=(
            for_products(QUERIES, size),
            for_products(_BUFFERS, KEYS, size),
            for_products(_BUFFERS, KEYS, size),
            plgpu.SMEM((QUERIES,), jnp.float32),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=_BUFFERS),
        ),
        grid=(runs * tiles, heads, splits),
        grid_names=("tile", "head", "split"),
    )(queries, positions, keys, values, pages, spans)


def _kernel(pattern: Pattern, tiles: int, *refs: Any) -> None:
    queries, positions, keys, values, pages, spans, results, log_totals = refs[:8]
    held, held_keys, held_values, held_log_total, queries_arrived, keys_arrived = refs[8:]
    head, split = jax.lax.axis_index("head"), jax.lax.axis_index("split")
    run, tile = jax.lax.div(jax.lax.axis_index("tile"), tiles), jax.lax.rem(jax.lax.axis_index("tile"), tiles)
    first, count = spans[run, split, 0], spans[run, split, 1]
    (used, size), blocks_per_page = queries.shape[-2:], keys.shape[2] // KEYS

    def fetch(index: Any, buffer: Any) -> None:
        @pl.when(index < count)
        def _() -> None:
            page = pages[run, jax.lax.div(first + index, blocks_per_page)]
            slots = pl.ds(jax.lax.rem(first + index, blocks_per_page) * KEYS, KEYS)
            plgpu.copy_gmem_to_smem(keys.at[page, head, slots], held_keys.at[buffer], keys_arrived.at[buffer])
            plgpu.copy_gmem_to_smem(values.at[page, head, slots], held_values.at[buffer], keys_arrived.at[buffer])

    def read(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, total, mixed = sums
        buffer = jax.lax.rem(index, _BUFFERS)
        plgpu.barrier_wait(keys_arrived.at[buffer])

        def score(accumulator: Any) -> Array:
            plgpu.wgmma(accumulator, held, held_keys.at[buffer].transpose((1, 0)))
            return accumulator[...]

        scores = pl.run_scoped(score, plgpu.ACC((QUERIES, KEYS), jnp.float32))
        scores = _masked(scores, own_positions, (first + index) * KEYS, pattern)
        new_top = jnp.maximum(top, scores.max(axis=1))
        weights, kept = jnp.exp(scores - _across(new_top, KEYS)), jnp.exp(top - new_top)

        def mix(accumulator: Any) -> None:
            plgpu.wgmma(accumulator, weights.astype(keys.dtype), held_values.at[buffer])

        mixed = pl.run_state(mix)(plgpu.ACC.init(mixed * _across(kept, size)))
        fetch(index + _BUFFERS, buffer)
        return new_top, total * kept + weights.sum(axis=1), mixed

    # The other rows of the tile hold whatever they held. No row has any effect on another, and those are not stored.
    own_rows = held.at[pl.ds(0, used)]
    plgpu.copy_gmem_to_smem(queries.at[run, head, tile], own_rows, queries_arrived)
    for buffer in range(_BUFFERS):
        fetch(buffer, buffer)
    index = [()] if jax.__version_info__ < (0, 11) else []
    own_positions = plgpu.load(positions.at[run, tile], *index, layout=_COLUMN, optimized=False)
    plgpu.barrier_wait(queries_arrived)
    nothing = _full(_LOWEST, _COLUMN), _full(0, _COLUMN), _full(0, _MATRIX, size)
    top, total, mixed = jax.lax.fori_loop(0, count, read, nothing)
    total = jnp.where(total == 0, 1, total)
    held[...] = (mixed / _across(total, size)).astype(keys.dtype)
    held_log_total[...] = top + jnp.log(total)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(own_rows, results.at[split, run, head, tile])
    plgpu.copy_smem_to_gmem(held_log_total, log_totals.at[split, run, head, tile])
    plgpu.wait_smem_to_gmem(0)


def _masked(scores: Array, positions: Array, first_key: Array, pattern: Pattern) -> Array:
    if pattern.soft_cap is not None:
        scores = pattern.soft_cap * jnp.tanh(scores / pattern.soft_cap)
    keys = first_key + plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=_MATRIX)
    behind = _across(positions, KEYS) - keys
    is_seen = behind >= 0 if pattern.window is None else (behind >= 0) & (behind < pattern.window)
    return jnp.where(is_seen, scores, _LOWEST)


def _across(column: Array, width: int) -> Array:
    return jax.lax.broadcast_in_dim(column, (QUERIES, width), [0])


def _full(value: float, layout: Any, *width: int) -> Array:
    return plgpu.layout_cast(jnp.full((QUERIES, *width), value, jnp.float32), layout)
