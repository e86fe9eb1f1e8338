"""The engine itself, as its clients use it: it admits jobs, runs their steps, and hands out their results."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from jaxgen._core.arguments import whole_number
from jaxgen._core.buckets import power_of_two
from jaxgen._core.programs import Program, is_tracing
from jaxgen._protocols.model import Model
from jaxgen._protocols.sites import check_prompt_count
from jaxgen.decode._decoding.results import Generation, with_key_counts
from jaxgen.decode._engine.admission import Admission, uses_store
from jaxgen.decode._engine.cohort import Cohort, Wave
from jaxgen.decode._engine.group import Group, Report, group_key
from jaxgen.decode._engine.job import Client, Job
from jaxgen.decode._engine.pages import page_size
from jaxgen.decode._engine.passes import Weights
from jaxgen.decode._engine.rules import Rules
from jaxgen.decode._engine.scheduler import Scheduler
from jaxgen.decode._engine.store import LONG_START, Store
from jaxgen.decode._prefilling.feed import LONG_CHUNK, Work
from jaxgen.decode._prefilling.prefill import prefill
from jaxgen.decode._request.footprint import can_rewind, tokens_that_fit
from jaxgen.decode._request.inputs import Batch, checked_model
from jaxgen.decode._request.keys import keys_per_prompt
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.request import forks, make_request
from jaxgen.decode._request.shapes import LEAST_SLOTS
from jaxgen.strategies._prompts import Prompts

T = TypeVar("T")

_LOOK_AHEAD = 4  # How many batches of waiting jobs are searched for shared starts.


class _Flight(NamedTuple):
    """A step that has been sent to the device."""

    cohort: Cohort
    reports: list[tuple[Group, list[Job], Report]]
    version: int


class Runner:
    """A client calls `add`, and then `dispatch` and `collect` in turn. Between the two, the device works.

    Args:
        store: One that outlives these requests, so that their results are kept too. By default only the starts that
            they share are kept, in a store of the runner's own.

    Attributes:
        finished: The jobs that have ended, for the client to take. An interruption never loses one.
        version: How often the weights had been updated before the step that was last collected.
    """

    def __init__(
        self, model: Model, batch_size: int, cache_tokens: int | None = None, store: Store | None = None
    ) -> None:
        model = checked_model(model)
        if is_tracing() or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model)):
            raise TypeError("the engine and generate_many run from Python; inside jit, use generate")
        check_prompt_count(model, None)
        self._weights, self._keeps, self._store = Weights(model), store is not None, store or Store()
        self._shelf, self._updates, self.version = self._store.shelf_for(model), 0, 0
        if cache_tokens is None:
            # A request may take all of the memory, but several together leave some for the steps.
            self._most_tokens = tokens_that_fit(self.model)
            cache_tokens = self._most_tokens * 3 // 4
        else:
            self._most_tokens = cache_tokens = whole_number("cache_tokens", cache_tokens, 1)
        self._scheduler = Scheduler[Job](whole_number("batch_size", batch_size, 1), cache_tokens)
        self._jobs: dict[Job, None] = {}
        self.finished: collections.deque[Job] = collections.deque()
        self._flight: _Flight | None = None
        self._is_mid_step = False
        self._clear_device()

    @property
    def model(self) -> Model:
        return self._weights.model

    @property
    def unfinished(self) -> int:
        return len(self._jobs)

    @property
    def running(self) -> list[Job]:
        return self._scheduler.running

    def make_job(self, plan: Plan, batch: Batch, client: Client | None = None, rules: Rules | None = None) -> Job:
        """Checks one prompt. `rules` are those of the plan, if the caller has them from an earlier request."""
        model = self.model
        with self._weights.in_use():
            request = make_request(model, plan, batch, room=self._scheduler.cache_tokens)
        if request.is_traced:
            raise TypeError("the engine and generate_many run from Python; inside jit, use generate")
        if (inputs := request.inputs).batch != 1:
            raise ValueError(f"a prompt must be one sequence of ids, got {inputs.batch} rows")
        ids = inputs.prompt.ids[0][inputs.prompt.mask[0]].tolist()
        if inputs.prefix is None and inputs.source is None:
            fields: tuple[Any, ...] = np.array([ids], np.int32), np.array([len(ids)]), None, np.ones(1, bool)
            prompt = Prompts(*fields)
        else:
            prompt = inputs.joined(model, int(inputs.known_lengths[0]))[0]  # type: ignore[index]
        budget = min(int(request.max_new_tokens[0]), int(request.max_length) - int(prompt.lengths[0]))
        key: Any = request.keys
        if key is not None:
            key = key[0] if key.shape == (1, 2) else np.asarray(_own_key(key))
        if rules is None or request.key_counts:
            rules = Rules(model, plan.with_keys(request.key_counts))
        job = Job(rules, request, client or Client(), prompt, ids, key, budget)
        self._choose_storage(job)
        if (needed := job.most_tokens(job.forks)) > self._most_tokens:
            raise ValueError(
                f"the prompt and its new tokens (max_new_tokens, max_length) may need a cache of {needed:,} tokens, "
                f"and there is room for {self._most_tokens:,} (cache_tokens, or the device's memory)"
            )
        return job

    def add(self, job: Job) -> None:
        self._jobs[job] = None
        self._scheduler.waiting.append(job)

    def cancel(self, job: Job) -> None:
        """It ends at the next `collect`, with what it has made."""
        job.is_cancelled = self._has_cancelled = True

    def checked_weights(self, model: Model) -> Weights:
        weights = Weights(checked_model(model))
        if weights.layout != self._weights.layout:
            raise ValueError(
                "update_weights takes a model with the structure, shapes and dtypes of the engine's, which has "
                f"{self._weights.maker}; this one has {weights.maker}"
            )
        return weights

    def update_weights(self, weights: Weights) -> None:
        self._store.clear()
        self._weights, self._shelf, self._updates = weights, self._store.shelf_for(weights.model), self._updates + 1

    def dispatch(self) -> None:
        """Admits what fits, prefills a chunk or so, and sends off one step for the cohort whose turn it is."""
        with self._stepping():
            self._prefill()
            for job in self._scheduler.overflow():
                self._leave_cohort(job)
            self._shelf.trim(self._scheduler.free_tokens)
            if self._cohorts and self._flight is None:
                self._cohorts.move_to_end(key := next(iter(self._cohorts)))
                self._decode(self._cohorts[key])

    def collect(self) -> None:
        """Waits for the step that was sent off, and finishes the jobs that have ended or were cancelled."""
        with self._stepping():
            flight, self._flight = self._flight, None
            self.version = self._updates if flight is None else flight.version
            if flight is not None:
                self._absorb(flight)
            if self._has_cancelled:
                self._has_cancelled, cancelled = False, [job for job in self._jobs if job.is_cancelled]
                self._finish(self._begin(cancelled))

    def completed(self, jobs: Iterator[Job], ahead: int, convert: Callable[[Job], T]) -> Iterator[T]:
        """Runs jobs from an iterator, with at most `ahead` unfinished, and yields what `convert` makes of each.

        If the iterator or a job raises, the jobs that were begun are finished first. At Ctrl-C, those that have
        finished are yielded first.
        """
        failures: list[Exception] = []

        def hand_out() -> Iterator[T]:
            while self.finished:
                if (error := self.finished[0].error) is not None:
                    failures.append(error)
                    del self.finished[0]
                    self._drop_waiting()
                    continue
                converted = convert(self.finished[0])
                del self.finished[0]  # Python raises no KeyboardInterrupt between this and the next line.
                yield converted

        try:
            while True:
                try:
                    while self.unfinished < ahead and not failures and (job := next(jobs, None)) is not None:
                        self.add(job)
                except Exception as error:
                    failures.append(error)
                if not self.unfinished:
                    break
                self.dispatch()
                self.collect()
                yield from hand_out()
        except KeyboardInterrupt:
            yield from hand_out()
            raise
        if failures:
            raise failures[0]

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        """An interruption may leave the device's arrays half updated, so after one every job starts again."""
        if self._is_mid_step:
            self._clear_device()
            self._jobs = {job: None for job in self._jobs if job not in self.finished}
            self._scheduler.running.clear()
            self._scheduler.waiting = collections.deque(self._jobs)
            for job in self._jobs:
                self._reset(job)
        self._is_mid_step = True
        with self._weights.in_use():
            yield
        self._is_mid_step = False

    def _drop_waiting(self) -> None:
        for job in [job for job in self._scheduler.waiting if job not in self._group_of and not job.is_alone]:
            self._scheduler.remove(job)
            del self._jobs[job]

    def _clear_device(self) -> None:
        self._groups: dict[Hashable, Group] = {}
        self._cohorts: collections.OrderedDict[Hashable, Cohort] = collections.OrderedDict()
        self._group_of: dict[Job, Group] = {}
        self._cohort_of: dict[Job, Cohort] = {}
        self._admission: tuple[Admission, Work[list[Wave]]] | None = None
        self._flight = None
        self._has_cancelled = True

    def _choose_storage(self, job: Job) -> None:
        """Pages for a hypothesis that is fed one token at a time and stays in its row; else rows, or a fork."""
        model, plan, request = self.model, job.rules.plan, job.request
        is_plain = model.resizable_cache and plan.draft is None and plan.guidance_scale is None
        is_plain &= not plan.layers.patterns
        # Prefilled again, a text past the switch would have its start encoded in another way.
        is_plain &= job.length + job.budget <= (model.rope_switch_length or job.length + job.budget)
        is_plain &= not (request.return_prefix and request.capacity is not None)
        start = job.length + (0 if job.prompt.source is None else job.prompt.source.shape[1])
        is_long = start >= max(LONG_START, job.budget) or request.inputs.features is not None
        is_copied = is_plain and not is_long and job.most_tokens(False) <= self._scheduler.cache_tokens
        job.forks = forks(plan.strategy, is_copied or (request.return_prefix and job.rules.draft_model is None))
        is_single = self._scheduler.batch_size == job.width == 1  # Its row never has to move or share.
        job.shared, job.page_size = 0, page_size() if is_plain and not (job.forks or is_single) else 0

    def _prefill(self) -> None:
        if self._admission is None and (admitted := self._scheduler.admit(page_size())):
            begun = self._begin(admitted)
            self._finish([job for job in begun if not any(job.running)])
            jobs = [job for job in begun if job in self._group_of]
            admission = Admission(self.model, self._shelf, jobs, self._keeps, self._blame)
            waiting = list(itertools.islice(self._scheduler.waiting, _LOOK_AHEAD * self._scheduler.batch_size))
            shared = {id(cohort.shared) for cohort in self._cohorts.values()}
            self._admission = admission, admission.prefill(waiting, len(self._scheduler.running), shared)
        if self._admission is None:
            return
        tokens, work = 0, self._admission[1]
        try:
            while tokens < LONG_CHUNK:
                tokens += next(work)
        except StopIteration as end:
            self._admission = None
            for key, waves in _by(end.value, lambda wave: wave.key).items():
                self._seat(key, waves)

    def _begin(self, jobs: Sequence[Job]) -> list[Job]:
        """Gives a search to each job that has none. It returns those that then have one."""
        for key, alike in _by((job for job in jobs if job not in self._group_of), group_key).items():
            if key not in self._groups:
                self._groups[key] = Group(alike[0], self._weights)
            self._group_of.update(dict.fromkeys(alike, group := self._groups[key]))
            with self._blaming(lambda group=group: group.seats.rows):
                group.add(alike)
        return [job for job in jobs if job in self._group_of]

    def _seat(self, key: Hashable, waves: list[Wave]) -> None:
        if key not in self._cohorts:
            self._cohorts[key] = Cohort(waves[0], self._weights, self._scheduler.cache_tokens)
        cohort = self._cohorts[key]
        self._cohort_of.update((job, cohort) for wave in waves for row in wave.seats for job, _ in row)
        with self._blaming(lambda: cohort.jobs):
            cohort.add(waves)
            for wave in waves:
                if wave.draft_cache is not None:
                    self._group_of[wave.job].add_draft_cache(wave.draft_cache, wave.job)

    def _decode(self, cohort: Cohort) -> None:
        guesses: dict[Group, Any] = {}
        for group, jobs in _by(cohort.jobs, self._group_of.__getitem__).items():
            with self._blaming(lambda group=group: group.seats.rows):
                guesses[group] = group.prepare(jobs)
        if not cohort.seats.rows:
            return
        groups = _by(cohort.jobs, self._group_of.__getitem__)
        guessed = {job: guesses[g][g.seats.rows[job]] for g in groups if guesses[g] is not None for job in groups[g]}
        may_shrink = self._admission is None
        with self._blaming(lambda: cohort.jobs):
            seen = cohort.run(self._weights, guessed, may_shrink)
            self._flight = _Flight(cohort, [], self._updates)
        for group, jobs in groups.items() if self._flight is not None else ():
            with self._blaming(lambda group=group: group.seats.rows):
                report = group.choose(jobs, seen, list(map(cohort.lanes, jobs)), guesses[group])
                self._flight.reports.append((group, jobs, report))

    def _absorb(self, flight: _Flight) -> None:
        parents: dict[Job, list[int]] = {}
        for group, jobs, report in flight.reports:
            with self._blaming(lambda group=group: group.seats.rows):
                self._absorb_group(group, jobs, jax.tree.map(np.asarray, report), parents)
        cohort = flight.cohort
        if not cohort.seats.rows:
            return
        with self._blaming(lambda: cohort.jobs):
            cohort.correct(parents)
            for job in cohort.jobs:
                if not (all(job.running) or job.forks):
                    self._release_lanes(job, [lane for lane in range(job.width) if not job.running[lane]])
        self._finish([job for job in parents if job in self._group_of and not any(job.running)])

    def _absorb_group(self, group: Group, jobs: list[Job], report: Report, parents: dict[Job, list[int]]) -> None:
        stopped: list[tuple[Job, int]] = []
        for job in jobs:
            parents[job], new = group.absorb(job, report)
            try:
                lanes = [lane for lane, tokens in new.items() if job.offer(lane, tokens)]
            except Exception as error:
                self._blame([job], error)
                continue
            # Ranked results all begin with the tokens that the listener has seen.
            lanes = list(range(job.width)) if lanes and job.rules.plan.strategy.ranks else lanes
            stopped += [(job, lane) for lane in lanes if job.running[lane]]
        if stopped:
            group.stop(stopped)

    def _release_lanes(self, job: Job, lanes: Sequence[int]) -> None:
        """Frees the rows of hypotheses that have ended, after copying out those that are to be returned or kept."""
        cohort = self._cohort_of[job]
        is_stored = self._keeps and job.shelf is self._shelf and uses_store(self.model, job)
        for lane in lanes if not (job.forks or job.shared) else ():
            ids = job.ids + job.tokens[lane]
            stores = is_stored and job.fed[lane] == len(ids) - 1 and len(ids) >= self._shelf.shortest
            stores &= not job.client.starts and not job.is_cancelled
            if (stores or job.request.return_prefix) and (job, lane) in cohort.seats.rows:
                job.prefixes[lane] = prefix = cohort.prefix(self._weights, job, lane)
                if stores:
                    self._shelf.add(ids, prefix, rewinds=can_rewind(self.model, power_of_two(len(ids), LEAST_SLOTS)))
        cohort.release(job, lanes)

    def _finish(self, jobs: Sequence[Job]) -> None:
        for group, some in _by(jobs, self._group_of.__getitem__).items():
            with self._blaming(lambda group=group: group.seats.rows):
                for job, result in zip(some, group.results(some), strict=True):
                    with self._blaming(lambda job=job: [job]):
                        if job in self._cohort_of:
                            self._release_lanes(job, range(job.width))
                        result = with_key_counts(result, job.request.key_counts)
                        self._end(job, result.replace(prefix=self._prefix_of(job, result)), None)

    def _prefix_of(self, job: Job, result: Generation) -> Prefix | None:
        if not job.request.return_prefix:
            return None
        if len(job.prefixes) == job.width and not job.rules.plan.strategy.ranks:
            return Prefix.join(job.prefixes[lane] for lane in range(job.width))
        rows = [job.ids + new for new in result.tolist()[0]]
        return prefill(self.model, rows, prefix=job.request.inputs.prefix, capacity=job.request.capacity)

    @contextlib.contextmanager
    def _blaming(self, jobs: Callable[..., Iterable[Job]]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._blame(list(jobs()), error)

    def _blame(self, jobs: list[Job], error: Exception) -> None:
        """A program has raised. If it ran for several jobs, each starts again by itself, to find whose fault it is."""
        for job in reversed(jobs):
            if len(jobs) == 1:
                self._end(job, None, error)
            else:
                self._leave(job)
                job.is_alone, self._has_cancelled = True, True
                self._reset(job)
                self._scheduler.requeue(job)

    def _reset(self, job: Job) -> None:
        job.reset()
        self._choose_storage(job)

    def _end(self, job: Job, result: Generation | None, error: Exception | None) -> None:
        job.result, job.error = result, error
        self.finished.append(job)
        del self._jobs[job]
        self._scheduler.remove(job)
        self._leave(job)
        job.prefixes = {}

    def _leave(self, job: Job) -> None:
        self._leave_cohort(job)
        if (group := self._group_of.pop(job, None)) is not None:
            group.seats.rows.pop(job, None)
            if not group.seats.rows:
                self._groups.pop(group.key, None)

    def _leave_cohort(self, job: Job) -> None:
        if self._admission is not None and job in self._admission[0].jobs:
            self._admission[0].jobs.remove(job)
        if (cohort := self._cohort_of.pop(job, None)) is not None:
            cohort.release(job, range(job.width))
            if not cohort.seats.rows and self._cohorts.get(cohort.key) is cohort:
                del self._cohorts[cohort.key]


def _by(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


@Program
def _own_key(data: Array) -> Array:
    """The data of the key that `generate` would give a lone prompt."""
    return jax.random.key_data(keys_per_prompt(data, 1))[0]
