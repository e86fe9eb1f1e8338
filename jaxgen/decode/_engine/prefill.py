"""Prefills the jobs that have been admitted, a chunk at a time, straight into their pages."""

import collections
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.buckets import power_of_two
from jaxgen._core.mesh import DATA, mesh_of, on_mesh, replicated
from jaxgen._core.programs import Program
from jaxgen._core.sequences import common_length
from jaxgen._core.types import Tree
from jaxgen._protocols.cache import Cache, PageTable
from jaxgen._protocols.model import Model
from jaxgen.decode._engine.footprint import page_size, source_of
from jaxgen.decode._engine.images import EncodedImages, without_image_keys
from jaxgen.decode._engine.job import Job, StateSize
from jaxgen.decode._engine.pages import Page
from jaxgen.decode._engine.pool import Pool, StateSnapshot
from jaxgen.decode._engine.scheduler import Sequence
from jaxgen.decode._engine.variants import Variant, Variants, pass_key
from jaxgen.decode._engine.weights import NOTHING, Weights, split_for
from jaxgen.decode._prefilling.feed import LONG_CHUNK, cache_maker, chunk_sizes, take_rows
from jaxgen.decode._request.footprint import can_rewind

_LEAST_GAIN = 16
"""Points where prompts part get a snapshot only if they are so many tokens apart."""

Piece = tuple[Sequence, list[Page], int, int]
"""A row of a prefill: a sequence, the pages that it reads, and the positions that it feeds, from a start to an end."""


