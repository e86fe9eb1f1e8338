"""The form in plain JAX, which serves every case on every device."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.platforms import by_platform
from jaxgen._core.pytree import PyTree, expand_to
from jaxgen._protocols.cache import PageTable
from jaxgen.models._kernels.paged.layouts import KeysValues, Pool
from jaxgen.models._kernels.segments import (
    LOWEST,
    Pattern,
    Segment,
    Sight,
    exponentials,
    grouped,
    mix,
    normalized,
    scores_of,
    ungrouped,
    weigh,
    weights_by_position,
)

_SLOTS_FOR_FEW_QUERIES, _SLOTS_FOR_MANY, _KEYS_FOR_FEW_QUERIES = 128, 256, 2**15
"""How many slots a CPU copies at a time, and while decoding at most how many numbers of keys, so that the copy stays in
its caches. With GPT-2's wide keys, one page at a time takes 0.7 times as long as four.
"""

_SCORES_AT_ONCE, _BYTES_AT_ONCE = 2**24, 2**27
"""An accelerator reads many blocks at a time, within these bounds on their scores and their keys."""

_PAGES_PER_RUN, _MOST_FOR_SUMS = 4, 64
"""While decoding it reads so many pages for each run at a time, in place if a key has at most so many queries."""


class Step(PyTree):
    """What one layer is given in a pass. The queries are scaled."""

    new: KeysValues
    queries: Float[Array, "rows 1 new heads size"]
    positions: Int[Array, "rows 1 new"]
    mask: Bool[Array, "rows 1 new"]
    table: PageTable
    pattern: Pattern

    def write(self, pool: Pool) -> Any:
        """The pool with the new keys and values in it."""
        assert self.table.targets is not None
        return pool.written(self.new, jnp.where(self.mask[:, 0], self.table.targets, -1), self.positions[:, 0])

    def page_counts(self, pool: Pool) -> Int[Array, " rows"]:
        return jnp.where(self.mask, self.positions // pool.shapes[0].shape[3] + 1, 0).max(axis=(1, 2))


class Runs(PyTree):
    """Some queries for each run, which read its pages from the column `first` up to `end`."""

    queries: Float[Array, "runs kv_heads n group new size"]
    positions: Int[Array, "runs n new"]
    pages: Int[Array, "runs width"]
    first: Int[Array, " runs"]
    end: Int[Array, " runs"]
    sight: Sight | None = None


Weighing: TypeAlias = Callable[[Pool, Runs, Pattern], Array]
"""Gives each query's top score, its total weight and its weighted values, side by side on the last axis."""


def attend(pool: Pool, step: Step) -> tuple[Pool, Array]:
    """The pool with the new tokens in it, and the queries' results."""
    return by_platform(pool, step, cpu=_on_a_cpu, default=_on_an_accelerator)


def _on_a_cpu(pool: Pool, step: Step) -> tuple[Pool, Array]:
    return attend_with(_block_by_block, pool, step)


def _on_an_accelerator(pool: Pool, step: Step) -> tuple[Pool, Array]:
    """It does without tiles, since XLA copies a page that many queries read."""
    return attend_with(_many_blocks_at_once, pool, step.replace(table=step.table.replace(tiles=None, shared=None)))


def attend_with(weighed: Weighing, pool: Pool, step: Step) -> tuple[Pool, Array]:
    pool, table, end = step.write(pool), step.table, step.page_counts(pool)
    first = jnp.zeros_like(end) if table.shared is None else table.shared
    rows = Runs(grouped(step.queries, pool.shapes[0]), step.positions, table.pages, first, end, step.pattern.sight)
    sums = weighed(pool, rows, step.pattern)
    if table.tiles is not None:
        sums = _merged(sums, _of_tiles(pool, rows, table.tiles, step.pattern, weighed))
    top, total, mixed = sums[..., :1], sums[..., 1:2], sums[..., 2:]
    total = jnp.where(total == 0, 1, total)  # An idle row reads no page.
    return pool, ungrouped(normalized(top, total, mixed, step.pattern))


