"""Repeats the step: in a `while_loop` under the caller's `jit`, and from Python as a few programs in turn."""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.arguments import numpy_for
from jaxgen._core.mesh import DATA, mesh_of, replicated, shard
from jaxgen._core.programs import Program
from jaxgen._core.pytree import pad_rows
from jaxgen._core.snapshot import Snapshot
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.prediction import Feed, Prediction, run_pass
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

    Attributes:
        snapshot: The model as it was at the start.
        state: `to_next_position` never gives the search in it away, so an interruption cannot lose results.
    """

    def __init__(self, model: Model, plan: Plan, request: Request, layout: Layout) -> None:
        self.snapshot, self._vocab_size = Snapshot(model), model.vocab_size
        with self.snapshot.in_use():
            self.state = (start_traced if request.is_traced else start)(
                self.snapshot.tree, plan, request, layout=layout
            )
        self._stages, self._taken, self._most_steps = collections.deque(layout.stages), 0, request.steps
        self._restart = functools.partial(start, self.snapshot.tree, plan, request, layout=layout)
        self._rereads = steps_at_new_rotation(model, request)

    def to_end(self) -> State:
        """Sends off each step before the last is known not to have been the final one, so the device never waits.

        That costs one idle step if the run ends before its budget. With a draft, the host must know where the run is.
        """
        feed, status = self._prepared()
        earlier = status
        while self._taken < self._most_steps:
            runs_ahead = self.state._plan.draft is None and self._taken >= _steps_before_running_ahead()
            if not _Status.of(earlier if runs_ahead else status).is_active:
                break
            self._step(feed, status, _choose_in_place if self.state._progress.search.records else _choose)
            earlier, (feed, status) = status, self._prepared()
        progress = self.state._progress
        return self.state.replace(_progress=progress.replace(shown=progress.search.steps))

    def to_next_position(self) -> None:
        """Steps, unless a draft has already brought every prompt past the positions that were handed out."""
        feed, status = self._prepared()
        if self.state._plan.draft is None or _Status.of(status).lags:
            self._step(feed, status, _choose)

    def _prepared(self, guesses: Array | None = None) -> tuple[Feed, Array]:
        progress = self.state._progress
        search = progress.search.without_rules.replace(strategy_state=None, records={})
        return _prepare(search, progress.shown, guesses, self.state._memory.rows)

    def _step(self, feed: Feed, status: Array, choose: Program[tuple[Progress, Correction]]) -> None:
        reached = self._taken if self.state._plan.draft is None else _Status.of(status).most_steps
        if self._taken in self._rereads:
            self._prefill_again()
        self._taken += 1
        while len(self._stages) > 1 and reached >= self._stages[0].until:
            self.state = _next_stage(self.state, self._stages.popleft(), self._stages[0], self._vocab_size)
        plan, progress, memory, guesses = self.state._plan, self.state._progress, self.state._memory, None
        if plan.draft is not None:
            draft_cache, guesses, worthwhile = run_draft(
                plan, progress.search, memory.draft_cache, vocab_size=self._vocab_size
            )
            memory = memory.replace(draft_cache=draft_cache)
            feed, guesses = (self._prepared(guesses)[0], guesses) if worthwhile else (feed, None)
        with self.snapshot.in_use():
            cache, seen = run_pass(self.snapshot.tree, plan.layers, feed, memory.cache)
        progress, correction = choose(plan, progress, seen, guesses, memory.rows)
        self.state = self.state.replace(_progress=progress, _memory=memory.replace(cache=corrected(cache, correction)))

    def _prefill_again(self) -> None:
        """Makes the cache anew from the text so far. LongRoPE rotates every key in another way past its limit."""
        search, rows = self.state._progress.search, self.state._memory.rows
        prompts, live, steps = jax.device_get((search.prompts.replace(keys=None), search.live, search.steps))
        tokens = np.concatenate([prompts.last_token[:, None].repeat(live.tokens.shape[1], 1), live.tokens], axis=-1)
        mask = live.running[..., None] & (np.arange(tokens.shape[-1]) < steps[:, None, None])
        tokens, mask = (np.pad(x, [(0, 0), (0, 0), (0, _REREAD_AT_ONCE)]) for x in (tokens, mask))
        with self.snapshot.in_use():
            memory = self._restart(pad_rows(steps, rows.prompts))._memory
            for at in range(0, self._taken, _REREAD_AT_ONCE):
                part = ..., slice(at, at + _REREAD_AT_ONCE)
                feed = rows.for_cache(Feed(tokens[part], prompts.lengths - 1 + at, mask[part]))
                memory = memory.replace(cache=run_pass(self.snapshot.tree, Layers(), feed, memory.cache)[0])
        self.state = self.state.replace(_memory=memory)


def _steps_before_running_ahead() -> int:
    """On a CPU, running ahead saves about a twentieth of each step, so a short answer would not repay the idle one."""
    return 12 if jax.default_backend() == "cpu" else 0


@Program
def _prepare(search: Search, shown: Array, guesses: Array | None, rows: Rows) -> tuple[Feed, Array]:
    status = search.active.any(), search.steps.max(), (search.active & (search.steps <= shown)).any()
    feed = shard(mesh_of(search), rows.for_cache(next_feed(search, guesses)), DATA)
    return feed, replicated(jnp.stack(status).astype(jnp.int32))


def _choose_tokens(
    plan: Plan, progress: Progress, seen: Prediction, guesses: Array | None, rows: Rows
) -> tuple[Progress, Correction]:
    return shard(mesh_of(seen), conclude(plan, progress, seen, guesses, rows), DATA)


# Records of logits or hidden states are too large to copy at each step.
_choose, _choose_in_place = Program(_choose_tokens), Program(_choose_tokens, donate=1)


def _draft(
    plan: Plan, search: Search, cache: DraftCache | None, *, vocab_size: int
) -> tuple[DraftCache | None, Array, Array]:
    guesses, worthwhile, cache = propose(plan, search, cache, vocab_size)
    return cache, *replicated((guesses, jnp.asarray(True if worthwhile is None else worthwhile)))


run_draft = Program(_draft, donate=2)


def _correct(cache: Cache, correction: Correction) -> Cache:
    return correction.apply(cache)


_run_correction = Program(_correct, donate=0)


def corrected(cache: Cache, correction: Correction) -> Cache:
    is_needed = correction.parents is not None or correction.lengths is not None
    return _run_correction(cache, correction) if is_needed else cache