class Prefiller:
    """A sequence is ready when its cache holds all of its tokens but the last, which is the input of its first step.

    Pages are shared from admission on, and whichever sequence comes to one first fills it, so a start is read once.

    Attributes:
        jobs: Those that are being prefilled, the oldest first.
        passes: How many it has sent off.
    """

    def __init__(self, weights: Weights, pool: Pool, variants: Variants) -> None:
        self.variants, self.images = variants, EncodedImages()
        self.weights, self._pool, self.jobs, self.passes = weights, pool, dict[Job, None](), 0
        self._branches: dict[Job, list[int]] = {}

    def add(self, job: Job) -> None:
        """Takes a job that has its pages, and finds how far its prefix and the kept snapshots bring each sequence."""
        self.jobs[job] = None
        self._pool.prepare(self.weights)
        if self._pool.footprint.has_state:
            self._branches[job] = [one.cached for one in job.sequences]
            held = [one.state for other in self.jobs for one in other.sequences if one.state is not None]
            for one in job.sequences:
                one.cached = 0
                for snapshot in (*self._pool.snapshots, *held):
                    self._resume(job, one, snapshot)
        if job.request.inputs.prefix is not None:
            self._copy_prefix(job)

    def remove(self, job: Job) -> None:
        self.jobs.pop(job, None)
        self._branches.pop(job, None)
        if job.images:
            self.images.keep_only(digest for other in self.jobs for digest in other.images)

    def unready(self) -> dict[Job, list[Sequence]]:
        """The sequences that are not ready, by job."""
        self._pool.prepare(self.weights)
        found, has_state = collections.defaultdict(list), self._pool.footprint.has_state
        for job in self.jobs:
            for one in job.sequences:
                if not has_state:
                    one.fed = self._in_pages(one)
                if one.fed < len(one.tokens) - 1 or (has_state and one.state is None):
                    found[job].append(one)
        return found

    def next_jobs(self, unready: dict[Job, list[Sequence]]) -> list[Job]:
        """The jobs that the next pass may serve, in order.

        The shortest and the oldest come first in turn, so a short prompt does not wait and a long one does not starve.
        """
        jobs = [job for job in self.jobs if job in unready]
        if self.passes % 2 == 0:
            jobs.sort(key=lambda job: len(unready[job][0].tokens) - unready[job][0].fed)
        if self._pool.footprint.has_state or jobs[0].is_alone or jobs[0].images:
            return jobs[:1]
        key = pass_key(jobs[0].variant)
        return [job for job in jobs if not (job.is_alone or job.images) and pass_key(job.variant) == key]

    def feed(self, unready: dict[Job, list[Sequence]], waiting: list[Job]) -> int:
        """Sends off one pass, and returns its number of tokens."""
        job, (one, *_) = next(iter(unready.items()))
        if self._pool.footprint.has_state:
            return self._feed_with_state(job, one, waiting)
        return self._feed_one(job, one, len(one.tokens) - 1)[1] if job.images else self._feed_packed(unready)

    def _feed_packed(self, unready: dict[Job, list[Sequence]]) -> int:
        """Where every layer is paged, the rows of a pass hold consecutive pieces of any prompts."""
        by_shard: list[list[Sequence]] = [[] for _ in range(self.weights.shards)]
        for job, sequences in unready.items():
            by_shard[job.shard] += sequences
        width = page_size()
        rows = max(next(chunk_sizes(1, width * max(map(self._count_pieces, by_shard)))) // width, 1)
        table, feed = self._empty_feed(rows, width)
        variant_of = {one: job.variant for job, sequences in unready.items() for one in sequences}
        variants: list[Variant | None] = [None] * len(feed)
        for shard, sequences in enumerate(by_shard):
            pieces = (piece for one in sequences for piece in self._pieces(one, width))
            for row, piece in zip(range(shard * rows, (shard + 1) * rows), pieces, strict=False):
                self._place(piece, table[row], feed[row])
                variants[row] = variant_of[piece[0]]
        self._run(table, feed, self._pool.footprint.state(StateSize(), None).shapes, variants)
        return rows * width

    def _feed_with_state(self, job: Job, one: Sequence, waiting: Iterable[Job]) -> int:
        """One pass for a sequence that has a state, up to the next point that others may go on from."""
        if one.state is None:
            self._begin(job, one)
            return job.source_length
        marks = self._marks(job, one, waiting)
        state, width, end = self._feed_one(job, one, min(at for at in (*marks, len(one.tokens) - 1) if at > one.fed))
        one.fed, one.state = end, self.snapshot(job, one, end, state)
        one.state.is_start = end in marks
        if end in marks or (end == len(one.tokens) - 1 and self._keeps_prompt(job)):
            self._pool.keep(one.state)
        self._pool.prepare(self.weights)
        for other in self.jobs:
            for sibling in other.sequences:
                self._resume(other, sibling, one.state)
        return width

    def _feed_one(self, job: Job, one: Sequence, end: int) -> tuple[Cache, int, int]:
        """A pass for one sequence, towards `end`. It returns the state, the width of the pass, and where it ended."""
        model, (pages, limit) = self.weights.model, self._pool.pages.readable(one.pages)
        end = min(end, limit)
        width = next(chunk_sizes(1, end - one.fed))
        end = min(end, one.fed + width)
        end += self.images.ahead(model, job.images, one.tokens[end - 1])
        width = max(width, power_of_two(end - one.fed))
        width = width if model.resizable_cache else min(width, job.state_size.slots)
        table, feed = self._empty_feed(1, width)
        self._place((one, pages, one.fed, end), table[job.shard], feed[job.shard])
        images = self.images.among(model, job.images, one.tokens[one.fed : end], width)
        images = jax.tree.map(lambda field: np.broadcast_to(field, (len(feed), 1, *field.shape)), images)
        return self._run(table, feed, self.state_of(job, one), [job.variant] * len(feed), images), width, end

    def state_of(self, job: Job, one: Sequence) -> Cache:
        """A copy of a sequence's state, in the job's size."""
        if one.state is None:
            return self._pool.footprint.state(job.state_size, None).shapes  # It has no array.
        state, shards = one.state.state, self.weights.shards
        lengths = np.full((2, shards), [[one.fed], [one.expected or one.prompt_length]], np.int32)
        state = _copied(state, lengths, rewinds=one.fed < one.state.fed)
        if one.state.size.slots == job.state_size.slots:
            return state
        return _enlarged(cache_maker(self.weights.model), state, rows=shards, slots=job.state_size.slots)

    def snapshot(self, job: Job, one: Sequence, fed: int, state: Cache) -> StateSnapshot:
        row_bytes = self._pool.footprint.state(job.state_size, job.request.inputs.features).row_bytes
        return StateSnapshot(one.namespace, one.tokens[: fed + 1], fed, state, job.state_size, row_bytes)

    def warm_up(self, job: Job, others: list[StateSnapshot]) -> None:
        """Runs each shape of a pass with no token, and goes on from snapshots of the job's size and of others."""
        one, has_state = job.sequences[0], self._pool.footprint.has_state
        if has_state:
            self._begin(job, one)
        for tokens in {next(chunk_sizes(1, count)) for count in range(1, 8 * LONG_CHUNK, 16)}:
            rows, width = (1, tokens) if has_state else (max(tokens // page_size(), 1), page_size())
            width = width if self.weights.model.resizable_cache else min(width, job.state_size.slots)
            table, feed = self._empty_feed(rows, width)
            self._run(table, feed, self.state_of(job, one), [job.variant] * len(feed))
        if has_state and not self.weights.model.is_encoder_decoder:
            for snapshot in (*others, one.state):
                snapshot.fed, one.state = int(self._earliest(snapshot) == 0), snapshot  # It is rewound, if it can be.
                self.state_of(job, one)

    def _in_pages(self, one: Sequence) -> int:
        """How many of the tokens that a sequence must be prefilled with are in its pages."""
        pages, limit = self._pool.pages.readable(one.pages)
        return min(self._pool.pages.filled(pages), limit, len(one.tokens) - 1)

    def _pieces(self, one: Sequence, width: int) -> Iterable[Piece]:
        pages, limit = self._pool.pages.readable(one.pages)
        end = min(limit, len(one.tokens) - 1)
        return ((one, pages, start, min(start + width, end)) for start in range(self._in_pages(one), end, width))

    def _count_pieces(self, sequences: list[Sequence]) -> int:
        """How many rows these sequences would fill, as far as that matters to the size of a pass."""
        seen, count, size = set[Page](), 0, self._pool.pages.page_size
        for one in sequences:
            if count * page_size() > 4 * LONG_CHUNK:
                break
            pieces = list(self._pieces(one, page_size()))
            count += sum(pages[(end - 1) // size] not in seen for _, pages, _, end in pieces)
            seen.update(pieces[0][1] if pieces else ())
        return count

    def _empty_feed(self, rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        rows *= self.weights.shards
        return np.zeros((rows, self._pool.table_width), np.int32), np.full((rows, 1 + 2 * width), NOTHING, np.int32)

    def _place(self, piece: Piece, table: np.ndarray, feed: np.ndarray) -> None:
        one, pages, start, end = piece
        tokens, targets = feed[1:].reshape(2, -1)[:, : end - start]
        table[: len(pages)] = [page.index for page in pages]
        feed[0], targets[:] = start, self._pool.pages.fill(pages, start, end)
        tokens[:] = without_image_keys(one.tokens[start:end], self.weights.model.image_token_id)

    def _run(
        self, table: np.ndarray, feed: np.ndarray, state: Cache, variants: list[Variant | None], images: Tree = None
    ) -> Cache:
        self.passes += 1
        uploaded: Any = self.weights.put((feed, PageTable(table), images), DATA)  # type: ignore[arg-type]
        model = self.variants.model_for(self.weights, variants)
        return self._pool.run(self.weights, model, None, uploaded[0], None, state, *uploaded[1:])[0].state.tree

    def _begin(self, job: Job, one: Sequence) -> None:
        """Gives an empty state, with the encoded source in it, to a sequence and its siblings."""
        model, shards, features = self.weights.model, self.weights.shards, job.request.inputs.features
        ids = np.zeros(0, np.int32) if job.prompt.source is None else job.prompt.source[0, : job.source_length]
        source = source_of(np.asarray(ids), job.state_size, features, shards)
        encoded = None
        if source is not None:
            encoded = self.variants.model_for(self.weights, [job.variant] * shards).tree.encode_compiled(*source)
        state = _empty_state(
            cache_maker(model), encoded, self.weights.leaves[:1], rows=shards, slots=job.state_size.slots
        )
        for sibling in job.sequences:
            if sibling.state is None and sibling.scope == one.scope:
                sibling.state = self.snapshot(job, sibling, 0, state)

    def _copy_prefix(self, job: Job) -> None:
        """Puts the caller's prefix into the pages that lack it."""
        prefix: Any = job.request.inputs.prefix
        fed, (state, layers) = int(np.asarray(prefix._fed)[0]), split_for(self.weights.model, prefix._cache)
        for one in job.sequences[:: job.twins]:
            self._pool.write(layers, self._pool.pages.readable(one.pages)[0], fed)
            self._pool.prepare(self.weights)
            if self._pool.footprint.has_state and (one.state is None or one.fed < fed):
                rows = take_rows(state, np.zeros(self.weights.shards, np.int32))
                one.fed, one.state = fed, self.snapshot(job, one, fed, rows)
                one.state.size = job.state_size._replace(
                    slots=min(prefix.tokens.shape[1], self._pool.footprint.most_slots)
                )
            one.cached = max(one.cached, fed)

    def _resume(self, job: Job, one: Sequence, snapshot: StateSnapshot) -> None:
        """Lets a sequence go on from a snapshot, if that brings it further."""
        if one.namespace is None or snapshot.namespace != one.namespace or not job.state_size.holds(snapshot.size):
            return
        common = common_length(snapshot.tokens, one.tokens)
        length = min(common, snapshot.fed, self._in_pages(one))
        if length <= one.fed or (length < snapshot.fed and length < self._earliest(snapshot)):
            return
        # The token after a snapshot counts for the sequence that made it, as a prompt's last token does.
        prefilled = one.fed + 1 - one.cached if one.fed > one.cached else 0
        one.fed, one.state, one.cached = length, snapshot, min(common, length + 1) - prefilled
        if snapshot in self._pool.snapshots:
            self._pool.snapshots.remove(snapshot)
            self._pool.snapshots.append(snapshot)

    def _earliest(self, snapshot: StateSnapshot) -> int:
        if snapshot.earliest is None:
            try:
                snapshot.earliest = int(_rewind_limit(snapshot.state, rows=self.weights.shards))
            except TypeError:  # A recurrent state cannot go back.
                snapshot.earliest = max(snapshot.fed, 1)
        return snapshot.earliest

    def _marks(self, job: Job, one: Sequence, waiting: Iterable[Job]) -> list[int]:
        """The lengths at which other prompts part from a sequence, now or in a later turn."""
        others = (other.sequences[0] for other in (*self.jobs, *waiting) if other is not job)
        lengths = {common_length(one.tokens, other.tokens) for other in others if other.scope == one.scope}
        lengths.update(self._branches[job][:1] if one is job.sequences[0] else ())
        marks = [0]
        for length in sorted(lengths):
            if length >= marks[-1] + _LEAST_GAIN:
                marks.append(min(length, len(one.tokens) - 1))
        if job.client.turn_start is not None and self._keeps_prompt(job):
            marks.append(min(job.client.turn_start(), len(one.tokens) - 1))
        return marks

    def _keeps_prompt(self, job: Job) -> bool:
        """Whether later requests may come back to a prompt, which the state at the end of the job could not serve."""
        if not self._pool.recent or self.weights.model.is_encoder_decoder:
            return False
        return job.rules.plan.strategy.reorders or not can_rewind(self.weights.model, job.state_size.slots)


@Program
def _empty_state(model: Model, encoded: Tree, weight: list[Array], *, rows: int, slots: int) -> Cache:
    return on_mesh(mesh_of(weight), split_for(model, model.init_cache(rows, slots, encoded))[0])


@Program
def _enlarged(model: Model, state: Cache, *, rows: int, slots: int) -> Cache:
    return on_mesh(mesh_of(state), split_for(model, model.init_cache(rows, slots, None))[0].place(0, state))


@Program
def _copied(state: Cache, lengths: Array, *, rewinds: bool) -> Cache:
    """`lengths` has the tokens to keep, and then the length of the prompt."""
    state = (state.rewind(lengths[0]) if rewinds else state).expect(lengths[1])
    return on_mesh(mesh_of(state), jax.tree.map(jnp.copy, state))


@Program
def _rewind_limit(state: Cache, *, rows: int) -> Array:
    state.rewind(jnp.zeros(rows, jnp.int32))
    return replicated(state.rewind_limit().max())
