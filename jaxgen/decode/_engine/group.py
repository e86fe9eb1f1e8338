"""The searches of jobs whose rules have one structure, as one batch with one small program for its choices."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxgen._core.buckets import power_of_two
from jaxgen._core.mesh import DATA, mesh_of, on_mesh, replicated, shard
from jaxgen._core.programs import Program
from jaxgen._core.pytree import place_rows, take_rows
from jaxgen.decode._decoding.loop import run_draft
from jaxgen.decode._decoding.prediction import Prediction
from jaxgen.decode._decoding.results import Generation
from jaxgen.decode._decoding.search import Search, begin, choose, committed, predicted, rank, stop, token_after
from jaxgen.decode._decoding.start import grown, prefill_draft
from jaxgen.decode._decoding.step import accept
from jaxgen.decode._engine.batch import Batch, RowCount
from jaxgen.decode._engine.footprint import row_count
from jaxgen.decode._engine.job import Job, Report
from jaxgen.decode._engine.weights import NOTHING, Weights
from jaxgen.decode._request.keys import keys_per_prompt
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.shapes import FIRST_STAGE, Shapes
from jaxgen.strategies._hypotheses import FinishReason, parents_of
from jaxgen.strategies._prompts import Prompts

_CHEAP_PROMPT = 4096
"""A search that is wider than this narrows again as soon as it can."""


class Sizes(NamedTuple):
    """The room in a search: for a prompt, for a source, and for the new tokens."""

    prompt: int
    source: int
    new: int


def wide(size: int, least: int) -> int:
    """`least` times a power of four. There are few such sizes, and each is compiled."""
    return least if size <= least else wide(size, 4 * least)


def sizes_for(job: Job, length: int, source: int, budget: int) -> Sizes:
    """The sizes at which a search starts, for this job's rules and these lengths."""
    rules, plan = job.rules, job.rules.plan
    prompt, source = wide(length, 1024 if rules.is_roomy else 64), source and wide(source, 64)
    if plan.recording.return_logits or plan.layers.returns_any:  # Each position takes much memory.
        return Sizes(prompt, source, power_of_two(budget, 16))
    # A strategy that reorders moves all of its slots at each step.
    least = 256 if rules.is_roomy and not plan.strategy.reorders else 64
    can_grow = rules.can_resize and (rules.draft_model is None or rules.draft_model.resizable_cache)
    return Sizes(prompt, source, wide(min(budget, FIRST_STAGE) if can_grow else budget, least))


def sizes_of(job: Job) -> Sizes:
    return sizes_for(job, job.length, job.source_length, job.budget)


def group_key(job: Job) -> Hashable:
    sizes = None if job.rules.can_resize and job.rules.draft_model is None else sizes_of(job)
    return job.rules.structure, sizes, job.key is None, job.prompt.has_vectors, job if job.is_alone else None