def weights(pool: Pool, step: Step, keys: int) -> Float[Array, "rows 1 new heads keys"]:
    """The attention weights of the first so many positions, once the new tokens are in the pool."""
    end = step.page_counts(pool)
    whole = segment_of(pool, step.table.pages, jnp.zeros_like(end), end, -(-keys // pool.shapes[0].shape[3]))
    return weights_by_position(step.queries, step.positions, [whole], step.pattern, keys)


@jax.named_scope("shared_pages")
def _of_tiles(pool: Pool, rows: Runs, tiles: Int[Array, "tiles members"], pattern: Pattern, weighed: Weighing) -> Array:
    """Each row's sums over the pages that it shares with its tile, which are read once for all of the tile's rows."""
    members, leader = jnp.maximum(tiles, 0), jnp.maximum(tiles[:, 0], 0)
    end = jnp.where(((tiles >= 0) & (rows.end[members] > 0)).any(axis=1), rows.first[leader], 0)
    queries = jnp.moveaxis(rows.queries[members, :, 0], 1, 2)
    positions, sight = jax.tree.map(lambda x: x[members, 0], (rows.positions, rows.sight))
    sums = weighed(pool, Runs(queries, positions, rows.pages[leader], 0 * end, end, sight), pattern)
    place = (tiles.reshape(-1) == np.arange(len(rows.end))[:, None]).argmax(axis=1)
    own = sums[place // tiles.shape[1], :, place % tiles.shape[1]][:, :, None]
    return jnp.where((rows.first > 0).reshape(-1, 1, 1, 1, 1, 1), own, _no_sums(own.shape))


def _block_by_block(pool: Pool, runs: Runs, pattern: Pattern) -> Array:
    _, heads, _, page_size, head_size = pool.shapes[0].shape
    slots = _SLOTS_FOR_MANY
    if runs.positions[0].size < 8:
        slots = min(_SLOTS_FOR_FEW_QUERIES, _KEYS_FOR_FEW_QUERIES // (heads * head_size))
    width = max(slots // page_size, 1)
    ends = _block_ends(runs, width)

    def read(block: Array, sums: Array) -> Array:
        run, before = _find(ends, block)
        own, old = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, run, 1, allow_negative_indices=False), (runs, sums)
        )
        segment = segment_of(pool, own.pages, own.first + (block - before) * width, own.end, width)
        added = weigh(own.queries, own.positions, [segment], pattern.replace(sight=own.sight))
        new = _merged(old, jnp.concatenate(added, axis=-1))
        return jax.lax.dynamic_update_slice_in_dim(sums, new, run, 0, allow_negative_indices=False)

    return jax.lax.fori_loop(jnp.int32(0), ends[-1], read, _start(pool, runs, pattern))


def _many_blocks_at_once(pool: Pool, runs: Runs, pattern: Pattern) -> Array:
    keys, ends, queries = pool.shapes[0], _block_ends(runs, 1), runs.queries[0, 0, ..., 0].size
    by_sums = runs.positions.shape[2] == 1 and queries <= _MOST_FOR_SUMS
    if by_sums:
        most = _PAGES_PER_RUN * max(len(ends), 16)
    else:
        most = _BYTES_AT_ONCE // (math.prod(keys.shape[1:]) * keys.dtype.itemsize)
    count = max(1, min(most, _SCORES_AT_ONCE // (queries * keys.shape[1] * keys.shape[3]), runs.pages.size))

    def read(turn: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        blocks = turn * count + np.arange(count)
        run, before = jax.vmap(_find, (None, 0))(ends, blocks)
        own = jax.tree.map(lambda x: jnp.take(x, run, axis=0, mode="clip"), runs)
        segment = segment_of(pool, own.pages, own.first + blocks - before, own.end, 1).replace(by_sums=by_sums)
        scores = scores_of(own.queries, own.positions, segment, pattern.replace(sight=own.sight))
        owns = run == np.arange(len(ends))[:, None]

        # A NaN must not enter `_by_run`, where 0 * NaN would reach every other run. The top score carries it instead.
        tops = jnp.where(jnp.isnan(scores), jnp.inf, scores).max(axis=-1, keepdims=True)
        top = jnp.maximum(sums[0], jnp.where(expand_to(owns, 7), tops, LOWEST).max(axis=1))
        weights = exponentials(scores, jnp.take(top, run, axis=0, mode="clip"), pattern)
        weights, kept = jnp.where(jnp.isfinite(weights), weights, 0), jnp.exp(sums[0] - top)
        total = jnp.where(expand_to(owns, 7), weights.sum(axis=-1, keepdims=True), 0).sum(axis=1)
        return top, kept * sums[1] + total, kept * sums[2] + _by_run(mix(weights, segment, pattern), owns)

    start = tuple(jnp.split(_start(pool, runs, pattern), [1, 2], axis=-1))
    top, total, mixed = jax.lax.fori_loop(jnp.int32(0), -(-ends[-1] // count), read, start)
    return jnp.concatenate([top, total, jnp.where(jnp.isposinf(top), jnp.nan, mixed)], axis=-1)


def _by_run(parts: Array, owns: Bool[Array, "runs blocks"]) -> Array:
    """Adds up each run's blocks. A product with 0 and 1 adds in a fixed order, where a scatter would not."""
    return jnp.tensordot(owns.astype(jnp.float32), parts, 1, precision=jax.lax.Precision.HIGHEST)


def _block_ends(runs: Runs, width: int) -> Int[Array, " runs"]:
    """With the runs cut into blocks of so many pages: how many blocks there are up to the end of each run."""
    counts = -(-jnp.maximum(runs.end - runs.first, 0) // width)
    return (counts * np.tri(len(counts), dtype=np.int32)).sum(axis=1, dtype=jnp.int32)  # A `cumsum`, in one kernel.


def _find(ends: Int[Array, " runs"], block: Int[Array, ""]) -> tuple[Array, Array]:
    """The run that a block belongs to, and how many blocks come before that run."""
    return (ends <= block).sum(dtype=jnp.int32), jnp.where(ends <= block, ends, 0).max()


def segment_of(pool: Pool, pages: Int[Array, "runs columns"], first: Array, end: Array, width: int) -> Segment:
    """`width` pages of each run from the column `first` on, of which those before `end` are visible."""
    size, columns = pool.shapes[0].shape[3], first[:, None] + np.arange(width, dtype=np.int32)
    keys, values = pool.take(jnp.take_along_axis(pages, columns, axis=1, mode="clip"))
    positions = first[:, None] * size + np.arange(width * size, dtype=np.int32)
    return Segment(keys, values, positions, (positions < end[:, None] * size)[:, None])


def _start(pool: Pool, runs: Runs, pattern: Pattern) -> Array:
    width = runs.queries.shape[-1] if pattern.latent else pool.shapes[1].shape[-1]
    return _no_sums((*runs.queries.shape[:-1], 2 + width))


def _no_sums(shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(np.array([LOWEST, *[0] * (shape[-1] - 1)], np.float32), shape)


def _merged(one: Array, other: Array) -> Array:
    top = jnp.maximum(one[..., :1], other[..., :1])
    rest = jnp.exp(one[..., :1] - top) * one[..., 1:] + jnp.exp(other[..., :1] - top) * other[..., 1:]
    return jnp.concatenate([top, rest], axis=-1)
