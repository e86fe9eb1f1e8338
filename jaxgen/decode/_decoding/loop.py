"""The one step function, and the loop that runs it."""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen._core.mesh import DATA, mesh_of, place, replicated
from jaxgen._core.programs import Program
from jaxgen._core.pytree import Flattened, PyTree, first, place_rows, static, where_rows
from jaxgen._core.types import Tensor, Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.prediction import predict
from jaxgen.decode._decoding.results import Generation, StepInfo
from jaxgen.decode._decoding.search import Search, choose, rank, token_after
from jaxgen.decode._decoding.speculation import propose
from jaxgen.decode._request.plan import Plan
from jaxgen.strategies._hypotheses import RUNNING, FinishReason, parents_of


class Memory(PyTree):
    """The large part of a run, which the loop updates in place."""

    cache: Cache
    draft_state: Tree
    rows_per_prompt: int = static()  # More than 1 where each of several samples has a row of the cache to itself.

    def take(self, rows: Int[Array, " rows"]) -> Self:
        of_cache = (rows[:, None] * self.rows_per_prompt + jnp.arange(self.rows_per_prompt)).reshape(-1)
        draft_state = None if self.draft_state is None else self.draft_state.take(rows)
        return self.replace(cache=self.cache.take(of_cache), draft_state=draft_state)

    def place(self, row: Int[Array, ""], other: Self) -> Self:
        draft_state = None if self.draft_state is None else self.draft_state.place(row, other.draft_state)
        return self.replace(cache=self.cache.place(row * self.rows_per_prompt, other.cache), draft_state=draft_state)


class Progress(PyTree):
    """The small part of a run. Every leaf has one row per prompt."""

    search: Search
    shown: Int[Array, " batch"]  # The positions that have been handed out. With a draft, the search runs ahead of it.
    fed: Int[Array, "batch n"]  # The tokens that the cache holds for each hypothesis.

    def take(self, rows: Int[Array, " rows"]) -> Self:
        return jax.tree.map(lambda leaf: jnp.take(leaf, rows, axis=0), self)

    def place(self, row: Int[Array, ""], other: Self) -> Self:
        return place_rows(self, row, other)


Carry = tuple[Progress, Memory]


def advance(model: Model, plan: Plan, carry: Carry) -> Carry:
    """Adds a token to each running hypothesis; with a draft, one more for each guess that holds."""
    # A `while_loop` has no reverse derivative, so a run inside a loss must not depend on what is differentiated.
    model, plan = jax.lax.stop_gradient((model, plan))
    if plan.draft is None:
        carry = _extend(model, plan, None, carry)
    else:
        progress, memory = carry
        guesses, worthwhile, draft_state = propose(plan, progress.search, memory.draft_state, model.vocab_size)
        carry = progress, memory.replace(draft_state=draft_state)
        if worthwhile is None:
            carry = _extend(model, plan, guesses, carry)
        else:
            carry = _when(worthwhile, functools.partial(_extend, model, plan, guesses), carry)
            carry = _when(~worthwhile, functools.partial(_extend, model, plan, None), carry)
    return place(mesh_of(model), carry[0], DATA), carry[1]


def _extend(model: Model, plan: Plan, guesses: Int[Array, "batch n guesses"] | None, carry: Carry) -> Carry:
    """Runs the model once, on the newest token and the guesses after it."""
    progress, memory = carry
    search, spread = progress.search, memory.rows_per_prompt
    newest, position = token_after(search, search.steps)
    tokens = newest[..., None] if guesses is None else jnp.concatenate([newest[..., None], guesses], axis=-1)
    room = jnp.where(search.live.running, (search.prompts.budgets - search.steps)[:, None], 0)
    mask, shape = first(room, tokens.shape[-1]), (len(tokens) * spread, -1, tokens.shape[-1])
    rows = tokens.reshape(shape), position.repeat(spread), mask.reshape(shape)
    seen, cache = predict(model, plan.layers, *rows, memory.cache)
    seen = jax.tree.map(lambda field: field.reshape(*tokens.shape, -1), seen)
    fed = progress.fed + mask.sum(axis=-1, dtype=jnp.int32)
    if guesses is None:
        search = choose(plan, search, seen.at(0), search.active)
        cache = cache.follow(parents_of(search.live)) if plan.strategy.reorders else cache
        return progress.replace(search=search, fed=fed), memory.replace(cache=cache)

    # Each token is chosen exactly as without a draft. A guess that equals it only means that the next logits are ready.
    def verify(loop: tuple[Array, Search, Array]) -> tuple[Array, Search, Array]:
        index, search, ready = loop
        search = choose(plan, search, seen.at(index), ready)
        held = (token_after(search, search.steps)[0] == guesses[:, :, index]) | ~search.live.running
        return index + 1, search, ready & search.active & held.all(axis=1) & (index < guesses.shape[-1])

    _, search, _ = jax.lax.while_loop(lambda loop: loop[2].any(), verify, (jnp.int32(0), search, search.active))
    fed = fed_for(search, fed)
    cache = cache.rewind(fed.reshape(shape[:2]).max(axis=1))
    return progress.replace(search=search, fed=fed), memory.replace(cache=cache)


