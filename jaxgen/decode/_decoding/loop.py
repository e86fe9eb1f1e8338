"""Repeats the step: in a `while_loop` under the caller's `jit`, and from Python as a few programs in turn."""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.arguments import numpy_for
from jaxgen._core.flat import Flat, Snapshot, kept_flat, tree_of
from jaxgen._core.mesh import DATA, mesh_of, replicated, shard
from jaxgen._core.programs import Program
from jaxgen._core.pytree import pad_rows
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.prediction import Feed, Prediction, predict
from jaxgen.decode._decoding.search import Search, with_more_slots
from jaxgen.decode._decoding.speculation import DraftCache, propose
from jaxgen.decode._decoding.start import grown, start, start_traced
from jaxgen.decode._decoding.state import State
from jaxgen.decode._decoding.step import Carry, Correction, Progress, Rows, advance, conclude, next_feed
from jaxgen.decode._request.drafts import guess_count
from jaxgen.decode._request.outputs import Layers
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.request import Layout, Request, Stage, steps_at_new_rotation

_REREAD_AT_ONCE = 16


@Program
def run_traced(model: Model, plan: Plan, request: Request, *, layout: Layout) -> State:
    """The whole run as one program, with one loop for each stage."""
    state = start(model, plan, request, layout=layout)
    step = functools.partial(advance, model, state._plan)
    for before, stage in zip((None, *layout.stages), layout.stages, strict=False):
        state = state if before is None else _next_stage(state, before, stage, model.vocab_size)

        def goes_on(carry: Carry, until: int = stage.until) -> Array:
            return carry[0].search.active.any() & (carry[0].search.steps.max() < until)

        progress, memory = jax.lax.while_loop(goes_on, step, (state._progress, state._memory))
        state = state.replace(_progress=progress.replace(shown=progress.search.steps), _memory=memory)
    return state if request.return_prefix else state.replace(_memory=None)


def _next_stage(state: State, old: Stage, new: Stage, vocab_size: int) -> State:
    progress, memory, prompts = state._progress, state._memory, state._prompts
    grow = functools.partial(grown, guesses=guess_count(state._plan.draft))
    if more := new.cache_slots - old.cache_slots:
        memory = memory.replace(cache=grow(memory.cache, slots=more))
        if prompts is not None:
            prompts = prompts.replace(tokens=numpy_for(prompts.tokens).pad(prompts.tokens, ((0, 0), (0, more))))
    if memory.draft_cache is not None:  # It may be forked where the model's is not, and then follows the search.
        slots = max(more, new.search_slots - old.search_slots)
        memory = memory.replace(draft_cache=grow(memory.draft_cache, slots=slots))
    if new.search_slots > old.search_slots:
        progress = progress.replace(
            search=longer_search(state._plan, progress.search, slots=new.search_slots, vocab_size=vocab_size)
        )
    return state.replace(_progress=progress, _memory=memory, _prompts=prompts)


@Program
def longer_search(plan: Plan, search: Search, *, slots: int, vocab_size: int) -> Search:
    return shard(mesh_of(search), with_more_slots(plan, search, slots, vocab_size), DATA)


class _Status(NamedTuple):
    is_active: bool
    most_steps: int
    lags: bool  # Whether some running prompt has no position left to hand out.

    @classmethod
    def of(cls, status: Array) -> "_Status":
        """Waits for the device."""
        return cls(*np.asarray(status).tolist())