class Group:
    """It grows and shrinks with its jobs. A job keeps its slot while it is preempted.

    Args:
        first: A job whose `group_key` all the others will have.
    """

    def __init__(self, first: Job, weights: Weights) -> None:
        self.key, self.slots, self.weights = group_key(first), dict[Job, int](), weights
        self._rules, self._plan, self._numbers_differ = first.rules, first.rules.plan, False
        self._rows_each = first.width * first.twins
        self._count, self.size, self.sizes = RowCount(weights), 0, sizes_of(first)
        self._search: Any = None
        self._draft_cache: Any = None
        self._index: tuple[bytes, Any] = b"", None

    def add(self, jobs: list[Job], sizes: Sizes | None = None, room_for: int = 0) -> None:
        """Begins their searches. `warm_up` sets the sizes and the number of slots itself."""
        is_new, count = not self.slots, max(len(self.slots) + len(jobs), room_for)
        size = self._count.grown(count * self._rows_each) // self._rows_each
        self.resize(size, sizes or Sizes(*map(max, self.sizes, *map(sizes_of, jobs))), jobs[0])
        for job, slot in zip(jobs, sorted(set(range(size)) - set(self.slots.values())), strict=False):
            self.slots[job] = slot
            if size > 1:
                self._search = _place(self._search, np.int32(slot), self._begun(job))
            if self._rules.draft_model is not None:
                self._add_draft_cache(job)
            self._numbers_differ |= not self._rules.shares_numbers_with(job.rules)
        if size == 1:
            self._search = self._begun(jobs[0])
        self.stack_numbers(self._numbers_differ)
        if is_new:  # This finds a transform that raises before any prompt is prefilled. The step uses the same trace.
            seen = predicted(self._plan, size, jobs[0].width, vocab_size=self.weights.model.vocab_size)
            _check_choice.trace(self._plan, self._search, seen, np.ones(size, bool))

    def stack_numbers(self, differ: bool) -> None:
        """Gives each slot the numbers of its own job's rules, if those differ."""
        by_slot = {slot: job.rules for job, slot in self.slots.items()}
        self._plan = self._rules.stacked(by_slot, self.size) if differ else self._rules.plan

    def fit(self) -> None:
        """Called once a step. Drops the slots that have long been free, and makes room for the next tokens."""
        size = self._count.fitted(len(self.slots) * self._rows_each, self.weights) // self._rows_each
        sizes = self.sizes
        while any(min(job.steps + self._rules.guesses + 2, job.budget) > sizes.new for job in self.slots):
            sizes = sizes._replace(new=4 * sizes.new)
        if sizes.prompt > _CHEAP_PROMPT:
            sizes = sizes._replace(prompt=max(_CHEAP_PROMPT, *(sizes_of(job).prompt for job in self.slots)))
        if (size, sizes) != (self.size, self.sizes):
            self.resize(size, sizes, next(iter(self.slots)))
            self.stack_numbers(self._numbers_differ)

    def resize(self, size: int, sizes: Sizes, filler: Job) -> None:
        """Packs the searches on the host, since a program for each pair of sizes would be too many to compile.

        What is added to a search is as it would be at its start. Free slots hold the start of `filler`'s.
        """
        if (size, sizes) == (self.size, self.sizes):
            return
        before, self.size, self.sizes = self.sizes, size, sizes
        if size == 1 and not self.slots:
            return
        like = self._begun(filler)
        rows = [leaf.repeat(size, axis=0) for leaf in _on_host(like)]
        old, index = _on_host(self._search), np.resize(np.array([*self.slots.values()] or [0], np.int32), size)
        for slot, (job, was) in enumerate(self.slots.items()):
            fresh = _on_host(self._begun(job)) if sizes != before else [None] * len(rows)
            for leaf, start, held in zip(rows, fresh, old, strict=True):
                leaf[slot] = leaf[slot] if start is None else start[0]
                both: Any = tuple(map(slice, map(min, leaf.shape[1:], held.shape[1:])))
                leaf[(slot, *both)] = held[(was, *both)]
            self.slots[job] = slot
        self._search = _like(like, self.weights.put(rows))
        if self._draft_cache is not None:
            self._draft_cache = _take_drafts(self._draft_cache, index)
        if self._draft_cache is not None and sizes.new > before.new:
            self._draft_cache = grown(self._draft_cache, slots=sizes.new - before.new, guesses=self._rules.guesses)

    def guess(self, jobs: list[Job]) -> dict[Job, np.ndarray]:
        """The guesses of the jobs' draft, if it has any that are worth checking."""
        mask = np.zeros(self.size, bool)
        mask[[self.slots[job] for job in jobs]] = True
        # The other jobs may be waiting for their prefill, so the draft must leave them alone.
        search = self._search.replace(live=_only(self._search.live, mask))
        vocab_size = self.weights.model.vocab_size
        self._draft_cache, guesses, worthwhile = run_draft(self._plan, search, self._draft_cache, vocab_size=vocab_size)
        return {job: np.asarray(guesses)[self.slots[job]] for job in jobs} if worthwhile else {}

    def choose(self, jobs: list[Job], batch: Batch) -> Report:
        """Sends off the choice of the jobs' tokens from the batch's last pass, and leaves them in `batch.chosen`."""
        width, seen = self._rules.plan.strategy.width, batch.seen
        twins, rows = self._rows_each // width, [NOTHING] * (self.size * self._rows_each)
        for job in jobs:
            first = self.slots[job] * self._rows_each
            for at, one in enumerate(job.sequences):
                rows[first + one.lane * twins + at % twins] = batch.rows[one]
        sources = rows
        # So that the program that chooses does not depend on the size of the batch.
        if len(seen.logits) != (usual := row_count(-(-len(rows) // self.weights.shards)) * self.weights.shards):
            seen, sources = _gather(seen, np.resize(np.array(rows, np.int32), usual)), list(range(len(rows)))
        index = np.array([sources, rows], np.int32).reshape(2, self.size, width, twins)
        if index.tobytes() != self._index[0] or index.shape != self._index[1].shape:
            self._index = index.tobytes(), self.weights.put(index)
        guessed = None
        if seen.logits.shape[2] > 1:
            guessed = np.full((self.size, width, self._rules.guesses), NOTHING, np.int32)
            for job in batch.guessed.keys() & jobs:
                guessed[self.slots[job]] = batch.guessed[job]
        self._search, batch.chosen, report = _step(
            self._plan, self._search, seen, self._index[1], guessed, batch.chosen
        )
        return report

    def stop(self, job: Job, lanes: list[int]) -> None:
        """Ends these hypotheses with `STOP`."""
        mask = np.zeros((self.size, job.width), bool)
        mask[self.slots[job], lanes] = True
        stopped = _stop(self._plan.for_results, _for_results(self._search), mask)
        self._search = self._search.replace(live=stopped.live, strategy_state=stopped.strategy_state)

    def result(self, job: Job) -> Generation:
        """Sends off the ranking of what a job has made. A hypothesis that is still running ends with `LENGTH`."""
        return _rank(job.rules.plan.for_results, _for_results(self._search), np.int32(self.slots[job]))

    def _begun(self, job: Job) -> Search:
        arguments, static = _beginning(job, self.sizes, self.weights)
        return _begin(*arguments, **static)

    def _add_draft_cache(self, job: Job) -> None:
        sizes, guesses = self.sizes, self._rules.guesses
        shapes = Shapes(1, sizes.prompt + (sizes.new + guesses) * (job.width == 1), source=sizes.source)
        inputs = job.request.inputs
        cache = prefill_draft(job.rules.plan, inputs, job.prompt, shapes, sizes.new + guesses)
        if self._draft_cache is None:
            self._draft_cache = _take_drafts(cache, np.zeros(self.size, np.int32))
        self._draft_cache = _place_draft(self._draft_cache, np.int32(self.slots[job]), cache)


def result_shapes(job: Job, weights: Weights) -> Generation:
    arguments, static = _beginning(job, sizes_of(job), weights)
    return _rank.trace(job.rules.plan.for_results, _for_results(_begin.trace(*arguments, **static)), np.int32(0))


def empty_result(job: Job, weights: Weights) -> Generation:
    """The result of a job that is cancelled before its search has begun. It compiles nothing."""
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), result_shapes(job, weights))
    filled = {"tokens": job.rules.plan.pad_token_id, "perplexity": 1, "finish_reason": FinishReason.LENGTH}
    return zeros.replace(**{name: np.full_like(getattr(zeros, name), value) for name, value in filled.items()})


def _beginning(job: Job, sizes: Sizes, weights: Weights) -> tuple[tuple[Any, ...], dict[str, int]]:
    """The arguments of `_begin`."""

    def padded(row: Any, width: int) -> np.ndarray | None:
        return None if row is None else np.hstack([row, np.zeros((1, width), row.dtype)])[:, :width]

    prompt = job.prompt.replace(
        tokens=padded(job.prompt.tokens, sizes.prompt),
        budgets=np.array([job.budget], np.int32),
        source=padded(job.prompt.source, sizes.source),
        source_mask=padded(job.prompt.source_mask, sizes.source),
    )
    return (weights.anchor, job.rules.plan, prompt, job.key), {"slots": sizes.new, "vocab": weights.model.vocab_size}


def _for_results(search: Search) -> Search:
    """Without what stopping and ranking do not use, so that they compile for fewer sizes."""
    return search.replace(prompts=None, transform_state=None)


def _is_key(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _on_host(search: Search | None) -> list[np.ndarray]:
    return [np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf) for leaf in jax.tree.leaves(search)]


def _like(search: Search, leaves: list[Any]) -> Search:
    """The inverse of `_on_host`, for arrays that are on the device again."""
    each = iter(leaves)
    return jax.tree.map(
        lambda old: jax.random.wrap_key_data(next(each), impl=jax.random.key_impl(old)) if _is_key(old) else next(each),
        search,
    )


@Program
def _begin(anchor: Array, plan: Plan, prompt: Prompts, key: Array | None, *, slots: int, vocab: int) -> Search:
    """One job's search, on the devices that `anchor` is on."""
    prompt = prompt.replace(keys=None if key is None else keys_per_prompt(key[None], 1))
    search = begin(plan, prompt, slots=slots, vocab_size=vocab)
    return shard(mesh_of(anchor), search.replace(steps=search.steps + anchor))


def _choose_for_group(
    plan: Plan,
    search: Search,
    seen: Prediction,
    index: Int[Array, "2 slots n twins"],
    guesses: Array | None,
    chosen: Int[Array, "2 many"],
) -> tuple[Search, Array, Report]:
    """`index` has where each sequence is in `seen`, and then its row in the batch, or `NOTHING` if it has none."""
    mesh, (sources, rows) = mesh_of(seen), index
    seen = take_rows(jax.tree.map(lambda field: field[:, 0], seen), sources)
    negative = seen.logits[:, :, 1] if rows.shape[2] > 1 else None
    seen = shard(mesh, jax.tree.map(lambda field: field[:, :, 0], seen).replace(negative=negative), DATA)
    at = search.steps[:, None, None] + jnp.arange(1 if guesses is None else guesses.shape[-1] + 1)
    search = accept(plan, search, seen, guesses, (rows >= 0).any(axis=(1, 2)) & search.active)

    live, parents, newest = search.live, parents_of(search.live), token_after(search, search.steps)[0]
    tokens = jnp.broadcast_to(jnp.where(live.running, newest, NOTHING)[..., None], rows.shape)
    news = jnp.stack(
        [tokens, jnp.take_along_axis(rows, parents[..., None], axis=1) if plan.strategy.reorders else rows]
    )
    chosen = chosen.at[:, rows].set(news, mode="drop", wrap_negative_indices=False)
    tops = (search.records[name] for name in ("top_tokens", "top_logprobs") if name in search.records)
    report = Report(
        jnp.stack([live.lengths, live.running, parents, newest], axis=-1).astype(jnp.int32),
        jnp.take_along_axis(live.tokens, at, axis=2, mode="clip"),
        jnp.take_along_axis(live.logprobs, at, axis=2, mode="clip"),
        tuple(jnp.take_along_axis(record, at[..., None], axis=2, mode="clip") for record in tops),
        committed(plan, search) if plan.strategy.ranks else (),
    )
    return shard(mesh, (search, chosen, report))


def _placed(search: Search, slot: Array, other: Search) -> Search:
    return replicated(place_rows(search, slot, other))


def _placed_draft(cache: Any, slot: Array, other: Any) -> Any:
    return on_mesh(mesh_of(cache), cache.place(slot, other))


_step, _check_choice = Program(_choose_for_group, donate=1), Program(lambda *arguments: choose(*arguments))
_place, _place_draft = Program(_placed, donate=0), Program(_placed_draft, donate=0)


@Program
def _take_drafts(cache: Any, index: Array) -> Any:
    return on_mesh(mesh_of(cache), cache.take(index))


@Program
def _gather(seen: Prediction, index: Array) -> Prediction:
    return shard(mesh_of(seen), take_rows(seen, index), DATA)


@Program
def _only(live: Any, mask: Array) -> Any:
    return live.end(~mask[:, None], FinishReason.LENGTH)


@Program
def _stop(plan: Plan, search: Search, mask: Array) -> Search:
    return replicated(stop(plan, search, mask, reason=FinishReason.STOP))


@Program
def _rank(plan: Plan, search: Search, slot: Array) -> Generation:
    return replicated(rank(plan, jax.tree.map(lambda leaf: leaf[slot][None], search)))
