"""The jobs that share a pass of the model, and their cache."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen._core.buckets import power_of_two
from jaxgen._core.mesh import mesh_of, rows_for
from jaxgen._core.programs import Program
from jaxgen._protocols.cache import Cache
from jaxgen.decode._decoding.guidance import unpaired
from jaxgen.decode._decoding.loop import corrected
from jaxgen.decode._decoding.prediction import Feed, Prediction
from jaxgen.decode._decoding.step import Correction
from jaxgen.decode._engine.job import Job
from jaxgen.decode._engine.pages import Pool, merge, split
from jaxgen.decode._engine.passes import Weights
from jaxgen.decode._engine.row_cache import RowCache, gathered
from jaxgen.decode._engine.scheduler import Seats, row_ladder
from jaxgen.decode._prefilling.feed import take_rows
from jaxgen.decode._prefilling.prefill import on_device
from jaxgen.decode._request.footprint import empty_cache_shapes
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.shapes import FIRST_STAGE

Seat = tuple[Job, int]
"""A job, and the first of its hypotheses that a row of the cache holds."""


@dataclasses.dataclass(frozen=True)
class Wave:
    """Rows that were prefilled together.

    Attributes:
        seats: For each row, those that start from it. A prompt's samples start from one row.
        shared: The prefix that the rows hold once, if they do.
    """

    seats: list[list[Seat]]
    cache: Cache
    rows: int
    slots: int
    draft_cache: RowCache | None
    shared: Prefix | None

    @property
    def job(self) -> Job:
        """Any one of its jobs."""
        return next(job for row in self.seats for job, _ in row)

    @property
    def key(self) -> Hashable:
        """Waves with the same one can be in one cohort."""
        return pass_key(self.job), jax.tree.structure(self.cache), id(self.shared)


def pass_key(job: Job) -> Hashable:
    """What two jobs must agree on to share a pass. Their rules have no other say in it."""
    plan, request = job.rules.plan, job.request
    features = jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), request.inputs.features)
    common = jax.tree.structure(plan.layers), repr(features), job if job.is_alone else None
    if job.page_size:
        return common
    # Rows have as many slots as the longest, so a very long one is kept apart from the others.
    size = request.capacity if request.return_prefix else None, power_of_two(job.longest - job.shared, FIRST_STAGE)
    fork = job.forks and (job.width, plan.strategy.reorders)
    return common, size, fork, job.rules.guesses, plan.guidance_scale is None


class Cohort:
    """Its rows, and its pool if it has pages, grow and shrink with its jobs."""

    def __init__(self, first: Wave, weights: Weights, most_tokens: int) -> None:
        job, mesh = first.job, mesh_of(weights.leaves[:1])
        self.key, self.shared = first.key, first.shared
        self.seats = Seats[Seat](weights.compiled_sizes["pass"], lambda count: rows_for(mesh, row_ladder(count)))
        self.pool = Pool(job.page_size, most_tokens) if job.page_size else None
        self._layers, self._guesses, self._width = (
            job.rules.plan.layers,
            job.rules.guesses,
            job.width if job.forks else 1,
        )
        self._reorders = job.rules.plan.strategy.reorders
        self._cache: Any = None

    @property
    def jobs(self) -> list[Job]:
        return list(dict.fromkeys(job for job, _ in self.seats.rows))

    def add(self, waves: Sequence[Wave]) -> None:
        """Moves prefilled rows in."""
        seats = [seat for wave in waves for row in wave.seats for seat in row]
        if (index := self.seats.add(seats)) is not None and self._cache is not None:
            self._cache.take(index)
        if self.pool is not None:
            self.pool.reserve({(job, lane): job.length + job.steps for job, lane in seats})
        for wave in waves:
            moves, rest = [(seat, source) for source, row in enumerate(wave.seats) for seat in row], wave.cache
            if self.pool is not None:
                rest, layers = split(wave.cache)
                self.pool.write(layers, wave.slots, moves)
            sources, targets = [source for _, source in moves], [self.seats.rows[seat] for seat, _ in moves]
            self._cache = gathered(
                self._cache, RowCache(rest, wave.rows, wave.slots), sources, targets, self.seats.size
            )

    def release(self, job: Job, lanes: Sequence[int]) -> None:
        for lane in lanes:
            if self.seats.rows.pop((job, lane), None) is not None and self.pool is not None:
                self.pool.table.release((job, lane))

    def run(self, weights: Weights, guesses: Mapping[Job, np.ndarray], may_shrink: bool) -> Prediction:
        """Sends off one pass for every job. Those with `guesses` feed them after their newest token."""
        if may_shrink and (index := self.seats.shrink()) is not None:
            self._cache.take(index)
        self._cache.make_room(max(job.slots_needed for job, _ in self.seats.rows), self._guesses)
        pool, table = self.pool, None
        if pool is not None:
            pool.reserve({seat: seat[0].length + seat[0].steps for seat in self.seats.rows}, may_shrink=may_shrink)
            table = pool.table.table(self.seats.rows)  # type: ignore[arg-type]
        layers = None if pool is None else pool.layers
        self._cache.cache, layers, seen = weights.run(
            self._layers, self._feed(guesses), self._cache.cache, layers, table
        )
        if pool is not None and layers is not None:
            pool.layers = layers
        return seen

    def lanes(self, job: Job) -> list[int]:
        """The index of each of a job's hypotheses in a prediction. One that has ended has no row, and gets 0."""
        if job.forks:
            return [self.seats.rows[job, 0] * self._width + lane for lane in range(self._width)]
        return [self.seats.rows.get((job, lane), 0) for lane in range(job.width)]

    def correct(self, parents: Mapping[Job, list[int]]) -> None:
        """Makes the cache agree with the tokens that were chosen."""
        correction: Any = {}
        if self._reorders and self._width > 1:
            correction["parents"] = np.tile(np.arange(self._width, dtype=np.int32), (self.seats.size, 1))
            for (job, _), row in self.seats.rows.items():
                correction["parents"][row] = parents[job]
        if self._guesses:
            correction["lengths"] = np.zeros(self.seats.size, np.int32)
            for (job, lane), row in self.seats.rows.items():
                correction["lengths"][row] = max(job.fed[lane : lane + self._width])
        self._cache.cache = corrected(self._cache.cache, Correction(**correction))

    def prefix(self, weights: Weights, job: Job, lane: int) -> Prefix:
        """A copy of a hypothesis's row. It needs a cohort that neither forks nor shares a start."""
        ids, fed, row = [*job.prompt.tokens[0].tolist(), *job.tokens[lane]], job.fed[lane], self.seats.rows[job, lane]
        cache, slots = self._cache.cache, self._cache.slots
        cache = unpaired(take_rows(cache, np.array([row], np.int32))) if jax.tree.leaves(cache) else cache
        if self.pool is not None:
            slots = power_of_two(len(ids), 128)
            if jax.tree.leaves(cache):
                like = split(empty_cache_shapes(weights.model, 1, slots))[0]
                cache = _resized(cache, shapes=tuple(leaf.shape for leaf in jax.tree.leaves(like)))
            cache = merge(cache, self.pool.row_of((job, lane), fed, slots))
        elif len(ids) > slots:  # The last token was never fed, so it has had no slot.
            (last := RowCache(cache, 1, slots)).make_room(len(ids), self._guesses)
            cache, slots = last.cache, last.slots
        cache = _without_rewind_room(cache) if self._guesses else cache
        tokens = np.zeros((1, slots), np.int32)
        tokens[0, : len(ids)] = ids
        fields: tuple[Any, ...] = tokens, np.array([len(ids)], np.int32), np.array([fed], np.int32), job.prompt.valid
        prefix = Prefix(*fields, cache, weights.maker, job.request.capacity)  # type: ignore[call-arg]
        return on_device(prefix.replace(_has_vectors=job.prompt.has_vectors))

    def _feed(self, guesses: Mapping[Job, np.ndarray]) -> Feed:
        shape = self.seats.size, self._width, 1 + self._guesses * bool(guesses)
        tokens, counts, start = np.zeros(shape, np.int32), np.zeros(shape[:2], np.int32), np.zeros(shape[0], np.int32)
        for (job, first), row in self.seats.rows.items():
            lanes, start[row] = slice(first, first + self._width), job.length - 1 + job.steps
            tokens[row, :, 0], count = job.newest[lanes], 1
            if job in guesses:
                tokens[row, :, 1:], count = guesses[job][lanes], min(shape[2], job.budget - job.steps)
            counts[row] = fed = [count * is_running for is_running in job.running[lanes]]
            job.fed[lanes] = [before + more for before, more in zip(job.fed[lanes], fed, strict=True)]
        return Feed(tokens, start, np.arange(shape[2]) < counts[..., None])


@Program
def _resized(cache: Cache, *, shapes: tuple[tuple[int, ...], ...]) -> Cache:
    """Cuts or pads the rings that have not wrapped, which alone depend on the number of slots."""

    def resized(leaf: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        leaf = leaf[tuple(map(slice, shape))]
        return jnp.pad(leaf, [(0, size - has) for size, has in zip(shape, leaf.shape, strict=True)])

    leaves, structure = jax.tree.flatten(cache)
    return jax.tree.unflatten(structure, map(resized, leaves, shapes))


@Program
def _without_rewind_room(cache: Cache) -> Cache:
    return cache.with_rewind_room(0)
