"""Finds the groups of tokens that score best for each query, as the indexer of sparse attention does."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxgen._core.mesh import DATA, mesh_of
from jaxgen.models._kernels.paged.layouts import Pool
from jaxgen.models._kernels.paged.plain import Step, segment_of
from jaxgen.models._kernels.segments import LOWEST, Pattern, Segment, Sight, grouped, scores_of

_SLOTS_AT_ONCE = 2048


class Budget(NamedTuple):
    """A query sees so many groups of `size` tokens. A group's key is in the slot of its last token."""

    groups: int
    size: int


class _Best(NamedTuple):
    scores: Float[Array, "batch n new chosen"]
    groups: Int[Array, "batch n new chosen"]

    @classmethod
    def none(cls, queries: Array, budget: Budget) -> "_Best":
        shape = *queries.shape[:3], budget.groups
        return cls(jnp.full(shape, -jnp.inf), jnp.full(shape, -1, jnp.int32))

    def sight(self, budget: Budget) -> Sight:
        return Sight(groups=jnp.sort(self.groups, axis=-1), group_size=budget.size)


def in_segments(queries: Array, positions: Array, segments: list[Segment], budget: Budget) -> Sight:
    """Of groups with equal scores, the earlier is taken."""
    best = _Best.none(queries, budget)
    for segment in segments:
        for start in range(0, segment.slots, _SLOTS_AT_ONCE):
            best = _including(segment.part(start, start + _SLOTS_AT_ONCE), best, queries, positions, budget.size)
    return best.sight(budget)


def in_pages(pool: Pool, step: Step, budget: Budget) -> tuple[Pool, Sight]:
    """The same, after writing the step's keys. On a mesh each device works on its own rows and pages."""
    search = functools.partial(_in_own_pages, budget=budget)
    if (mesh := mesh_of(step.queries)) is not None:
        rows = PartitionSpec(DATA if DATA in mesh.shape else None)
        search = jax.shard_map(search, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return search(pool, step)


def _in_own_pages(pool: Pool, step: Step, budget: Budget) -> tuple[Pool, Sight]:
    pool, end = step.write(pool), step.page_counts(pool)
    width = max(1, min(_SLOTS_AT_ONCE // pool.shapes[0].shape[3], step.table.pages.shape[1]))

    def read(block: Array, best: _Best) -> _Best:
        segment = segment_of(pool, step.table.pages, jnp.full_like(end, block * width), end, width)
        return _including(segment, best, step.queries, step.positions, budget.size)

    best = jax.lax.fori_loop(jnp.int32(0), -(-end.max() // width), read, _Best.none(step.queries, budget))
    return pool, best.sight(budget)


def _including(segment: Segment, best: _Best, queries: Array, positions: Array, size: int) -> _Best:
    """A group's score is the sum over the heads of `relu(query . key)`."""
    by_head = scores_of(grouped(queries, segment.keys), positions, segment, Pattern(causal=True))[:, 0]
    held = segment.positions[:, None, None]
    ends_group = (by_head[:, :, 0] != LOWEST) & (held % size == size - 1)
    own = jnp.where(ends_group, jax.nn.relu(by_head).sum(axis=2), -jnp.inf), jnp.where(ends_group, held // size, -1)
    scores, groups = (jnp.concatenate(pair, axis=-1) for pair in zip(best, own, strict=True))
    scores, index = jax.lax.top_k(scores, best.scores.shape[-1])
    return _Best(scores, jnp.take_along_axis(groups, index, axis=-1))