class Run:
    """Drives a run from Python. Only the pass is large, so new rules compile only something small.

    Between steps, the plan, the progress and the cache stay flat.

    Attributes:
        progress: `to_next_position` never gives it away, so an interruption cannot lose results.
    """

    def __init__(self, snapshot: Snapshot[Model], plan: Plan, request: Request, layout: Layout) -> None:
        self.snapshot, model = snapshot, snapshot.tree
        with snapshot.in_use():
            self._take((start_traced if request.is_traced else start)(model, plan, request, layout=layout))
        self._stages, self._taken, self._most_steps = collections.deque(layout.stages), 0, request.steps
        self._restart = functools.partial(start, model, plan, request, layout=layout)
        self._rereads = steps_at_new_rotation(model, request)

    @property
    def state(self) -> State:
        memory = self._rest._memory.replace(cache=tree_of(self._cache))
        return self._rest.replace(_progress=tree_of(self.progress), _memory=memory)

    def _take(self, state: State) -> None:
        self.progress: Progress | Flat[Progress] = state._progress
        self._cache: Cache | Flat[Cache] = state._memory.cache
        self._rest = state.replace(_progress=None, _memory=state._memory.replace(cache=None))
        self._plan, self._layers, self._rows = map(kept_flat, (state._plan, state._plan.layers, state._memory.rows))
        self._has_draft = state._plan.draft is not None
        self.changed_outside(state._progress)

    def changed_outside(self, progress: Progress) -> None:
        """Goes on from this progress, in which hypotheses may have been stopped."""
        self.progress, (self._feed, self._status) = progress, self._prepared(progress)

    def to_end(self) -> State:
        """Sends off each step before the last is known not to have been the final one, so the device never waits.

        That costs one idle step if the run ends before its budget. With a draft, the host must know where the run is.
        """
        earlier, first_ahead = self._status, _steps_before_running_ahead()
        choose = _choose_in_place if tree_of(self.progress).search.records else _choose
        while self._taken < self._most_steps:
            runs_ahead = not self._has_draft and self._taken >= first_ahead
            if not _Status.of(earlier if runs_ahead else self._status).is_active:
                break
            earlier = self._status
            self._step(choose)
        progress = tree_of(self.progress)
        return self.state.replace(_progress=progress.replace(shown=progress.search.steps))

    def to_next_position(self) -> None:
        """Steps, unless a draft has already brought every prompt past the positions that were handed out."""
        if self._has_draft:
            self.changed_outside(tree_of(self.progress))
        if not self._has_draft or _Status.of(self._status).lags:
            self._step(_choose)

    def _prepared(self, progress: Progress, guesses: Array | None = None) -> tuple[Flat[Feed], Array]:
        search = progress.search.without_rules.replace(strategy_state=None, records={})
        return _prepare(search, progress.shown, guesses, self._rows)

    def _step(self, choose: Program[tuple[Flat[Progress], Correction, Flat[Feed], Array]]) -> None:
        reached = _Status.of(self._status).most_steps if self._has_draft else self._taken
        if self._taken in self._rereads:
            self._prefill_again()
        self._taken += 1
        while len(self._stages) > 1 and reached >= self._stages[0].until:
            self._take(_next_stage(self.state, self._stages.popleft(), self._stages[0], self.snapshot.tree.vocab_size))
        feed, guesses = self._guess() if self._has_draft else (self._feed, None)
        cache, seen = run_pass(self.snapshot.flat, self._layers, feed, self._cache)
        self.progress, correction, self._feed, self._status = choose(
            self._plan, self.progress, seen, guesses, self._rows
        )
        self._cache = _run_correction(cache, correction) if correction.is_needed else cache

    def _guess(self) -> tuple[Flat[Feed], Array | None]:
        """The feed with the draft's guesses, if it has any that are worth checking."""
        progress, memory, vocab_size = tree_of(self.progress), self._rest._memory, self.snapshot.tree.vocab_size
        cache, guesses, worthwhile = run_draft(self._plan, progress.search, memory.draft_cache, vocab_size=vocab_size)
        self._rest = self._rest.replace(_memory=memory.replace(draft_cache=cache))
        return (self._prepared(progress, guesses)[0], guesses) if worthwhile else (self._feed, None)

    def _prefill_again(self) -> None:
        """Makes the cache anew from the text so far. LongRoPE rotates every key in another way past its limit."""
        search, rows = self.state._progress.search, self.state._memory.rows
        prompts, live, steps = jax.device_get((search.prompts.replace(keys=None), search.live, search.steps))
        tokens = np.concatenate([prompts.last_token[:, None].repeat(live.tokens.shape[1], 1), live.tokens], axis=-1)
        mask = live.running[..., None] & (np.arange(tokens.shape[-1]) < steps[:, None, None])
        tokens, mask = (np.pad(x, [(0, 0), (0, 0), (0, _REREAD_AT_ONCE)]) for x in (tokens, mask))
        with self.snapshot.in_use():
            self._cache = self._restart(pad_rows(steps, rows.prompts))._memory.cache
            for at in range(0, self._taken, _REREAD_AT_ONCE):
                part = ..., slice(at, at + _REREAD_AT_ONCE)
                feed = rows.for_cache(Feed(tokens[part], prompts.lengths - 1 + at, mask[part]))
                self._cache = run_pass(self.snapshot.flat, Layers(), feed, self._cache)[0]


def _steps_before_running_ahead() -> int:
    """On a CPU, running ahead saves about a twentieth of each step, so a short answer would not repay the idle one."""
    return 12 if jax.default_backend() == "cpu" else 0


def _next_pass(search: Search, shown: Array, guesses: Array | None, rows: Rows) -> tuple[Flat[Feed], Array]:
    """The next pass's feed, and the fields of `_Status`."""
    status = search.active.any(), search.steps.max(), (search.active & (search.steps <= shown)).any()
    feed = shard(mesh_of(search), rows.for_cache(next_feed(search, guesses)), DATA)
    return kept_flat(feed), replicated(jnp.stack(status).astype(jnp.int32))


def _pass(model: Model, layers: Layers, feed: Feed, cache: Cache) -> tuple[Flat[Cache], Flat[Prediction]]:
    cache, seen = predict(model, layers, feed, cache)
    return kept_flat(cache), kept_flat(seen)


_prepare, run_pass = Program(_next_pass), Program(_pass, donate=3)
"""The pass is the one large program of a run from Python. It depends on the model and on shapes, and on no rule."""


def _choose_tokens(
    plan: Plan, progress: Progress, seen: Prediction, guesses: Array | None, rows: Rows
) -> tuple[Flat[Progress], Correction, Flat[Feed], Array]:
    progress, correction = shard(mesh_of(seen), conclude(plan, progress, seen, guesses, rows), DATA)
    return kept_flat(progress), correction, *_next_pass(progress.search, progress.shown, None, rows)


# Records of logits or hidden states are too large to copy at each step.
_choose, _choose_in_place = Program(_choose_tokens, is_hot=True), Program(_choose_tokens, donate=1, is_hot=True)


def _draft(
    plan: Plan, search: Search, cache: DraftCache | None, *, vocab_size: int
) -> tuple[DraftCache | None, Array, Array]:
    guesses, worthwhile, cache = propose(plan, search, cache, vocab_size)
    return cache, *replicated((guesses, jnp.asarray(True if worthwhile is None else worthwhile)))


run_draft = Program(_draft, donate=2)


def _correct(cache: Cache, correction: Correction) -> Flat[Cache]:
    return kept_flat(correction.apply(cache))


_run_correction = Program(_correct, donate=0)
