"""The searches of jobs whose rules have one structure, as one batch with one small program for its choices."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.buckets import bucket, power_of_two
from jaxgen._core.mesh import DATA, mesh_of, replicated, shard
from jaxgen._core.programs import Program
from jaxgen._core.pytree import take_rows, where_rows
from jaxgen.decode._decoding.loop import longer_search, run_draft
from jaxgen.decode._decoding.prediction import Prediction
from jaxgen.decode._decoding.results import Generation
from jaxgen.decode._decoding.search import Search, begin, choose, committed, predicted, rank, stop, token_after
from jaxgen.decode._decoding.step import accept
from jaxgen.decode._engine.job import Job, NewTokens
from jaxgen.decode._engine.passes import Weights
from jaxgen.decode._engine.row_cache import RowCache, gathered
from jaxgen.decode._engine.scheduler import Seats
from jaxgen.decode._request.keys import keys_per_prompt
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.shapes import FIRST_STAGE, LEAST_SLOTS, ROOMY
from jaxgen.strategies._hypotheses import FinishReason, parents_of
from jaxgen.strategies._prompts import Prompts


class Report(NamedTuple):
    """What the host needs of a step. The per-token fields start where each row stood before it."""

    counts: Int[Array, "rows n 5"]  # Steps, length, whether it runs, parent, and the next step's token.
    tokens: Int[Array, "rows n new"]
    logprobs: Float[Array, "rows n new"]
    tops: tuple[Array, ...]  # With `top_logprobs`: the tokens and their log-probabilities.
    committed: tuple[Array, ...]  # Where results are ranked: the common start of those that may still win.


class Sizes(NamedTuple):
    """The slots of a search: for a prompt, for a source, and for the new tokens."""

    prompt: int
    source: int
    new: int


def sizes_of(job: Job) -> Sizes:
    """Wide where the rules allow it, so that most jobs fall into one group."""
    plan, source = job.rules.plan, 0 if job.prompt.source is None else power_of_two(job.prompt.source.shape[1], 32)
    if plan.recording.return_logits or plan.layers.returns_any:
        return Sizes(power_of_two(job.length, LEAST_SLOTS), source, bucket(job.budget))
    if not job.rules.takes_padding:
        return Sizes(power_of_two(job.length, LEAST_SLOTS), source, power_of_two(job.budget, LEAST_SLOTS))
    # A strategy that reorders moves all of its slots at each step.
    least = LEAST_SLOTS if plan.strategy.reorders else ROOMY
    return Sizes(power_of_two(job.length, 2 * ROOMY), source, min(power_of_two(job.budget, least), FIRST_STAGE))


def group_key(job: Job) -> Hashable:
    return job.rules.structure, sizes_of(job), job.key is None, job.prompt.has_vectors, job if job.is_alone else None


class Group:
    """It grows and shrinks with its jobs. A job keeps its row while it is paused.

    Args:
        first: A job whose `group_key` all the others will have.
    """

    def __init__(self, first: Job, weights: Weights) -> None:
        self.key, self.seats = group_key(first), Seats[Job](weights.compiled_sizes["search"])
        self._rules, self._sizes, self._vocab_size = first.rules, sizes_of(first), weights.model.vocab_size
        self._weight = weights.leaves[:1]  # It says which devices the search belongs on.
        self._plan, self._numbers_differ = first.rules.plan, False
        self._search: Any = None
        self._draft_cache: RowCache | None = None

    def add(self, jobs: Sequence[Job]) -> None:
        """Begins their searches."""
        index = self.seats.add(jobs)
        self._numbers_differ |= not all(self._rules.shares_numbers_with(job.rules) for job in jobs)
        self._rearrange(index)
        prompts, keys, is_new = self._prompts({self.seats.rows[job]: job for job in jobs})
        arguments = self._weight, self._plan, self._search, prompts, keys, is_new
        self._search, running, ranked = _join(*arguments, slots=self._sizes.new, vocab_size=self._vocab_size)
        running = np.asarray(running).tolist()
        for job in jobs:
            job.running, job.outputs = running[self.seats.rows[job]], ranked.shape[1]

    def add_draft_cache(self, cache: RowCache, job: Job) -> None:
        """Takes a job's cache of its draft model, which is the first row of `cache`."""
        self._draft_cache = gathered(self._draft_cache, cache, [0], [self.seats.rows[job]], self.seats.size)

    def prepare(self, jobs: Sequence[Job]) -> np.ndarray | None:
        """Makes room for the jobs' next step. It returns the guesses of their draft, if it has some."""
        if (index := self.seats.shrink()) is not None:
            self._rearrange(index)
        guesses = self._rules.guesses
        while max(min(job.steps + guesses + 1, job.budget) for job in jobs) > self._sizes.new:
            self._sizes = self._sizes._replace(new=2 * self._sizes.new)
            self._search = longer_search(self._plan, self._search, slots=self._sizes.new, vocab_size=self._vocab_size)
        if not guesses:
            return None
        if (held := self._draft_cache) is not None:
            held.make_room(max(job.slots_needed for job in jobs), guesses)
        # The other rows may be waiting for their prefill, so the draft must leave them alone.
        live = _only(self._search.live, self._mask(jobs))
        search, cache = self._search.replace(live=live), None if held is None else held.cache
        cache, guessed, worthwhile = run_draft(self._plan, search, cache, vocab_size=self._vocab_size)
        if held is not None and cache is not None:
            held.cache = cache
        return np.asarray(guessed) if worthwhile else None

    def choose(self, jobs: Sequence[Job], seen: Prediction, lanes: Sequence[list[int]], guesses: Any) -> Report:
        """Sends off the jobs' step. `lanes` has, for each job, the index of each hypothesis in `seen`."""
        rows, width = self.seats.size, jobs[0].width
        index = (in_order := np.arange(rows * width, dtype=np.int32).reshape(rows, width)).copy()
        index[[self.seats.rows[job] for job in jobs]] = lanes
        if seen.logits.shape[:2] != (rows, width) or (index != in_order).any():
            seen = _gather(seen, index)
        self._search, report = _step(self._plan, self._search, seen, guesses, self._mask(jobs))
        return report

    def absorb(self, job: Job, report: Any) -> tuple[list[int], dict[int, NewTokens]]:
        """Brings a job up to a report on the host. It returns the job's parents, and each result's new tokens."""
        row, strategy, new = self.seats.rows[job], self._plan.strategy, {}
        steps, lengths, running, parents, job.newest = report.counts[row].T.tolist()
        job.steps, job.running = steps[0], list(map(bool, running))
        for lane, length in enumerate(() if strategy.reorders else lengths):
            if count := length - len(job.tokens[lane]):
                fields = [field[row, lane, :count].tolist() for field in (report.tokens, report.logprobs, *report.tops)]
                job.tokens[lane] += fields[0]
                new[lane] = NewTokens(*fields, *[[]] * (4 - len(fields)))
            job.fed[lane] = min(job.fed[lane], job.length - 1 + length)
        if report.committed:
            tokens, logprobs, length = (field[row] for field in report.committed)
            part = slice(job.offered.get(0, 0), length)
            new = {0: NewTokens(tokens[part].tolist(), logprobs[part].tolist(), [], [])}
        return parents, new

    def stop(self, lanes: Sequence[tuple[Job, int]]) -> None:
        """Ends these hypotheses with `STOP`."""
        mask = np.zeros((self.seats.size, self._plan.strategy.width), bool)
        for job, lane in lanes:
            mask[self.seats.rows[job], lane], job.running[lane] = True, False
        self._search = _stop(self._plan, self._search, mask)

    def results(self, jobs: Sequence[Job]) -> list[Generation]:
        """What the jobs have made, on the host. A hypothesis that is still running ends with `LENGTH`."""
        ranked = _rank(self._plan.for_results, self._search.without_rules)
        fields: dict[str, Any] = {name: np.asarray(field) for name, field in vars(ranked).items() if field is not None}
        rows = (self.seats.rows[job] for job in jobs)
        return [Generation(**{name: field[row : row + 1] for name, field in fields.items()}) for row in rows]

    def _rearrange(self, index: np.ndarray | None) -> None:
        if index is not None and self._search is not None:
            self._search = _take(self._search, index)
            if self._draft_cache is not None:
                self._draft_cache.take(index)
        if self._numbers_differ:
            rules = {row: job.rules for job, row in self.seats.rows.items()}
            self._plan = self._rules.stacked(rules, self.seats.size)

    def _mask(self, jobs: Sequence[Job]) -> np.ndarray:
        mask = np.zeros(self.seats.size, bool)
        mask[[self.seats.rows[job] for job in jobs]] = True
        return mask

    def _prompts(self, jobs: dict[int, Job]) -> tuple[Prompts, np.ndarray | None, np.ndarray]:
        rows, sizes, one = self.seats.size, self._sizes, next(iter(jobs.values()))
        tokens, source = (np.zeros((rows, width), np.int32) for width in (sizes.prompt, sizes.source))
        lengths, budgets, source_lengths = np.zeros((3, rows), np.int32)
        valid, keys = np.zeros(rows, bool), np.zeros((rows, 2), np.uint32)
        for row, job in jobs.items():
            tokens[row, : job.length] = job.prompt.tokens[0]
            lengths[row], budgets[row], valid[row] = job.length, job.budget, job.prompt.valid[0]
            keys[row] = 0 if job.key is None else job.key
            if job.prompt.source is not None and job.prompt.source_mask is not None:
                source[row, : job.prompt.source.shape[1]] = job.prompt.source[0]
                source_lengths[row] = job.prompt.source_mask.sum()
        sources = (source, np.arange(sizes.source) < source_lengths[:, None]) if sizes.source else (None, None)
        fields: tuple[Any, ...] = tokens, lengths, budgets, valid, *sources
        prompts = Prompts(*fields).replace(has_vectors=one.prompt.has_vectors)
        return prompts, None if one.key is None else keys, self._mask(list(jobs.values()))