def fed_for(search: Search, fed: Int[Array, "batch n"]) -> Int[Array, "batch n"]:
    """How many of the tokens that were fed are a hypothesis's own, and not its last."""
    return jnp.clip(search.prompts.lengths[:, None] - 1 + search.live.lengths, 0, fed)


def _run(
    model: Flattened, plan: Plan, progress: Progress, memory: Memory, shows: Array, watched: Bool[Array, " batch"]
) -> Carry:
    """Steps until `shows` more positions can be handed out, every prompt is done, or one that is watched is done.

    `generate`, `stream` and `generate_many` all run this one program.
    """
    goal = progress.shown + shows

    def goes_on(carry: Carry) -> Array:
        search = carry[0].search
        return (search.active & (search.steps < goal)).any() & (search.active | ~watched).all()

    step = functools.partial(advance, model.rebuild(), plan)
    progress, memory = jax.lax.while_loop(goes_on, step, (progress, memory))
    return progress.replace(shown=jnp.minimum(goal, progress.search.steps)), memory


run = Program(_run, donate=3)


@Program
def step(model: Model, plan: Plan, progress: Progress, memory: Memory, *, batch: int) -> tuple[Carry, StepInfo]:
    """Hands out the next position, and advances if some prompt has not reached it."""
    index, search = progress.shown, progress.search
    if plan.draft is None:
        progress, memory = advance(model, plan, (progress, memory))
    else:
        lags = (search.active & (search.steps <= index)).any()
        progress, memory = _when(lags, functools.partial(advance, model, plan), (progress, memory))
    progress = progress.replace(shown=jnp.minimum(index + 1, progress.search.steps))
    info = info_at(plan, shown_search(plan, progress), index)
    return (progress, memory), replicated(jax.tree.map(lambda field: field[:batch], info))


def shown_search(plan: Plan, progress: Progress) -> Search:
    """The search as far as it has been handed out."""
    if plan.draft is None:
        return progress.search
    live, count = progress.search.live, progress.shown[:, None]
    kept = first(count, live.tokens.shape[-1])
    cut = {name: jnp.where(kept, getattr(live, name), 0) for name in ("tokens", "logprobs", "token_scores")}
    earlier = live.replace(
        **cut, lengths=count, totals=cut["token_scores"].sum(axis=-1), finish_reason=jnp.int32(RUNNING)
    )
    failed = (live.finish_reason == FinishReason.ERROR) & progress.search.prompts.valid[:, None]
    return progress.search.replace(live=where_rows(live.lengths + failed > count, earlier, live))


@Program
def finish(plan: Plan, progress: Progress) -> Generation:
    """Ranks what has been handed out. What is still running ends with `LENGTH`."""
    return jax.lax.stop_gradient(replicated(rank(plan, shown_search(plan, progress))))


def info_at(plan: Plan, search: Search, index: Int[Array, " batch"]) -> StepInfo:
    """What the live hypotheses hold at one position."""
    live, index = search.live, index[:, None]
    mask = live.lengths > index

    def entry(values: Array, otherwise: Tensor | float) -> Array:
        return jnp.where(mask, jnp.take_along_axis(values, index[..., None], axis=-1, mode="clip")[..., 0], otherwise)

    parents = entry(live._path, jnp.arange(mask.shape[1], dtype=jnp.int32))
    seen = {
        name: record[jnp.arange(len(mask))[:, None], parents, index]
        for name, record in search.records.items()
        if name != "logits"
    }
    return StepInfo(
        tokens=entry(live.tokens, plan.pad_token_id),
        logprobs=entry(live.logprobs, 0.0),
        token_scores=entry(live.token_scores, 0.0),
        totals=live.totals,
        mask=mask,
        finished=~live.running,
        parents=parents,
        **where_rows(mask, seen, jax.tree.map(jnp.zeros_like, seen)),
    )


def _when(condition: Bool[Array, ""], change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """A loop of at most one turn. XLA updates a loop's cache in place, where it copies that of a `cond`."""
    return jax.lax.while_loop(lambda loop: loop[0], lambda loop: (~loop[0], change(loop[1])), (condition, carry))[1]
