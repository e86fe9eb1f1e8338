"""The one step function, and what comes before the first step and after the last."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._logits import log_normalizer
from jaxgen._model import Cache, Model
from jaxgen._pytree import PyTree, where_rows
from jaxgen.decode._inputs import feed, last_prompt_token, logits_of, prefill
from jaxgen.decode._memory import require_memory, size_of
from jaxgen.decode._request import Plan, Request, describe
from jaxgen.decode._results import Generation, StepInfo, perplexity
from jaxgen.strategies._frontier import Frontier, usable
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses, newest, unstarted
from jaxgen.strategies._prompts import Prompts, Rules
from jaxgen.transforms._base import apply, initial_state
from jaxgen.transforms._context import first


class Search(PyTree):
    """The progress of each prompt. Every leaf has one row per prompt."""

    prompts: Prompts
    live: Hypotheses
    steps: Int[Array, " batch"]
    strategy_state: Any
    transform_state: Any
    records: dict[str, Array]  # [batch, n, slots, ...], by the live slot that saw them; they never follow parents.

    @property
    def active(self) -> Bool[Array, " batch"]:
        return self.live.running.any(axis=1)


class Carry(PyTree):
    """All that a step changes."""

    search: Search
    cache: Cache


def start(model: Model, plan: Plan, request: Request) -> Carry:
    """Reads the prompts."""
    model, plan = without_gradient((model, plan))
    prompts, cache = prefill(model, request.inputs)
    batch, width = len(prompts.lengths), plan.strategy.width
    max_length = jnp.minimum(request.max_length, model.max_positions or request.max_length)
    budgets = jnp.clip(max_length - prompts.lengths, 0, request.max_new_tokens)
    prompts = prompts.replace(budgets=budgets, keys=_keys_per_prompt(request.key, batch))

    live = unstarted(batch, width, request.slots)
    context = _rules(plan, prompts).context(live)
    strategy_state, live = plan.strategy.init(live, context)
    logits = jax.ShapeDtypeStruct((batch, width, request.slots, model.vocab_size), jnp.float32)
    search = Search(
        prompts=prompts,
        live=live.end(~prompts.valid[:, None], FinishReason.ERROR),
        steps=jnp.zeros(batch, jnp.int32),
        strategy_state=strategy_state,
        transform_state=initial_state(plan.transform, context),
        records=jax.tree.map(jnp.zeros_like, jax.eval_shape(plan.recording.entries, logits, logits)),
    )
    search = stop(plan, search, (budgets == 0)[:, None], FinishReason.LENGTH)
    carry = Carry(search, cache.fork(width, request.slots, plan.strategy.reorders))
    require_memory(size_of(carry) + size_of(logits) // request.slots, describe(batch, width, request.slots))
    return carry


def advance(model: Model, plan: Plan, carry: Carry) -> tuple[Carry, StepInfo]:
    """Feeds each hypothesis its newest token, and chooses the next."""
    model, plan = without_gradient((model, plan))
    search = carry.search
    tokens, position = newest_token(search)
    hidden, cache = feed(model, tokens[..., None], position, search.live.running[..., None], carry.cache)
    after = choose(plan, search, logits_of(model, hidden[:, :, 0]), search.active)
    info = step_info(plan, after.live, search.steps)
    return Carry(after, cache.follow(info.parents) if plan.strategy.reorders else cache), info


def newest_token(search: Search) -> tuple[Int[Array, "batch n"], Int[Array, " batch"]]:
    """The token that the cache does not hold yet, and its position."""
    live = search.live
    tokens = jnp.where(live.lengths > 0, newest(live.tokens, live.lengths), last_prompt_token(search.prompts))
    return tokens, search.prompts.lengths - 1 + search.steps


def choose(plan: Plan, search: Search, raw: Float[Array, "batch n vocab"], active: Bool[Array, " batch"]) -> Search:
    """Transforms the logits and lets the strategy pick, for the active prompts."""
    rules, strategy = _rules(plan, search.prompts), plan.strategy
    normalizer = log_normalizer(raw)
    context = rules.context(search.live).replace(state=search.transform_state)
    processed = apply(plan.transform, raw - normalizer if strategy.sums_logits else raw, context)
    frontier = Frontier(search.live, usable(processed, search.live.running), raw, normalizer[..., 0], rules)
    strategy_state, live = strategy.step(search.strategy_state, frontier)
    if live.lengths.shape != search.live.lengths.shape:
        expected, got = search.live.lengths.shape, live.lengths.shape
        raise ValueError(
            f"{type(strategy).__name__}.step must return [batch, width] = {expected} hypotheses, got {got}"
        )

    new = live, strategy_state, rules.next_state(plan.transform, search.transform_state, live)
    old = search.live, search.strategy_state, search.transform_state
    live, strategy_state, transform_state = where_rows(active, new, old)
    slot = jnp.where(active, search.steps, live.tokens.shape[-1])
    write = jax.vmap(lambda record, entry, slot: record.at[:, slot].set(entry, mode="drop"))
    entries = plan.recording.entries(raw, processed)
    records = {name: write(record, entries[name], slot) for name, record in search.records.items()}
    return Search(search.prompts, live, search.steps + active, strategy_state, transform_state, records)


def step_info(plan: Plan, live: Hypotheses, index: Int[Array, " batch"]) -> StepInfo:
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


def stop(plan: Plan, search: Search, mask: Any, reason: FinishReason) -> Search:
    """Ends the marked hypotheses from outside."""
    mask = jnp.broadcast_to(mask, search.live.lengths.shape)
    strategy_state, live = plan.strategy.stop(search.strategy_state, search.live, mask, reason)
    return search.replace(strategy_state=strategy_state, live=live)


def finish(plan: Plan, search: Search) -> Generation:
    """Ranks the results. What is still running ends with `LENGTH`."""
    plan = without_gradient(plan)
    search = stop(plan, search, True, FinishReason.LENGTH)
    results, scores = plan.strategy.results(search.strategy_state, search.live)
    mask = first(results.lengths, results.tokens.shape[-1])
    along_path = jax.vmap(lambda record, path: record[path, jnp.arange(path.shape[-1])])
    records = {name: along_path(record, results._path) for name, record in search.records.items()}
    total = results.logprobs.sum(axis=-1)
    return Generation(
        tokens=jnp.where(mask, results.tokens, plan.pad_token_id),
        lengths=results.lengths,
        mask=mask,
        logprobs=results.logprobs,
        token_scores=results.token_scores,
        scores=scores,
        total_logprob=total,
        perplexity=perplexity(total, results.lengths),
        finish_reason=results.finish_reason,
        **where_rows(mask, records, jax.tree.map(jnp.zeros_like, records)),
    )


def without_gradient(tree: Any) -> Any:
    """A `while_loop` has no reverse derivative, so a run inside a loss must not depend on what is differentiated."""
    return jax.lax.stop_gradient(tree)


def _rules(plan: Plan, prompts: Prompts) -> Rules:
    return Rules(prompts, plan.eos_token_ids, plan.stop_when)


def _keys_per_prompt(key: Array | None, batch: int) -> Array | None:
    if key is None:
        return None
    keys = jax.vmap(_threefry)(key.reshape(-1))
    return keys if key.ndim else jax.vmap(functools.partial(jax.random.fold_in, keys[0]))(jnp.arange(batch))


def _threefry(key: Array) -> Array:
    """Other generators draw different numbers under `vmap`, which would tie a row's draws to its neighbours."""
    data = jax.random.key_data(key)
    return functools.reduce(jax.random.fold_in, data[2:], jax.random.wrap_key_data(data[:2], impl="threefry2x32"))