@Program
def _join(
    weight: list[Array],
    plan: Plan,
    search: Search | None,
    prompts: Prompts,
    keys: Array | None,
    is_new: Bool[Array, " rows"],
    *,
    slots: int,
    vocab_size: int,
) -> tuple[Search, Array, Array]:
    """The search with the new rows in it; which hypotheses run; and an empty array with an axis for the results."""
    prompts = prompts.replace(keys=None if keys is None else keys_per_prompt(keys, len(keys)))
    fresh = begin(plan, prompts, slots=slots, vocab_size=vocab_size)
    # This finds a transform that raises before any prompt is prefilled. The step uses the same trace.
    jax.eval_shape(choose, plan, fresh, predicted(plan, *fresh.live.lengths.shape, vocab_size=vocab_size), is_new)
    outputs = jax.eval_shape(rank, plan, fresh).lengths.shape[1]
    search = fresh if search is None else where_rows(is_new, fresh, search)
    mesh = mesh_of(weight)
    return shard(mesh, search, DATA), shard(mesh, search.live.running), jnp.zeros((0, outputs))


def _choose_for_group(
    plan: Plan, search: Search, seen: Prediction, guesses: Array | None, active: Bool[Array, " rows"]
) -> tuple[Search, Report]:
    at = search.steps[:, None, None] + jnp.arange(1 if guesses is None else guesses.shape[-1] + 1)
    search = accept(plan, search, seen, guesses, active & search.active)
    live = search.live
    steps = jnp.broadcast_to(search.steps[:, None], live.lengths.shape)
    counts = steps, live.lengths, live.running, parents_of(live), token_after(search, search.steps)[0]
    tops = (search.records[name] for name in ("top_tokens", "top_logprobs") if name in search.records)
    report = Report(
        jnp.stack(counts, axis=-1).astype(jnp.int32),
        jnp.take_along_axis(live.tokens, at, axis=2, mode="clip"),
        jnp.take_along_axis(live.logprobs, at, axis=2, mode="clip"),
        tuple(jnp.take_along_axis(record, at[..., None], axis=2, mode="clip") for record in tops),
        committed(plan, search) if plan.strategy.ranks else (),
    )
    return shard(mesh_of(seen), search, DATA), replicated(report)


_step = Program(_choose_for_group, donate=1)


@Program
def _gather(seen: Prediction, index: Int[Array, "rows n"]) -> Prediction:
    return shard(mesh_of(seen), take_rows(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), seen), index), DATA)


@Program
def _take(search: Search, index: Array) -> Search:
    return shard(mesh_of(search), jax.tree.map(lambda leaf: leaf[index], search), DATA)


@Program
def _only(live: Any, mask: Array) -> Any:
    return live.end(~mask[:, None], FinishReason.LENGTH)


@Program
def _stop(plan: Plan, search: Search, mask: Array) -> Search:
    return shard(mesh_of(search), stop(plan, search, mask, reason=FinishReason.STOP), DATA)


@Program
def _rank(plan: Plan, search: Search) -> Generation:
    return replicated(rank(plan, search))
