"""Attention over a pool of shared pages. Its shapes depend on the rows, and its cost on the tokens that they hold."""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.mesh import DATA, MODEL, mesh_of
from jaxgen._core.pytree import PyTree
from jaxgen._protocols.cache import PageTable
from jaxgen.models._kernels.int8_vectors import Vectors
from jaxgen.models._kernels.segments import Pattern, Segment, grouped, normalized, ungrouped, weigh, weights_by_position

Pool: TypeAlias = tuple[Vectors, Vectors]
"""Keys and values, each `[pages, kv_heads, 1, slots, size]`."""

_LOWEST = float(np.finfo(np.float32).min)

_SLOTS_FOR_FEW_QUERIES, _SLOTS_FOR_MANY = 128, 256
"""How many slots a CPU copies at a time. The copy stays in its caches."""

_SCORES_AT_ONCE, _BYTES_AT_ONCE = 2**24, 2**27
"""An accelerator reads many blocks at a time, within these bounds on their scores and their keys."""


def attend_to_pages(
    pool: Pool,
    new: Pool,
    queries: Float[Array, "rows 1 new heads size"],
    positions: Int[Array, "rows 1 new"],
    mask: Bool[Array, "rows 1 new"],
    table: PageTable,
    pattern: Pattern,
    keys_wanted: int = 0,
) -> tuple[Pool, Array, Array | None]:
    """Writes the new keys and values into their pages, and then attends, for scaled queries.

    It returns the pool, the result, and with `keys_wanted` the weights of so many positions. On a mesh each device
    works on its own rows, heads and pages, so nothing is exchanged.
    """
    attend = functools.partial(_on_one_device, keys_wanted=keys_wanted)
    if (mesh := mesh_of(queries)) is not None:
        data, parts = DATA if DATA in mesh.shape else None, mesh.shape.get(MODEL)
        kv_heads = MODEL if parts and pool[0].shape[1] % parts == 0 else None
        heads = MODEL if parts and pool[0].shape[1] == 1 and queries.shape[3] % parts == 0 else kv_heads
        of_keys, of_rows = PartitionSpec(data, kv_heads), PartitionSpec(data)
        of_queries = PartitionSpec(data, None, None, heads)
        of_pattern = jax.tree.map(lambda x: PartitionSpec(*[None] * (x.ndim - 1), heads), pattern)
        given = of_keys, of_keys, of_queries, of_rows, of_rows, of_rows, of_pattern
        results = of_keys, of_queries, of_queries
        attend = jax.shard_map(attend, mesh=mesh, in_specs=given, out_specs=results, check_vma=False)
    return attend(pool, new, queries, positions, mask, table, pattern)


class Runs(PyTree):
    """Some queries for each run, which read its pages from the column `first` up to `end`."""

    queries: Float[Array, "runs kv_heads n group new size"]
    positions: Int[Array, "runs n new"]
    pages: Int[Array, "runs width"]
    first: Int[Array, " runs"]
    end: Int[Array, " runs"]


