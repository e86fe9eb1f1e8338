"""The engine's loop, as its clients use it: it admits jobs, runs their steps, and hands out their results.

The host runs half a step ahead. It sends off the choice of tokens and the next pass, and only then reads what was
chosen. So the device never waits, and a stop that the host finds still reaches the next choice.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from jaxgen._core.arguments import is_traced, whole_number
from jaxgen._core.flat import Snapshot
from jaxgen._core.mesh import spans_hosts
from jaxgen._core.programs import Compilations, Program
from jaxgen._protocols.model import Model
from jaxgen._protocols.sites import check_prompt_count
from jaxgen.decode._decoding.results import Generation, with_key_counts
from jaxgen.decode._engine.admission import Admission
from jaxgen.decode._engine.footprint import Footprint
from jaxgen.decode._engine.group import Group, empty_result, group_key
from jaxgen.decode._engine.images import with_image_keys
from jaxgen.decode._engine.job import Client, Job, Report
from jaxgen.decode._engine.pool import KeptPool, Pool
from jaxgen.decode._engine.rules import Rules
from jaxgen.decode._engine.scheduler import Scheduler
from jaxgen.decode._engine.stamp import stamp_of
from jaxgen.decode._engine.variants import Variant, Variants
from jaxgen.decode._engine.warm_up import warm_up
from jaxgen.decode._engine.weights import Weights
from jaxgen.decode._prefilling.feed import LONG_CHUNK
from jaxgen.decode._prefilling.prefill import prefill
from jaxgen.decode._request.inputs import PromptArguments, checked_snapshot
from jaxgen.decode._request.keys import keys_per_prompt
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.prefix import Maker, Prefix
from jaxgen.decode._request.request import make_request
from jaxgen.strategies._prompts import Prompts

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class EngineStats:
    """What an engine holds now, and what it has done so far.

    Attributes:
        running: The requests that hold a cache.
        waiting: Those that do not yet, or have been preempted.
        used_tokens: The tokens in running requests' pages, and their windows and states at their real size.
        kept_tokens: Those in pages and snapshots that only wait for reuse.
        cache_tokens: The bound on the two together.
        prompt_tokens: The tokens of all prompts that have been prefilled.
        cached_tokens: Those of them that were found in the cache instead.
        generated_tokens: The new tokens of all hypotheses.
        passes: How often the model has run, for prefill too.
        preemptions: How often a request has had to give up its cache.
        compilations: How many programs the engine has compiled.
        compile_seconds: How long that took, in the background too.
    """

    running: int = 0
    waiting: int = 0
    used_tokens: int = 0
    kept_tokens: int = 0
    cache_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    passes: int = 0
    preemptions: int = 0
    compilations: int = 0
    compile_seconds: float = 0.0

    @property
    def summary(self) -> str:
        """What the engine holds now, in a few words."""
        cache = f"{self.used_tokens:,} of {self.cache_tokens:,} cache tokens in use"
        return f"{self.running} running, {self.waiting} waiting, {cache}"


class Runner:
    """A client calls `add`, and `step` until nothing is unfinished. Between two steps, the device works.

    Args:
        recent: As for `Pool`. Without it, caches are kept only while there is room to spare.
        is_lasting: As for `Weights`.
        kept: Where a session keeps its pool. It shares starts of any length.

    Attributes:
        finished: The jobs that have ended, for the client to take. An interruption never loses one.
    """

    def __init__(
        self,
        model: Model,
        batch_size: int,
        cache_tokens: int | None = None,
        *,
        recent: int = 0,
        is_lasting: bool = True,
        kept: KeptPool | None = None,
    ) -> None:
        self.weights, self._recent, self._kept = Weights(model, is_lasting), recent, kept
        model = self.model
        check_prompt_count(model, None)
        self._scheduler = Scheduler[Job](whole_number("batch_size", batch_size, 1))
        self._cache_tokens = None if cache_tokens is None else whole_number("cache_tokens", cache_tokens, 1)
        self._newest = self.weights  # Another thread may have checked new weights that the loop has yet to take.
        scheduler = self._scheduler
        self._variants = Variants(scheduler.batch_size, lambda: (job.variant for job in scheduler.running))
        self.finished: collections.deque[Job] = collections.deque()
        self._jobs: dict[Job, int] = {}  # Each has its place in the order of arrival.
        self._arrivals = itertools.count()
        self._totals, self._compilations = collections.Counter[str](), Compilations()
        self._admission: Admission = None  # type: ignore[assignment]  # An encoder's cache has no shape before a job.
        self._clear_searches()
        if kept is not None:
            kept.check(self.weights.stamps[0])
        if not model.is_encoder_decoder:
            self._make_pool(None)

    @property
    def model(self) -> Model:
        return self.weights.model

    @property
    def unfinished(self) -> int:
        return len(self._jobs)

    @property
    def running(self) -> list[Job]:
        return self._scheduler.running

    @property
    def generated_tokens(self) -> int:
        return self._totals["generated_tokens"]

    def make_job(
        self,
        plan: Plan,
        batch: PromptArguments,
        client: Client | None = None,
        rules: Rules | None = None,
        model: Model | None = None,
    ) -> Job:
        """Checks one prompt. `rules` are those of the plan, if the caller has them from an earlier request."""
        given = self.weights if model is None else checked_snapshot(model)
        variant, model = None if model is None else self._variant_of(given), given.tree
        with given.in_use(), self._compilations.counting():
            room = self._cache_tokens if self._admission is None else self._admission.pool.footprint.cache_tokens
            request = make_request(model, plan, batch, room=room or 0)
            if request.is_traced:
                raise TypeError("the engine and generate_many run from Python; inside jit, use generate")
            if (inputs := request.inputs).batch != 1:
                raise ValueError(f"a prompt must be one sequence of ids, got {inputs.batch} rows")
            length = int(inputs.known_lengths[0])  # type: ignore[index]
            if inputs.prefix is None and inputs.source is None:
                ids = inputs.prompt.ids[inputs.prompt.mask][None].astype(np.int32)
                prompt = Prompts(ids, np.array([length], np.int32), None, np.ones(1, bool))  # type: ignore[arg-type]
            else:
                prompt = inputs.joined(model, length)[0]
            budget = min(int(request.max_new_tokens[0]), int(request.max_length) - length)
            key: Any = request.keys
            if key is not None:
                key = key[0] if key.shape == (1, 2) else np.asarray(_own_key(key))
            if rules is None or request.key_counts:
                rules = Rules(model, plan.with_keys(request.key_counts))
            shared_length = 0 if model.is_encoder_decoder else model.rope_switch_length or math.inf
            start = length - int(inputs.prompt.mask.sum())
            tokens = with_image_keys(prompt.tokens[0].tolist(), start, inputs.images, model.image_token_id)
            job = Job(rules, request, client or Client(), prompt, key, budget, shared_length, tokens, variant)
            if self._admission is None:
                self._make_pool(inputs.features)
            self._admission.pool.footprint.require_room(job)
        return job

    def _variant_of(self, given: Snapshot[Model]) -> Variant | None:
        if is_traced(given.leaves) and not spans_hosts(given.leaves):
            raise TypeError("the engine and generate_many run from Python; inside jit, use generate")
        check_prompt_count(given.tree, None)
        known, stamp = self._newest.variants, stamp_of(given.flat)
        with self._compilations.counting():
            if (variant := known.get(stamp) or Variant.of(given, self._newest)) is not None:
                known[stamp] = variant
        return variant

    def add(self, job: Job) -> None:
        self._variants.expect(job.variant)
        self._jobs[job], job.version = next(self._arrivals), self._scheduler.version
        self._scheduler.waiting.append(job)

    def cancel(self, job: Job) -> None:
        """It ends in the next step, with what it has made."""
        job.is_cancelled = self._has_cancelled = True

    def checked_weights(self, model: Model) -> Weights:
        weights = Weights(model)
        if weights.layout != self.weights.layout:
            raise ValueError(
                "update_weights takes a model with the structure, shapes and dtypes of the engine's, which has "
                f"{self.weights.maker}; this one has {weights.maker}"
            )
        self._newest = weights
        return weights

    def update_weights(self, weights: Weights) -> None:
        self.weights, self._scheduler.version = weights, self._scheduler.version + 1
        self._variants.forget_models()
        if (admission := self._admission) is not None:
            with self._changing():
                self._scheduler.forget_pages(admission.pages)
                admission.prefiller.weights, admission.pool.snapshots = weights, []
                admission.prefiller.images.keep_only(())
                for group in self._groups.values():
                    group.weights = weights
                if not self.running:  # The memory is left to the trainer until the next request.
                    admission.pool.free_arrays()

    def warm_up(self, make_job: Callable[[int], Job]) -> None:
        """`make_job` gives a request of the kind to compile for, with a prompt of so many tokens."""
        make_job(1)
        with self._changing(), self.weights.in_use(), self._compilations.counting(keeps=True):
            warm_up(self.weights, self._admission.pool, self._variants, self._scheduler.batch_size, make_job)
            self._variants.free_unused(job.variant for job in self._jobs)

    def stats(self) -> EngineStats:
        """Any thread may call it."""
        counts = {"running": len(self.running), "waiting": len(self._scheduler.waiting), **self._totals.copy()}
        stats = EngineStats(**counts, compilations=self._compilations.count, compile_seconds=self._compilations.seconds)
        if (admission := self._admission) is None:
            return dataclasses.replace(stats, cache_tokens=self._cache_tokens or 0)
        footprint = admission.pool.footprint
        used, kept = (
            round(size / footprint.token_bytes) for size in (admission.used_bytes(), admission.pool.kept_bytes)
        )
        return dataclasses.replace(stats, used_tokens=used, kept_tokens=kept, cache_tokens=footprint.cache_tokens)

    def step(self) -> None:
        """Chooses tokens from the last pass, admits what fits, prefills a chunk or so, and sends off the next pass."""
        if not self._jobs:
            return
        with self._admission.pool.lock, self.weights.in_use(), self._compilations.counting():
            if not (self._groups or self._ranked) and self._admission.pool.crowds_out(next(iter(self._jobs))):
                self._admission.pool.clear()
            with self._changing():
                self._read()  # There is something to read only after an interruption.
                self._choose()
                self._drop_cancelled(self._scheduler.waiting)
                self._admit()
                self._prefill()
                self._decode()
            self._wait()  # Most interruptions come here, where they do no harm.
            with self._changing():
                self._read()
                self._drop_cancelled(self._jobs)
                self._has_cancelled = False
                if not any(job.is_ahead for job in self.running):
                    self._read()
                self._admission.limit_pool()
                self._variants.free_unused(job.variant for job in self._jobs)

    def close(self) -> None:
        """Drops the jobs that are left, so that their pages go back to a session's pool."""
        if self._jobs and self._kept is not None:
            with self._admission.pool.lock, self._changing():
                for job in list(self._jobs):
                    self._leave(job)
                self._jobs.clear()

    def completed(
        self,
        jobs: Iterator[Job],
        ahead: int,
        convert: Callable[[Job], T],
        after_step: Callable[[], None] = lambda: None,
    ) -> Iterator[T]:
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
                    for job in [job for job in self._scheduler.waiting if not (job.steps or job.is_alone)]:
                        self._leave(job)
                        del self._jobs[job]
                    continue
                converted = convert(self.finished[0])
                del self.finished[0]  # Python raises no KeyboardInterrupt between this and the next line.
                yield converted

        try:
            while True:
                try:
                    while self.unfinished - len(self._ranked) < ahead and not failures and (job := next(jobs, None)):
                        self.add(job)
                except Exception as error:
                    failures.append(error)
                if not self.unfinished:
                    break
                self.step()
                yield from hand_out()
                after_step()
        except KeyboardInterrupt:
            yield from hand_out()
            raise
        finally:
            self.close()
        if failures:
            raise failures[0]

    # The stages of a step.

    def _choose(self) -> None:
        for batch in list(self._admission.batches.values()):
            jobs = [job for job in batch.decoding if job.is_ahead]
            for group, some in _by(jobs, self._group_of.__getitem__).items():
                with self._blaming(group.slots):
                    group.fit()
                    self._reports.append((group, {job: group.slots[job] for job in some}, group.choose(some, batch)))
                    for job in some:
                        job.is_ahead, job.version = False, self._version_of_pass
            if any(job.width > 1 and job.sequences[0].is_beam for job in batch.decoding.keys() & jobs):
                batch.follow(self._admission.pool)
            batch.seen = None

    def _admit(self) -> None:
        admitted = list(self._admission.admit())
        for key, alike in _by((job for job in admitted if job not in self._group_of), group_key).items():
            if key not in self._groups:
                self._groups[key] = Group(alike[0], self.weights)
            self._group_of.update(dict.fromkeys(alike, group := self._groups[key]))
            with self._blaming(group.slots, alike):
                group.add(alike)
        for job in admitted:
            if job in self._admission.batch_of:
                with self._blaming([job]):
                    self._admission.prefiller.add(job)
                    if not (job.budget or job.request.return_prefix):
                        self._finish(job)

    def _prefill(self) -> None:
        prefiller, tokens = self._admission.prefiller, 0
        while prefiller.jobs:
            unready = prefiller.unready()
            for job in [job for job in prefiller.jobs if job not in unready]:
                with self._blaming([job]):
                    self._start(job)
            if tokens >= LONG_CHUNK or not prefiller.jobs:
                return
            passes = prefiller.passes
            with self._blaming(jobs := prefiller.next_jobs(unready)):
                tokens += prefiller.feed({job: unready[job] for job in jobs}, self._admission.next_jobs)
            self._totals["passes"] += prefiller.passes - passes

    def _start(self, job: Job) -> None:
        self._admission.start(job)
        if job.cached_tokens is None:
            job.cached_tokens = job.sequences[0].cached
            self._totals.update(prompt_tokens=job.length + job.source_length, cached_tokens=job.cached_tokens)
        if not job.budget:
            self._end_lanes(job, range(job.width))

    def _decode(self) -> None:
        if not (admission := self._admission).batches:
            return
        for batch in admission.batches.values():
            batch.shrink(self.weights)
        decoding = self._decoding()
        has_room = all(map(admission.reserve, decoding))
        if not has_room or any(batch.needs_report(admission.pool) for batch in admission.batches.values()):
            self._read()
            self._make_room()
            decoding = self._decoding()
        self._admission.pool.prepare(self.weights)
        for batch, jobs in _by(decoding, self._admission.batch_of.__getitem__).items():
            guesses: dict[Job, np.ndarray] = {}
            if batch.guesses:
                for group, some in _by(jobs, self._group_of.__getitem__).items():
                    with self._blaming(group.slots):
                        guesses |= group.guess(some)
            if jobs := [job for job in jobs if job in self._admission.batch_of]:
                with self._blaming(jobs):
                    model = self._variants.model_for(self.weights, batch.variants(jobs))
                    batch.run(self.weights, model, self._admission.pool, jobs, guesses)
                    self._totals["passes"] += 1
        self._version_of_pass = self._scheduler.version

    def _decoding(self) -> list[Job]:
        """The jobs whose budget calls for another pass, as far as the host knows."""
        jobs = (job for batch in self._admission.batches.values() for job in batch.decoding)
        return [job for job in jobs if job.sequences[0].fed < job.sequences[0].end]

    def _make_room(self) -> None:
        """Preempts the newest jobs until the others have the pages for their next pass."""
        while job := next((job for job in self._decoding() if not self._admission.reserve(job)), None):
            if not self._admission.has_outgrown(job):
                job = next(other for other in reversed(self.running) if other.shard == job.shard)
                self._totals["preemptions"] += 1
            self._admission.release(job, job.sequences, keeps_pages=True, keeps_state=True)
            self._admission.remove(job)
            self._admission.prepare_new_rotation(job)
            self._scheduler.requeue(job)
            self._admission.limit_pool()

    def _wait(self) -> None:
        with contextlib.suppress(Exception):  # `_read` finds whose fault it is.
            jax.block_until_ready([report.counts for _, _, report in self._reports])

    def _read(self) -> None:
        """Waits for the reports and the results that have been sent off, and brings their jobs up to date."""
        ranked = {job: self._ranked[job] for job in sorted(self._ranked, key=self._jobs.__getitem__)}
        self._ranked.clear()
        for job, result in ranked.items():
            with self._blaming([job]):
                result = with_key_counts(jax.tree.map(np.asarray, result), job.request.key_counts)
                self._end(job, result.replace(prefix=self._prefix_of(job, result)), None)
        while self._reports:
            group, slots, report = self._reports.pop(0)
            with self._blaming(group.slots):
                for job, news in zip(slots, report.of_slots(list(slots.values())), strict=True):
                    if job in self._admission.batch_of and self._group_of.get(job) is group:
                        self._absorb(job, news)

    def _absorb(self, job: Job, report: Report) -> None:
        """Adds a step's tokens to a job's sequences, passes them to its listener, and ends what has ended."""
        if job.sequences[0].is_beam:
            self._follow_parents(job, report)
        news, ended, count = job.absorb(report)
        self._totals["generated_tokens"] += count
        try:
            stopped = [lane for lane, new in news if job.offer(lane, new)]
        except Exception as error:
            return self._blame([job], error)
        if stopped:
            # Ranked results all begin with the tokens that the listener has seen.
            lanes = {one.lane for one in job.sequences} if report.committed else set(stopped)
            if stopped := sorted(lanes.difference(ended)):
                self._group_of[job].stop(job, stopped)
        if ended or stopped:
            self._end_lanes(job, ended + stopped)

    def _follow_parents(self, job: Job, report: Report) -> None:
        parents = [parent for _, _, parent, _ in report.counts]
        if parents != list(range(job.width)):
            for twin in range(job.twins):
                self._scheduler.follow(self._admission.pages, job.sequences[twin :: job.twins], parents)

    # How a job ends.

    def _end_lanes(self, job: Job, lanes: Iterable[int]) -> None:
        """Frees the caches of hypotheses that have ended, after copying out those that are to be returned."""
        lanes, admission = set(lanes), self._admission
        ended = [one for one in job.sequences if one.lane in lanes]
        is_decoding = job in admission.batch_of and job in admission.batch_of[job].decoding
        if job.request.return_prefix and is_decoding and not job.rules.plan.strategy.ranks:
            whole = (one for one in ended[:: job.twins] if one.fed == len(one.tokens) - 1)
            job.prefixes |= {one.lane: admission.prefix_of(job, one) for one in whole}
        keeps_state = bool(self._recent) and not (job.is_cancelled or self.model.is_encoder_decoder)
        admission.release(job, ended, keeps_pages=True, keeps_state=keeps_state)
        job.sequences = [one for one in job.sequences if one.lane not in lanes]
        if not job.sequences:
            self._finish(job)

    def _finish(self, job: Job) -> None:
        """Sends off the ranking of a job's results. They are read later, so as not to wait for the pass before them."""
        group = self._group_of.get(job)
        self._ranked[job] = empty_result(job, self.weights) if group is None else group.result(job)
        self._leave(job)

    def _drop_cancelled(self, jobs: Iterable[Job]) -> None:
        if self._has_cancelled:
            for job in [job for job in jobs if job.is_cancelled and job not in self._ranked]:
                with self._blaming([job]):
                    self._end_lanes(job, range(job.width))

    def _prefix_of(self, job: Job, result: Generation) -> Prefix | None:
        if not job.request.return_prefix:
            return None
        if len(job.prefixes) == job.width:
            prefix = Prefix.join(job.prefixes[lane] for lane in range(job.width))
        else:
            given, start = job.request.inputs.prompt, job.request.inputs.prefix
            model = self.model if job.variant is None else job.variant.alone(self.model)
            start, ids = start and start.replace(_maker=Maker.of(model)), given.ids[given.mask].tolist()
            if job.images:
                start, ids = prefill(model, [ids], prefix=start, images=job.request.inputs.images), []
            rows = [ids + new for new in result.tolist()[0]]
            prefix = prefill(model, rows, prefix=start, capacity=job.request.capacity, images={})
        return prefix if job.variant is None else prefix.replace(_maker=job.variant.maker)

    def _end(self, job: Job, result: Generation | None, error: Exception | None) -> None:
        job.result, job.error, job.prefixes = result, error, {}
        self.finished.append(job)
        del self._jobs[job]
        self._admission.pages.clock += 1

    def _leave(self, job: Job) -> None:
        """Takes a job's cache and its search away."""
        self._admission.release(job, job.sequences, keeps_pages=False, keeps_state=False)
        self._admission.remove(job)
        self._scheduler.remove(job)
        if (group := self._group_of.pop(job, None)) is not None:
            group.slots.pop(job, None)
            if not group.slots:
                self._groups.pop(group.key, None)

    # Faults and interruptions.

    @contextlib.contextmanager
    def _blaming(self, *suspects: Iterable[Job]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._blame(list(dict.fromkeys(job for jobs in suspects for job in jobs)), error)

    def _blame(self, jobs: list[Job], error: Exception) -> None:
        """A program has raised. If it ran for several jobs, each starts again by itself, to find whose fault it is."""
        for job in reversed(jobs):
            self._ranked.pop(job, None)
            self._leave(job)
            if len(jobs) == 1 or job.is_alone:
                self._end(job, None, error)
            else:
                job.is_alone = self._has_cancelled = True
                job.restart()
                self._scheduler.requeue(job)
        try:
            jax.block_until_ready([self._admission.pool.layers, *(b.arrays for b in self._admission.batches.values())])
        except Exception:  # The program has taken arrays of other jobs with it.
            raise _CacheLost from None

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """An interruption may leave the pool half updated, so after one every job starts again."""
        pool = self._admission.pool
        if pool.is_changing:
            pool.clear()
        if pool.pages is not self._admission.pages:
            self._clear_searches()
            self._jobs = {job: place for job, place in self._jobs.items() if job not in self.finished}
            self._scheduler.running, self._scheduler.waiting = [], collections.deque(self._jobs)
            for job in self._jobs:
                job.restart()
            self._admission = Admission(self.weights, pool, self._scheduler, self._variants)
        pool.is_changing = True
        with contextlib.suppress(_CacheLost):
            yield
            pool.is_changing = False

    def _clear_searches(self) -> None:
        self._groups: dict[Hashable, Group] = {}
        self._group_of: dict[Job, Group] = {}
        self._reports: list[tuple[Group, dict[Job, int], Report]] = []
        self._ranked: dict[Job, Generation] = {}
        self._has_cancelled, self._version_of_pass = True, self._scheduler.version

    def _make_pool(self, features: Any) -> None:
        pool = None if self._kept is None else self._kept.pool
        if pool is None:
            with self.weights.in_use():
                footprint = Footprint(self.weights, self._scheduler.batch_size, self._cache_tokens, features)
            pool = Pool(footprint, self._recent, shortest=16 if self._kept is None else 1)
        if self._kept is not None:
            self._kept.pool = pool
        self._admission = Admission(self.weights, pool, self._scheduler, self._variants)


class _CacheLost(BaseException):
    """Ends a step whose arrays are gone. It passes the handlers that blame a job."""


def _by(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


@Program
def _own_key(data: Array) -> Array:
    """The data of the key that `generate` would give a lone prompt."""
    return jax.random.key_data(keys_per_prompt(data, 1))[0]
