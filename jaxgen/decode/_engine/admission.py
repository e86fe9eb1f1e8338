"""Gives jobs their caches and takes them away again: pages, rows, the prefill, and preemption."""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen._core.buckets import power_of_two
from jaxgen._core.mesh import mesh_of, on_mesh
from jaxgen._core.programs import Program
from jaxgen._protocols.cache import Cache
from jaxgen.decode._engine.batch import Batch, batch_key
from jaxgen.decode._engine.footprint import row_count
from jaxgen.decode._engine.images import without_image_keys
from jaxgen.decode._engine.job import Job, StateSize
from jaxgen.decode._engine.pool import Pool
from jaxgen.decode._engine.prefill import Prefiller
from jaxgen.decode._engine.scheduler import Scheduler, Sequence
from jaxgen.decode._engine.variants import Variants
from jaxgen.decode._engine.weights import Weights, merge
from jaxgen.decode._prefilling.prefill import on_device
from jaxgen.decode._request.footprint import empty_cache_shapes
from jaxgen.decode._request.prefix import Prefix

_MOST_SPARE = 4
"""A job takes a state of up to so many times its own size, if it can then share a pass or a snapshot with others."""


class Admission:
    """The caches of one runner's jobs.

    Attributes:
        batches: One for each shape of pass. As a rule there is only one.
    """

    def __init__(self, weights: Weights, pool: Pool, scheduler: Scheduler[Job], variants: Variants) -> None:
        self.pool, self.pages, self._scheduler, self._footprint = pool, pool.pages, scheduler, pool.footprint
        self.prefiller = Prefiller(weights, pool, variants)
        self.batches: dict[Hashable, Batch] = {}
        self.batch_of: dict[Job, Batch] = {}

    @property
    def next_jobs(self) -> list[Job]:
        """The waiting jobs that are worth planning for."""
        return list(itertools.islice(self._scheduler.waiting, 4 * self._scheduler.batch_size))

    def admit(self) -> Iterator[Job]:
        """Gives pages and rows to the oldest jobs that fit."""
        for job in self._scheduler.admit(self.pages, self._fits):
            state = self._footprint.state(job.state_size, job.request.inputs.features)
            if (key := batch_key(job, state)) not in self.batches:
                self.batches[key] = Batch(job, state, self.prefiller.weights)
            self.batch_of[job] = self.batches[key]
            self.batch_of[job].add(job)
            yield job
        self.limit_pool()

    def limit_pool(self) -> None:
        """Divides the room that the rows' states leave: first to the pool, and then to the snapshots."""
        self._limit_pool(state_bytes := self._state_bytes(), len(self._scheduler.running) <= 1)
        self.pool.trim(self._footprint.room - state_bytes - self.pool.size_in_bytes)

    def start(self, job: Job) -> None:
        """Moves a job that has been prefilled into its rows."""
        self.prefiller.remove(job)
        self.batch_of[job].start(job, (self.prefiller.state_of(job, one) for one in job.sequences))

    def reserve(self, job: Job) -> bool:
        """Whether a job has the pages and the slots for its next pass. It gets the pages, if there are any."""
        may_outgrow = self._footprint.has_state or job.shared_length < math.inf
        has_pages = self._scheduler.reserve(self.pages, job, 1 + job.rules.guesses)
        return has_pages and not (may_outgrow and self.has_outgrown(job))

    def has_outgrown(self, job: Job) -> bool:
        """Whether a job must be prefilled again: into a larger state, or for a new rotation."""
        if self._passes_rotation(job):
            return True
        slots = job.state_size.slots
        if slots >= self._footprint.most_slots:
            return False
        return any(min(one.fed + 1 + job.rules.guesses, one.end) >= slots for one in job.sequences)

    def prepare_new_rotation(self, job: Job) -> None:
        """For a job that has been released. Past LongRoPE's limit, no key that it had is of use."""
        if self._passes_rotation(job):
            scope = object()
            for one in job.sequences:
                one.scope, one.expected = scope, len(one.tokens)

    def release(self, job: Job, sequences: list[Sequence], *, keeps_pages: bool, keeps_state: bool) -> None:
        """Frees the rows and the pages of some of a job's sequences, and keeps what later requests may use."""
        if (batch := self.batch_of.get(job)) is None:
            return
        for one in sequences:
            if keeps_state and self._footprint.has_state and job in batch.decoding and not one.is_beam:
                self.pool.keep(self.prefiller.snapshot(job, one, one.fed, batch.state_of(one)))
            self._scheduler.release(self.pages, one, keeps=keeps_pages)
            batch.remove(job, one)

    def remove(self, job: Job) -> None:
        """Forgets a job whose sequences have been released."""
        self.prefiller.remove(job)
        job.is_ahead = False
        if (batch := self.batch_of.pop(job, None)) is not None:
            batch.decoding.pop(job, None)
            if batch not in self.batch_of.values():
                del self.batches[batch.key]

    def prefix_of(self, job: Job, one: Sequence) -> Prefix:
        """A copy of a sequence's cache, in the shapes that `generate` takes."""
        weights, capacity = self.prefiller.weights, job.request.capacity
        slots = capacity or power_of_two(len(one.tokens), 128)
        slots = slots if weights.model.resizable_cache else job.state_size.slots
        state = _one_row(self.batch_of[job].state_of(one), np.array([job.shard], np.int32))
        like = jax.tree.leaves(empty_cache_shapes(weights.model, 1, slots))
        cache = merge(state, self.pool.read(one.pages, one.fed, slots))
        ids = without_image_keys(one.tokens, weights.model.image_token_id)
        tokens = np.pad(np.array([ids], np.int32), ((0, 0), (0, slots - len(ids))))
        fields: Any = tokens, np.array([len(one.tokens)], np.int32), np.array([one.fed], np.int32), job.prompt.valid
        fields = *fields, _resized(cache, shapes=tuple(leaf.shape for leaf in like)), weights.maker, capacity
        return on_device(Prefix(*fields).replace(_has_vectors=job.prompt.has_vectors or bool(job.images)))

    def used_bytes(self) -> int:
        rows = sum(len(batch.rows) * batch.row_bytes for batch in list(self.batches.values()))
        return self.pages.used * self._footprint.page_bytes + rows

    def _passes_rotation(self, job: Job) -> bool:
        one = job.sequences[0]
        is_short = (one.expected or one.prompt_length) <= job.shared_length
        return is_short and one.fed >= job.shared_length and not self.prefiller.weights.model.rope_is_dynamic

    def _state_bytes(self) -> int:
        return sum(batch.size * batch.row_bytes for batch in self.batches.values()) * self.pages.shards

    def _fits(self, job: Job, shard: int) -> bool:
        """Chooses the size of a job's state, and says whether there is room for its rows. Alone, it always runs."""
        if not self.prefiller.variants.has_room(job.variant):
            return False
        is_alone = not self._scheduler.running
        for size in self._state_sizes(job):
            job.state_size = size
            state = self._footprint.state(size, job.request.inputs.features)
            batch = self.batches.get(batch_key(job, state))
            more = row_count(len(job.sequences)) if batch is None else batch.size_with(job, shard) - batch.size
            total = self._state_bytes() + more * state.row_bytes * self.pages.shards
            if fits := not state.row_bytes or total + self.pool.size_in_bytes <= self._footprint.room:
                break
        self._limit_pool(total, is_alone)
        return fits or is_alone

    def _state_sizes(self, job: Job) -> list[StateSize]:
        """The sizes that a job's state may take, the largest first."""
        own = self._footprint.state_size(job)
        if not self._footprint.has_state or self.prefiller.weights.model.computes_empty_slots:
            return [own]
        sizes = {other.state_size for other in self._scheduler.running}
        sizes.update(map(self._footprint.state_size, self.next_jobs[: self._scheduler.batch_size]))
        sizes.update(snapshot.size for snapshot in self.pool.snapshots if snapshot.tokens[:16] == job.ids[:16])
        most = StateSize(_MOST_SPARE * own.slots, _MOST_SPARE * own.source)
        return sorted({own, *(size for size in sizes if size.holds(own) and most.holds(size))}, reverse=True)

    def _limit_pool(self, state_bytes: int, is_alone: bool) -> None:
        """The pool may grow into the room that the states leave, and for a job that runs alone into all of it."""
        usual = min(self._footprint.pages_in(self._footprint.room - state_bytes), self._footprint.usual_pool)
        self.pages.limit, self.pages.last_resort = usual, self._footprint.pool_sizes[-1] if is_alone else 0


@Program
def _one_row(state: Cache, index: jax.Array) -> Cache:
    return state.take(index)


@Program
def _resized(cache: Cache, *, shapes: tuple[tuple[int, ...], ...]) -> Cache:
    """Cuts or pads the slots of each array."""

    def resized(leaf: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        leaf = leaf[tuple(map(slice, shape))]
        return jnp.pad(leaf, [(0, size - has) for size, has in zip(shape, leaf.shape, strict=True)])

    leaves, structure = jax.tree.flatten(cache)
    return on_mesh(mesh_of(cache), jax.tree.unflatten(structure, map(resized, leaves, shapes)))
