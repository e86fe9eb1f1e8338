"""Prefills the jobs that have been admitted: what the store lacks of their starts, and then the rest, in waves."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxgen._core.buckets import power_of_two, rung
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.start import for_hypotheses, negative_prompts, prefill_draft
from jaxgen.decode._engine.cohort import Seat, Wave, pass_key
from jaxgen.decode._engine.job import Job
from jaxgen.decode._engine.row_cache import RowCache
from jaxgen.decode._engine.store import LONG_START, Shelf, can_share, shared_starts
from jaxgen.decode._prefilling.feed import LONG_CHUNK, Work, is_cheaper_by_row, padded_prompts, prefill_prompts
from jaxgen.decode._request.footprint import can_rewind
from jaxgen.decode._request.inputs import Inputs
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.shapes import LEAST_SLOTS, Demand, choose_shapes, stage_budgets
from jaxgen.decode._request.tokens import Tokens


@dataclasses.dataclass
class _Row:
    """Tokens to prefill after a prefix, for some hypotheses of a job."""

    seats: list[Seat]
    ids: list[int]
    prefix: Prefix | None

    @property
    def job(self) -> Job:
        return self.seats[0][0]


def uses_store(model: Model, job: Job) -> bool:
    request = job.request
    is_fixed = request.return_prefix and request.capacity is not None  # A kept prefix may have more slots than that.
    return request.inputs.prefix is None and not is_fixed and can_share(model, job.length)


class Admission:
    """Some jobs on their way into cohorts.

    Args:
        keeps: Whether later requests may come back to these prompts.
        blame: Is told of the jobs whose prefill has raised.

    Attributes:
        jobs: Those that are still wanted. The engine may take one out between two chunks.
    """

    def __init__(
        self, model: Model, shelf: Shelf, jobs: list[Job], keeps: bool, blame: Callable[[list[Job], Exception], None]
    ) -> None:
        self.jobs, self._model, self._shelf, self._keeps, self._blame = jobs, model, shelf, keeps, blame

    def prefill(self, waiting: Sequence[Job], running: int, shared: Collection[int]) -> Work[list[Wave]]:
        """`waiting` may share starts with these jobs. `shared` has the `id` of each prefix that a cohort holds once."""
        sharers = [job for job in (*self.jobs, *waiting) if uses_store(self._model, job)]
        starts = dict(zip(sharers, shared_starts([job.ids for job in sharers]), strict=True))
        rows: list[_Row] = []
        for job in list(self.jobs):
            rows += yield from self._attempt([job], self._rows_of(job, starts.get(job)))
        self._share(rows, running, shared)
        waves: list[Wave] = []
        for some in self._waves(rows):
            waves += yield from self._attempt([row.job for row in some], self._wave(some))
        for wave in waves:
            wave.seats[:] = [[seat for seat in row if seat[0] in self.jobs] for row in wave.seats]
        return [wave for wave in waves if any(wave.seats)]

    def _attempt(self, jobs: list[Job], work: Work[list[Any]]) -> Work[list[Any]]:
        """Does the work for as long as one of its jobs is wanted."""
        try:
            while any(job in self.jobs for job in jobs):
                yield next(work)
        except StopIteration as end:
            return end.value
        except Exception as error:
            self._blame([job for job in dict.fromkeys(jobs) if job in self.jobs], error)
        return []

    def _rows_of(self, job: Job, starts: tuple[int, ...] | None) -> Work[list[_Row]]:
        prefix, length, known = job.request.inputs.prefix, 0, 0
        if starts is not None:
            wanted = [*starts, *job.client.starts, *self._worth_keeping(job)]
            prefix, length, known = yield from self._shelf.prefill(self._model, job.ids, wanted)
        job.shelf, job.cached_tokens = self._shelf, known if job.cached_tokens is None else job.cached_tokens
        lanes = [0] if job.forks else [lane for lane in range(job.width) if job.running[lane]]
        if not job.steps:
            return [_Row([(job, lane) for lane in lanes], job.ids[length:], prefix)]
        return [_Row([(job, lane)], job.ids[length:] + job.tokens[lane], prefix) for lane in lanes]

    def _worth_keeping(self, job: Job) -> list[int]:
        """The points that a later request may come back to, if the cache of the finished job will not serve them."""
        if not self._keeps or job.length < self._shelf.shortest or job.client.starts:
            return []
        if can_rewind(self._model, power_of_two(job.length + job.budget, LEAST_SLOTS)):
            return [job.length] if job.forks else []
        turn = 0 if job.client.turn_start is None else job.client.turn_start()
        return [turn, job.length] if turn else [job.length]

    def _share(self, rows: list[_Row], running: int, shared: Collection[int]) -> None:
        """Lets jobs hold a long start once, if they are so many that a pass of their own is worth it."""
        by_prefix = collections.defaultdict(list)
        for row in rows:
            job = row.job
            is_plain = job.rules.draft_model is None and job.rules.plan.guidance_scale is None
            if row.prefix is not None and is_plain and not (job.request.return_prefix or job.steps or job.is_alone):
                by_prefix[id(row.prefix)].append(row)
        for key, some in by_prefix.items():
            fed = int(np.asarray(some[0].prefix._fed)[0])  # type: ignore[union-attr]
            some = [row for row in some if fed >= max(LONG_START, row.job.budget)]
            for row in some if key in shared or len(some) >= max(2, running / 2) else ():
                row.job.shared, row.job.page_size = fed, 0

    def _waves(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        alike: dict[Hashable, list[_Row]] = collections.defaultdict(list)
        for row in rows:
            job = row.job
            size = power_of_two(job.length + job.steps - job.shared, LONG_CHUNK)
            draft = None if job.rules.draft_model is None else job  # Its cache goes to the job's own group.
            alike[pass_key(job), id(row.prefix), job.shared, size, job.request.negative is None, draft].append(row)
        for some in alike.values():
            counts = np.array([max(len(row.ids) - (row.prefix is None), 0) for row in some])
            # Rows that stay where they are prefilled are better left to `feed`, which has the same choice.
            is_apart = some[0].job.page_size and counts.any() and is_cheaper_by_row(self._model, counts)
            yield from ([row] for row in some) if is_apart else [some]

    def _wave(self, rows: list[_Row]) -> Work[list[Wave]]:
        model, jobs, first = self._model, [row.job for row in rows], rows[0].job
        plan, request, guesses = first.rules.plan, first.request, first.rules.guesses
        inputs = Inputs(_stacked([row.ids for row in rows]), rows[0].prefix)
        if request.inputs.source is not None:
            inputs = inputs.replace(source=_stacked([_real(job.request.inputs.source) for job in jobs]))
        features = [job.request.inputs.features for job in jobs]
        inputs = inputs.replace(features=jax.tree.map(lambda *leaves: np.concatenate(leaves), *features))

        budgets = np.array([0 if job.page_size else self._first_stage(job) + guesses for job in jobs])
        new = np.array([job.longest - job.length for job in jobs]) + budgets * (not first.forks)
        capacity = request.capacity if request.return_prefix else None
        is_kept = self._keeps and len(rows) == 1 and not (first.forks or first.page_size or first.shared)
        demand = Demand("generate", False, new, first.width, first.forks, bool(first.shared), True, is_kept, capacity)
        shapes = choose_shapes(model, inputs, demand)
        prompts, fed = padded_prompts(model, inputs, shapes)
        cache = yield from prefill_prompts(model, inputs, shapes, prompts, fed)

        negatives = None if request.negative is None else _stacked([_real(job.request.negative) for job in jobs])
        negative = negative_prompts(model, plan, negatives, prompts, shapes)
        fork_slots = rung(int(budgets.max()) - guesses, LEAST_SLOTS) + guesses
        cache = yield from for_hypotheses(
            model, plan, cache, prompts, negative, shapes, fork_slots if first.forks else None
        )
        slots = fork_slots if first.forks else shapes.own or shapes.slots
        draft = yield from prefill_draft(plan, inputs, prompts, shapes, fork_slots)
        draft_cache = None if draft is None else RowCache(draft, shapes.rows, slots)
        seats, shared = [row.seats for row in rows], rows[0].prefix if first.shared else None
        return [Wave(seats, cache, shapes.rows, slots, draft_cache, shared)]

    def _first_stage(self, job: Job) -> int:
        """The part of its budget that a job in rows starts with room for."""
        if not all(model.resizable_cache for model in (self._model, job.rules.draft_model) if model is not None):
            return job.budget
        return [*stage_budgets(0 if job.forks else job.longest - job.shared, job.budget), job.budget][0]


def _real(tokens: Any) -> list[int]:
    return tokens.ids[0][tokens.mask[0]].tolist()


def _stacked(rows: Sequence[list[int]]) -> Tokens:
    lengths = np.array(list(map(len, rows)))
    ids = np.zeros((len(rows), lengths.max()), np.int32)
    for own, row in zip(ids, rows, strict=True):
        own[: len(row)] = row
    return Tokens.of_lengths(ids, lengths)  # type: ignore[arg-type]
