"""The one step function, and what comes before the first step and after the last."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen._mesh import DATA, mesh_of, place, replicated
from jaxgen._model import Cache, Model
from jaxgen._pytree import PyTree, where_rows
from jaxgen.decode._inputs import feed, logits_of, prefill
from jaxgen.decode._memory import require_memory, size_of
from jaxgen.decode._plan import Plan
from jaxgen.decode._request import Request, describe
from jaxgen.decode._results import Generation, StepInfo
from jaxgen.decode._search import Search, begin, choose, rank, token_after
from jaxgen.strategies._hypotheses import RUNNING, FinishReason, Hypotheses, parents_of
from jaxgen.transforms._context import first


class Carry(PyTree):
    """All that a step changes."""

    search: Search
    cache: Cache
    draft_state: Any
    shown: Int[Array, " batch"]  # The positions that `step` has handed out. With a draft, the search runs ahead of it.


def start(model: Model, plan: Plan, request: Request, *, read: bool = True) -> Carry:
    """Reads the prompts. Without `read`, it only makes room for them."""
    model, plan = _without_gradient((model, plan))
    prompts, cache = prefill(model, request.inputs, read=read)
    batch, width = len(prompts.lengths), plan.strategy.width
    max_length = jnp.minimum(request.max_length, model.max_positions or request.max_length)
    budgets = jnp.clip(max_length - prompts.lengths, 0, request.max_new_tokens)
    prompts = prompts.replace(budgets=budgets, keys=_keys_per_prompt(request.key, batch))
    search, shown = place(mesh_of(model), (begin(plan, prompts, request.slots, model.vocab_size), 0 * budgets), DATA)

    slots = request.slots + (0 if plan.draft is None else vars(plan.draft)["num_tokens"])
    draft_state = None if plan.draft is None else plan.draft.start(request.inputs, width, slots)
    carry = Carry(search, cache.fork(width, slots, plan.strategy.reorders), draft_state, shown)
    require_memory(size_of(carry) + 4 * batch * width * model.vocab_size, describe(batch, width, request.slots))
    return carry


def advance(model: Model, plan: Plan, carry: Carry) -> Carry:
    """Adds a token to each running hypothesis; with a draft, one more for each guess that holds."""
    model, plan = _without_gradient((model, plan))
    if plan.draft is None:
        carry = _extend(model, plan, None, carry)
    else:
        guesses, worthwhile, draft_state = plan.draft.propose(plan, carry.search, carry.draft_state)
        carry = carry.replace(draft_state=draft_state)
        if worthwhile is None:
            carry = _extend(model, plan, guesses, carry)
        else:
            carry = _when(worthwhile, functools.partial(_extend, model, plan, guesses), carry)
            carry = _when(~worthwhile, functools.partial(_extend, model, plan, None), carry)
    return carry.replace(search=place(mesh_of(model), carry.search, DATA))


def _extend(model: Model, plan: Plan, guesses: Int[Array, "batch n guesses"] | None, carry: Carry) -> Carry:
    """Runs the model once, on the newest token and the guesses after it."""
    search = carry.search
    newest, position = token_after(search, search.steps)
    tokens = newest[..., None] if guesses is None else jnp.concatenate([newest[..., None], guesses], axis=-1)
    room = jnp.where(search.live.running, (search.prompts.budgets - search.steps)[:, None], 0)
    hidden, cache = feed(model, tokens, position, first(room, tokens.shape[-1]), carry.cache)
    logits = logits_of(model, hidden)
    if guesses is None:
        search = choose(plan, search, logits[:, :, 0], search.active)
        return carry.replace(
            search=search, cache=cache.follow(parents_of(search.live)) if plan.strategy.reorders else cache
        )

    # Each token is chosen exactly as without a draft. A guess that equals it only means that the next logits are ready.
    def verify(loop: tuple[Array, Search, Array]) -> tuple[Array, Search, Array]:
        index, search, ready = loop
        search = choose(plan, search, logits[:, :, index], ready)
        held = (token_after(search, search.steps)[0] == guesses[:, :, index]) | ~search.live.running
        return index + 1, search, ready & search.active & held.all(axis=1) & (index < guesses.shape[-1])

    _, search, _ = jax.lax.while_loop(lambda loop: loop[2].any(), verify, (jnp.int32(0), search, search.active))
    return carry.replace(search=search, cache=cache.rewind(token_after(search, search.steps)[1]))


def step(model: Model, plan: Plan, carry: Carry) -> tuple[Carry, StepInfo]:
    """Hands out the next token position, and advances if some prompt has not reached it."""
    index, search = carry.shown, carry.search
    if plan.draft is None:
        carry = advance(model, plan, carry)
    else:
        carry = _when((search.active & (search.steps <= index)).any(), functools.partial(advance, model, plan), carry)
    carry = carry.replace(shown=jnp.minimum(index + 1, carry.search.steps))
    return carry, replicated(_info(plan, shown_search(plan, carry).live, index))


def shown_search(plan: Plan, carry: Carry) -> Search:
    """The search as far as `step` has handed it out."""
    if plan.draft is None:
        return carry.search
    live, count = carry.search.live, carry.shown[:, None]
    kept = first(count, live.tokens.shape[-1])
    cut = {name: jnp.where(kept, getattr(live, name), 0) for name in ("tokens", "logprobs", "token_scores")}
    earlier = live.replace(
        **cut, lengths=count, totals=cut["token_scores"].sum(axis=-1), finish_reason=jnp.int32(RUNNING)
    )
    failed = (live.finish_reason == FinishReason.ERROR) & carry.search.prompts.valid[:, None]
    return carry.search.replace(live=where_rows(live.lengths + failed > count, earlier, live))


def finish(plan: Plan, search: Search) -> Generation:
    """Ranks the results. What is still running ends with `LENGTH`."""
    return _without_gradient(replicated(rank(plan, search)))


def _info(plan: Plan, live: Hypotheses, index: Int[Array, " batch"]) -> StepInfo:
    """What the live hypotheses hold at one position."""
    index = index[:, None]
    mask = live.lengths > index

    def entry(values: Array, otherwise: Any) -> Array:
        return jnp.where(mask, jnp.take_along_axis(values, index[..., None], axis=-1, mode="clip")[..., 0], otherwise)

    return StepInfo(
        tokens=entry(live.tokens, plan.pad_token_id),
        logprobs=entry(live.logprobs, 0.0),
        token_scores=entry(live.token_scores, 0.0),
        totals=live.totals,
        mask=mask,
        finished=~live.running,
        parents=entry(live._path, jnp.arange(mask.shape[1], dtype=jnp.int32)),
    )


def _when(condition: Bool[Array, ""], change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """A loop of at most one turn. XLA updates a loop's cache in place, where it copies that of a `cond`."""
    return jax.lax.while_loop(lambda loop: loop[0], lambda loop: (~loop[0], change(loop[1])), (condition, carry))[1]


def _without_gradient(tree: Any) -> Any:
    """A `while_loop` has no reverse derivative, so a run inside a loss must not depend on what is differentiated."""
    return jax.lax.stop_gradient(tree)


def _keys_per_prompt(key: Array | None, batch: int) -> Array | None:
    if key is None:
        return None
    keys = jax.vmap(_threefry)(key.reshape(-1))
    return keys if key.ndim else jax.vmap(functools.partial(jax.random.fold_in, keys[0]))(jnp.arange(batch))


def _threefry(key: Array) -> Array:
    """Other generators draw different numbers under `vmap`, which would tie a row's draws to its neighbours."""
    data = jax.random.key_data(key)
    return functools.reduce(jax.random.fold_in, data[2:], jax.random.wrap_key_data(data[:2], impl="threefry2x32"))