def _on_one_device(
    pool: Pool,
    new: Pool,
    queries: Array,
    positions: Array,
    mask: Array,
    table: PageTable,
    pattern: Pattern,
    keys_wanted: int,
) -> tuple[Pool, Array, Array | None]:
    assert table.targets is not None
    pool, size = _written(pool, new, jnp.where(mask[:, 0], table.targets, -1), positions[:, 0]), pool[0].shape[3]
    end = jnp.where(mask, positions // size + 1, 0).max(axis=(1, 2))
    first = jnp.zeros_like(end) if table.shared is None else table.shared
    rows = Runs(grouped(queries, pool[0]), positions, table.pages, first, end)
    sums = _weighed(pool, rows, pattern)
    if table.tiles is not None:
        sums = _merged(sums, _of_tiles(pool, rows, table.tiles, pattern))
    top, total, mixed = sums[..., :1], sums[..., 1:2], sums[..., 2:]
    mixed = ungrouped(normalized(top, jnp.where(total == 0, 1, total), mixed, pattern))  # An idle row reads no page.
    if not keys_wanted:
        return pool, mixed, None
    whole = _segment(pool, table.pages, jnp.zeros_like(end), end, -(-keys_wanted // size))
    return pool, mixed, weights_by_position(queries, positions, [whole], pattern, keys_wanted)


def _written(pool: Pool, new: Pool, targets: Int[Array, "rows new"], positions: Int[Array, "rows new"]) -> Pool:
    pages, heads, _, size, _ = pool[0].shape
    targets = jnp.where(targets < 0, pages + np.arange(targets.size).reshape(targets.shape), targets)

    def written(held: Array, part: Array) -> Array:
        # One index for each head, for the reason given in `AttentionCache._written`.
        at = held.at[targets[:, None], np.arange(heads)[:, None], 0, positions[:, None] % size]
        return at.set(part[:, :, 0], mode="drop", unique_indices=True, wrap_negative_indices=False)

    return jax.tree.map(written, pool, new)


def _of_tiles(pool: Pool, rows: Runs, tiles: Int[Array, "tiles members"], pattern: Pattern) -> Array:
    """Each row's sums over the pages that it shares with its tile, which are read once for all of the tile's rows."""
    members, leader = jnp.maximum(tiles, 0), jnp.maximum(tiles[:, 0], 0)
    end = jnp.where(((tiles >= 0) & (rows.end[members] > 0)).any(axis=1), rows.first[leader], 0)
    queries = jnp.moveaxis(rows.queries[members, :, 0], 1, 2)
    sums = _weighed(pool, Runs(queries, rows.positions[members, 0], rows.pages[leader], 0 * end, end), pattern)
    place = (tiles.reshape(-1) == np.arange(len(rows.end))[:, None]).argmax(axis=1)
    own = sums[place // tiles.shape[1], :, place % tiles.shape[1]][:, :, None]
    return jnp.where((rows.first > 0).reshape(-1, 1, 1, 1, 1, 1), own, _no_sums(own.shape))


def _weighed(pool: Pool, runs: Runs, pattern: Pattern) -> Array:
    """For each query, its top score, its total weight and its weighted values, side by side on the last axis."""
    return jax.lax.platform_dependent(pool, runs, pattern, cpu=_block_by_block, default=_many_blocks_at_once)


def _block_by_block(pool: Pool, runs: Runs, pattern: Pattern) -> Array:
    slots = _SLOTS_FOR_FEW_QUERIES if runs.positions[0].size < 8 else _SLOTS_FOR_MANY
    width = max(slots // pool[0].shape[3], 1)
    ends = _block_ends(runs, width)

    def read(block: Array, sums: Array) -> Array:
        run, before = _find(ends, block)
        own, old = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, run, 1, allow_negative_indices=False), (runs, sums)
        )
        segment = _segment(pool, own.pages, own.first + (block - before) * width, own.end, width)
        new = _merged(old, jnp.concatenate(weigh(own.queries, own.positions, [segment], pattern), axis=-1))
        return jax.lax.dynamic_update_slice_in_dim(sums, new, run, 0, allow_negative_indices=False)

    return jax.lax.fori_loop(jnp.int32(0), ends[-1], read, _start(pool, runs, pattern))


def _many_blocks_at_once(pool: Pool, runs: Runs, pattern: Pattern) -> Array:
    size, ends = pool[0].shape[3], _block_ends(runs, 1)
    scores, page_bytes = size * runs.queries[0, ..., 0].size, pool[0].size // len(pool[0]) * pool[0].dtype.itemsize
    count = max(1, min(_SCORES_AT_ONCE // scores, _BYTES_AT_ONCE // page_bytes, runs.pages.size))

    def read(turn: Array, sums: Array) -> Array:
        blocks = turn * count + np.arange(count)
        run, before = jax.vmap(_find, (None, 0))(ends, blocks)
        own = jax.tree.map(lambda x: jnp.take(x, run, axis=0, mode="clip"), runs)
        segment = _segment(pool, own.pages, own.first + blocks - before, own.end, 1)
        parts = jnp.concatenate(weigh(own.queries, own.positions, [segment], pattern), axis=-1)
        return _merged(sums, _by_run(parts, run == np.arange(len(ends))[:, None]))

    return jax.lax.fori_loop(jnp.int32(0), -(-ends[-1] // count), read, _start(pool, runs, pattern))


def _by_run(parts: Array, owns: Bool[Array, "runs blocks"]) -> Array:
    """Merges the sums of each run's blocks. A product with 0 and 1 adds in a fixed order, where a scatter would not."""
    flat = parts.reshape(len(parts), -1, parts.shape[-1])
    # A NaN must not enter the product, where 0 * NaN would reach every other run. The top score carries it instead.
    is_sound = jnp.isfinite(flat[..., 1])
    top = jnp.where(owns[..., None], jnp.where(is_sound, flat[..., 0], jnp.inf), _LOWEST).max(axis=1)
    shares = jnp.exp(flat[..., 0] - top[owns.argmax(axis=0)])
    scaled = jnp.where((is_sound & owns.any(axis=0)[:, None])[..., None], shares[..., None] * flat[..., 1:], 0)
    summed = jnp.einsum("rb,bqd->rqd", owns.astype(jnp.float32), scaled, precision=jax.lax.Precision.HIGHEST)
    return jnp.concatenate([top[..., None], summed], axis=-1).reshape(len(owns), *parts.shape[1:])


def _block_ends(runs: Runs, width: int) -> Int[Array, " runs"]:
    """With the runs cut into blocks of so many pages: how many blocks there are up to the end of each run."""
    counts = -(-jnp.maximum(runs.end - runs.first, 0) // width)
    return (counts * np.tri(len(counts), dtype=np.int32)).sum(axis=1, dtype=jnp.int32)  # A `cumsum`, in one kernel.


def _find(ends: Int[Array, " runs"], block: Int[Array, ""]) -> tuple[Array, Array]:
    """The run that a block belongs to, and how many blocks come before that run."""
    return (ends <= block).sum(dtype=jnp.int32), jnp.where(ends <= block, ends, 0).max()


def _segment(pool: Pool, pages: Int[Array, "runs columns"], first: Array, end: Array, width: int) -> Segment:
    """`width` pages of each run from the column `first` on, of which those before `end` are visible."""
    size, columns = pool[0].shape[3], first[:, None] + np.arange(width, dtype=np.int32)
    index = jnp.take_along_axis(pages, columns, axis=1, mode="clip")

    def joined(held: Array) -> Array:
        taken = held.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.moveaxis(taken, 1, 3).reshape(len(index), held.shape[1], 1, width * size, -1)

    positions = first[:, None] * size + np.arange(width * size, dtype=np.int32)
    keys, values = jax.tree.map(joined, pool)
    return Segment(keys, values, positions, (positions < end[:, None] * size)[:, None])


def _start(pool: Pool, runs: Runs, pattern: Pattern) -> Array:
    width = runs.queries.shape[-1] if pattern.latent else pool[1].shape[-1]
    return _no_sums((*runs.queries.shape[:-1], 2 + width))


def _no_sums(shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(np.array([_LOWEST, *[0] * (shape[-1] - 1)], np.float32), shape)


def _merged(one: Array, other: Array) -> Array:
    top = jnp.maximum(one[..., :1], other[..., :1])
    rest = jnp.exp(one[..., :1] - top) * one[..., 1:] + jnp.exp(other[..., :1] - top) * other[..., 1:]
    return jnp.concatenate([top, rest], axis=-1)
