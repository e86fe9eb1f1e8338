"""The rows that share a pass of the model, with their states and their table of pages."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.flat import Snapshot, tree_of
from jaxgen._core.mesh import DATA, data_shards, mesh_of, on_mesh, shard
from jaxgen._core.programs import Program
from jaxgen._core.sequences import common_length
from jaxgen._protocols.cache import Cache, PageTable
from jaxgen._protocols.model import Model
from jaxgen.decode._engine.footprint import StateLayout, row_count
from jaxgen.decode._engine.job import Job
from jaxgen.decode._engine.pool import Pool, copied
from jaxgen.decode._engine.scheduler import Sequence
from jaxgen.decode._engine.variants import Variant, pass_key
from jaxgen.decode._engine.weights import NOTHING, PagedCache, Weights

_PATIENCE, _PATIENCE_FOR_A_NEW_SIZE = 4, 48
"""How many steps a batch must have had rows to spare before it shrinks.

A new request may be about to take them. And in a short job, compiling a new size costs as much as many such steps.
"""

_TILE, _COST_OF_A_TILE = 8, 4
"""The most rows in a tile, and how many pages one must save reading."""


class RowCount:
    """A number of rows that grows at once, and shrinks after a while."""

    def __init__(self, weights: Weights) -> None:
        self.size, self._idle_steps, self._history = 0, 0, weights.history

    def grown(self, needed: int) -> int:
        self.size = max(self.size, row_count(needed))
        return self.size

    def fitted(self, needed: int, weights: Weights) -> int:
        """Called once a step."""
        size = row_count(needed)
        self._idle_steps = self._idle_steps + 1 if size < self.size else 0
        is_cheap = weights.is_lasting or self._history.is_long or size in self._history.row_counts
        if self._idle_steps >= (_PATIENCE if is_cheap else _PATIENCE_FOR_A_NEW_SIZE):
            self.size, self._idle_steps = size, 0
        self._history.row_counts.add(self.size)
        return self.size


def batch_key(job: Job, state: StateLayout) -> Hashable:
    """What two jobs must agree on to share a pass. Their strategies and their rules have no other say in it."""
    layers = jax.tree.structure(job.rules.plan.layers)
    return layers, job.rules.guesses, state.key, pass_key(job.variant), job if job.is_alone else None


class Batch:
    """A sequence has a row from its admission on. Each shard has `size` rows, and a job's are all in its shard.

    Attributes:
        decoding: The jobs that have been prefilled.
        seen: The prediction of the last pass, until tokens have been chosen from it.
        guessed: The guesses that it was fed.
        examples: After `warm_up`, a prediction of each shape.
        chosen: On the device, for each row of the last pass: the token that was chosen, and the row of its parent.
    """

    def __init__(self, job: Job, state: StateLayout, weights: Weights) -> None:
        self.key, self.row_bytes, self.guesses = batch_key(job, state), state.row_bytes, job.rules.guesses
        self._layers, self._count, self._shards = job.rules.plan.layers, RowCount(weights), weights.shards
        self.size, self.rows, self.decoding = 0, dict[Sequence, int](), dict[Job, None]()
        self._loads, self._rows_of_last_pass = [0] * weights.shards, self.rows
        self._state: Any = None if jax.tree.leaves(state.shapes) else state.shapes
        self._has_state = self._state is None
        self._table: Any = None
        self._feed: Any = None
        self.seen: Any = None
        self.chosen: Any = None
        self._nothing_chosen: Any = None
        self.guessed: Mapping[Job, np.ndarray] = {}
        self.examples: list[Any] = []

    @property
    def arrays(self) -> Any:
        return self._state if self._has_state else None, self._table, self.chosen

    def size_with(self, job: Job, shard: int) -> int:
        return max(self.size, row_count(self._loads[shard] + len(job.sequences)))

    def add(self, job: Job) -> None:
        """Gives a job's sequences the lowest free rows."""
        self._loads[job.shard] += len(job.sequences)
        self.resize(self._count.grown(self._loads[job.shard]))
        rows = range(job.shard * self.size, (job.shard + 1) * self.size)
        self.rows.update(zip(job.sequences, sorted(set(rows) - set(self.rows.values())), strict=False))

    def start(self, job: Job, states: Iterable[Cache]) -> None:
        """Takes the states of a job that has been prefilled. From the next pass on, it decodes."""
        for one, state in zip(job.sequences, states if self._has_state else (), strict=False):
            if self._state is None:
                self._state = _repeated(state, size=self.size, guesses=self.guesses)
            self._state = _place(self._state, state, np.array([job.shard, self.rows[one]]), guesses=self.guesses)
            one.state = None
        self.decoding[job], self._table = None, None

    def remove(self, job: Job, one: Sequence) -> None:
        if self.rows.pop(one, None) is not None:
            self._loads[job.shard] -= 1

    def state_of(self, one: Sequence) -> Cache:
        """A copy of a sequence's state, with a row for each shard."""
        if not self._has_state:
            return tree_of(self._state)
        index = np.full((2, self._shards), [[self.rows[one]], [one.fed]], np.int32)
        return _taken(self._state, index, guesses=self.guesses)

    def shrink(self, weights: Weights) -> None:
        self.resize(self._count.fitted(max(self._loads), weights))

    def resize(self, size: int) -> None:
        """Packs the rows. A state moves by one size at a time, so that few programs serve every change."""
        while self.size != size:
            new = row_count(self.size + 1) if size > self.size else 1 if self.size == 4 else self.size // 2
            index, taken = np.arange(self._shards).repeat(new) * self.size, [0] * self._shards
            rows = {}
            for one, old in self.rows.items():
                rows[one] = (at := old // self.size) * new + taken[at]
                index[rows[one]] = old
                taken[at] += 1
            if self._has_state and self._state is not None:
                self._state = _moved(self._state, index.astype(np.int32))
            self.size, self.rows, self._table = new, rows, None

    def needs_report(self, pool: Pool) -> bool:
        """Whether the next pass depends on what the last step chose: how many guesses held, or the beams' pages."""
        if self._table is not None and self._table.pages.shape[1] != pool.table_width:
            self._table = None
        return bool(self.guesses) or (self._table is None and any(one.is_beam for one in self.rows))

    def variants(self, jobs: list[Job]) -> list[Variant | None]:
        """The variant of each row, in a pass for these jobs."""
        rows: list[Variant | None] = [None] * (self.size * self._shards)
        for job in jobs:
            if job.variant is not None:
                for one in job.sequences:
                    rows[self.rows[one]] = job.variant
        return rows

    def run(
        self, weights: Weights, model: Snapshot[Model], pool: Pool, jobs: list[Job], guesses: Mapping[Job, np.ndarray]
    ) -> None:
        """Sends off one pass for these jobs. Those with `guesses` feed them after their newest token."""
        width, size, fill = 1 + self.guesses * bool(guesses), pool.pages.page_size, pool.pages.fill
        lines = [[NOTHING] * (1 + 2 * width)] * (self.size * self._shards)
        for job in jobs:
            for one in job.sequences:
                at = one.fed
                if at < len(one.tokens):
                    line = [at, one.tokens[at], *fill(one.pages, at, at + 1)]
                else:  # The host has not seen that token yet.
                    line = [at, NOTHING - 1 - self._rows_of_last_pass[one], one.pages[at // size].index]
                if width > 1:
                    more = guesses[job][one.lane, : one.end - at - 1].tolist() if job in guesses else []
                    pages = [one.pages[(at + 1 + ahead) // size].index for ahead in range(len(more))]
                    padding = [NOTHING] * (width - 1 - len(more))
                    line = [*line[:2], *more, *padding, line[2], *pages, *padding]
                lines[self.rows[one]], one.fed = line, at + 1
            job.is_ahead = True
        self.guessed = guesses
        self._run(weights, model, pool, lines)

    def warm_up(
        self,
        weights: Weights,
        model: Snapshot[Model],
        pool: Pool,
        state: Cache,
        size: int,
        grows: bool,
        has_beams: bool,
    ) -> None:
        """Runs every program of a batch of this size, with no token."""
        self.resize(size)
        if self._has_state:
            self._state = _repeated(state, size=size, guesses=self.guesses)
            self._state = _place(self._state, state, np.zeros(2, int), guesses=self.guesses)
            _taken(self._state, np.zeros((2, self._shards), np.int32), guesses=self.guesses)
        if grows:
            self.resize(row_count(size + 1))
            self.resize(size)
        for width in {1, 1 + self.guesses}:
            self._run(weights, model, pool, [[NOTHING] * (1 + 2 * width)] * (size * self._shards))
            self.examples.append(self.seen)
        if has_beams:
            self.follow(pool)
        self._state = None

    def _run(self, weights: Weights, model: Snapshot[Model], pool: Pool, lines: list[list[int]]) -> None:
        if self._table is None or self._table.pages.shape[1] != pool.table_width:
            self._table = weights.put(self._whole_table(weights, pool), DATA)
        if self._nothing_chosen is None or self._nothing_chosen.shape[1] < len(lines):
            many = max(len(lines), 1024)  # One size, so that the programs that choose do not depend on this batch's.
            self._nothing_chosen = weights.put(np.array([[NOTHING] * many, range(many)], np.int32))
        self._feed = weights.for_one_call(np.array(lines, np.int32))
        if self.guesses and self._has_state:
            self._state = _rewind(self._state, self._feed)
        chosen = self._nothing_chosen if self.chosen is None else self.chosen
        memory, self.seen = pool.run(weights, model, self._layers, self._feed, chosen, self._state, self._table)
        self._state, self._table, self.chosen = memory.state, memory.table, self._nothing_chosen
        self._rows_of_last_pass = self.rows

    def follow(self, pool: Pool) -> None:
        """Gives each beam its parent's state and pages, on the device."""
        memory = PagedCache.of(self._state, pool.held, self._table)
        self._state, pool.held, self._table = _follow(memory, self._feed, self.chosen, size=pool.pages.page_size)

    def _whole_table(self, weights: Weights, pool: Pool) -> PageTable:
        """It is uploaded when rows have come or moved. Otherwise a pass adds the pages that it is fed."""
        pages = np.zeros((self.size * self._shards, pool.table_width), np.int32)
        starts: list[dict[int, list[int]]] = [{} for _ in range(self._shards)]
        for job in self.decoding:
            for one in job.sequences:
                pages[self.rows[one], : len(one.pages)] = own = [page.index for page in one.pages]
                starts[job.shard][self.rows[one] % self.size] = own[: (one.prompt_length - 1) // pool.pages.page_size]
        if self.size == 1 or not pool.footprint.pages:
            return PageTable(pages)  # type: ignore[arg-type]
        tiles, shared = map(np.concatenate, zip(*(tiles_of(own, self.size) for own in starts), strict=True))
        weights.history.has_tiles |= bool(shared.any())
        if not (weights.is_lasting or weights.history.has_tiles):  # Reading tiles doubles a block's time to compile.
            return PageTable(pages)  # type: ignore[arg-type]
        return PageTable(pages, None, tiles, shared)  # type: ignore[arg-type]


def tiles_of(starts: Mapping[int, list[int]], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The `tiles` and `shared` of a `PageTable` that save the most reading, given the full pages of each prompt."""
    most, order = min(_TILE, rows), sorted(starts, key=starts.__getitem__)
    common = [common_length(starts[one], starts[other]) for one, other in itertools.pairwise(order)]
    best = [(0, 1, 0)]  # For the first so many rows: the pages saved, and the last tile's rows and shared pages.
    for end in range(1, len(order) + 1):
        options, pages = [(best[-1][0], 1, 0)], len(starts[order[end - 1]])
        for count in range(2, min(most, end) + 1):
            if not (pages := min(pages, common[end - count])):
                break
            options.append((best[end - count][0] + (count - 1) * pages - _COST_OF_A_TILE, count, pages))
        best.append(max(options))
    tiles, shared = np.full((rows // 2, most), -1, np.int32), np.zeros(rows, np.int32)
    end, free = len(order), iter(tiles)
    while end:
        _, count, pages = best[end]
        if count > 1:
            next(free)[:count], shared[order[end - count : end]] = order[end - count : end], pages
        end -= count
    return tiles, shared


def _followed(memory: PagedCache, feed: Array, chosen: Array, *, size: int) -> PagedCache:
    """A full page is never written again, so a beam shares its parent's. It copies only the one that is not full."""
    mesh, pages = mesh_of(feed), memory.table.pages
    parents, fed = chosen[1, : len(feed)], feed[:, :1] + 1
    theirs = pages[parents]
    source, target = (jnp.take_along_axis(each, fed // size, axis=1, mode="clip") for each in (theirs, pages))
    is_copied = (parents != np.arange(len(feed)))[:, None] & (fed % size > 0)
    moves = jnp.stack([source, jnp.where(is_copied, target, 2**30)], axis=-1).reshape(data_shards(mesh), -1, 2)
    table = memory.table.replace(pages=jnp.where(np.arange(pages.shape[1]) < fed // size, theirs, pages))

    def is_constant(part: object) -> bool:
        return isinstance(part, Cache) and part.is_constant

    old = memory.state.tree
    new = old.take(parents)
    state = jax.tree.map(lambda old, new: old if is_constant(old) else new, old, new, is_leaf=is_constant)
    layers = [copied(layer, moves) for layer in memory.layers.tree]
    return PagedCache.of(on_mesh(mesh, state), layers, shard(mesh, table, DATA))


def _with_room(state: Cache, guesses: int) -> Cache:
    if not guesses:
        return state
    # A cache that cannot go back is refused now, and not at the first guess.
    state.rewind(jnp.zeros(data_shards(mesh_of(state)), jnp.int32))
    return state.with_rewind_room(guesses + 1)


@Program
def _repeated(state: Cache, *, size: int, guesses: int) -> Cache:
    index = jnp.arange(data_shards(mesh_of(state))).repeat(size)
    return on_mesh(mesh_of(state), _with_room(state, guesses).take(index))


def _placed(state: Cache, other: Cache, move: Array, *, guesses: int) -> Cache:
    return on_mesh(mesh_of(state), state.place(move[1], _with_room(other, guesses).take(move[:1])))


@Program
def _moved(state: Cache, index: Array) -> Cache:
    return on_mesh(mesh_of(state), state.take(index))


@Program
def _taken(state: Cache, index: Array, *, guesses: int) -> Cache:
    """`index` has the rows, and then their lengths."""
    state = state.take(index[0])
    return on_mesh(mesh_of(state), state.rewind(index[1]).with_rewind_room(0) if guesses else state)


def _rewound(state: Cache, feed: Array) -> Cache:
    return on_mesh(mesh_of(state), state.rewind(jnp.maximum(feed[:, 0], 0)))


_follow, _place, _rewind = Program(_followed, donate=0), Program(_placed, donate=0), Program(_rewound, donate=0)
