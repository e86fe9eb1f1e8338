"""The half of a step that knows no model: from logits to the next hypotheses."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen._core.logits import log_normalizer
from jaxgen._core.programs import Program
from jaxgen._core.pytree import PyTree, first, where_rows
from jaxgen._core.types import Tensor, Tree
from jaxgen.decode._decoding.guidance import guided
from jaxgen.decode._decoding.prediction import Prediction
from jaxgen.decode._decoding.results import Generation, perplexity
from jaxgen.decode._request.plan import Plan
from jaxgen.strategies._base import Strategy
from jaxgen.strategies._frontier import Frontier, usable
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses, newest, unstarted
from jaxgen.strategies._prompts import Endings, Prompts
from jaxgen.transforms._base import apply, initial_state
from jaxgen.transforms._unhurried import may_cut_short, unhurried

T = TypeVar("T")


class Search(PyTree):
    """The progress of each prompt. Every leaf has one row per prompt."""

    prompts: Prompts
    live: Hypotheses
    steps: Int[Array, " batch"]
    strategy_state: Tree
    transform_state: Tree
    records: dict[str, Array]  # [batch, n, slots, ...], by the live lane that saw them; they never follow parents.

    @property
    def active(self) -> Bool[Array, " batch"]:
        return self.live.running.any(axis=1)

    @property
    def without_rules(self) -> "Search":
        """For programs that do not apply the transform, and so serve every transform."""
        return self.replace(transform_state=None)


def by_row(function: Callable[..., T]) -> Callable[..., T]:
    """Lets a function of a plan and of batches take a plan that `has_rows`: each row then runs as a batch of one."""

    @functools.wraps(function)
    def mapped(plan: Plan, *batches: Tree, **static: Any) -> T:
        if not plan.has_rows:
            return function(plan, *batches, **static)

        def one(rows: Any, *batches: Tree) -> T:
            result = function(plan.of_row(rows), *jax.tree.map(lambda x: x[None], batches), **static)
            return jax.tree.map(lambda x: x[0], result)

        return jax.vmap(one)(plan.rows, *batches)

    return mapped


@by_row
def begin(plan: Plan, prompts: Prompts, *, slots: int, vocab_size: int) -> Search:
    """The search before its first token."""
    batch, width = len(prompts.lengths), plan.strategy.width
    live = unstarted(batch, width, slots)
    context = endings_of(plan, prompts).context(live)
    strategy_state, live = plan.strategy.init(live.replace(_stopping=plan.stopping.init(context)), context)
    seen = predicted(plan, batch, width, slots, vocab_size=vocab_size)
    search = Search(
        prompts=prompts,
        live=live.end(~prompts.valid[:, None], FinishReason.ERROR),
        steps=jnp.zeros(batch, jnp.int32),
        strategy_state=strategy_state,
        transform_state=initial_state(plan.transform, context),
        records=jax.tree.map(jnp.zeros_like, jax.eval_shape(_entries, plan, seen, seen.logits)),
    )
    return stop(plan, search, (prompts.budgets == 0)[:, None], reason=FinishReason.LENGTH)


def predicted(plan: Plan, *rows: int, vocab_size: int) -> Prediction:
    """The shapes of a prediction."""
    logits: Any = jax.ShapeDtypeStruct((*rows, vocab_size), jnp.float32)
    return Prediction(logits, plan.layers.shapes(*rows), None if plan.guidance_scale is None else logits)


def _entries(plan: Plan, seen: Prediction, processed: Array) -> dict[str, Array]:
    return plan.recording.entries(seen.logits, processed) | plan.layers.entries(seen.states)


def token_after(search: Search, steps: Int[Array, " batch"]) -> tuple[Int[Array, "batch n"], Int[Array, " batch"]]:
    """Each hypothesis's last token after so many steps, which is the next step's input, and its position."""
    count = jnp.broadcast_to(steps[:, None], search.live.lengths.shape)
    tokens = jnp.where(count > 0, newest(search.live.tokens, count), search.prompts.last_token)
    return tokens, search.prompts.lengths - 1 + steps


@Program
@by_row
def choose(plan: Plan, search: Search, seen: Prediction, active: Bool[Array, " batch"]) -> Search:
    """Transforms the logits and lets the strategy pick, for the active prompts."""
    raw, strategy = _without_overflow(seen.logits), plan.strategy
    endings = endings_of(plan, search.prompts).replace(logits=raw, states=seen.states.hidden)
    normalizer = log_normalizer(raw)
    logits = raw - normalizer if strategy.sums_logits else raw
    if seen.negative is not None and plan.guidance_scale is not None:
        logits = guided(raw - normalizer, _without_overflow(seen.negative), plan.guidance_scale)
    context = endings.context(search.live).replace(state=search.transform_state, logits=raw, _layers=seen.states.hidden)
    processed = apply(plan.transform, logits, context)
    frontier = Frontier(search.live, usable(processed, search.live.running), normalizer[..., 0], endings)
    if may_cut_short(plan.transform):
        wanted = usable(apply(unhurried(plan.transform), logits, context), search.live.running)
        strategy_state, live = _step_noting_cuts(strategy, search.strategy_state, frontier, wanted)
    else:
        strategy_state, live = strategy.step(search.strategy_state, frontier)
    if live.lengths.shape != search.live.lengths.shape:
        expected, got = search.live.lengths.shape, live.lengths.shape
        raise ValueError(
            f"{type(strategy).__name__}.step must return [batch, width] = {expected} hypotheses, got {got}"
        )

    new = live, strategy_state, endings.next_state(plan.transform, search.transform_state, live)
    old = search.live, search.strategy_state, search.transform_state
    live, strategy_state, transform_state = where_rows(active, new, old)
    slot = jnp.where(active, search.steps, live.tokens.shape[-1])
    write = jax.vmap(lambda record, entry, slot: record.at[:, slot].set(entry, mode="drop"))
    entries = _entries(plan, seen.replace(logits=raw), processed)
    records = {name: write(record, entries[name], slot) for name, record in search.records.items()}
    return Search(search.prompts, live, search.steps + active, strategy_state, transform_state, records)


def _step_noting_cuts(strategy: Strategy, state: Tree, frontier: Frontier, wanted: Array) -> tuple[Tree, Hypotheses]:
    """The strategy's step. It marks the hypotheses that would have gone another way with the logits `wanted`."""
    if strategy.ranks:  # Its hypotheses compete, so none has a token of its own to compare. The likeliest stands in.
        is_cut = frontier.live._is_cut | (wanted.argmax(axis=-1) != frontier.logits.argmax(axis=-1))
        return strategy.step(state, frontier.replace(live=frontier.live.replace(_is_cut=is_cut)))
    other = strategy.step(state, frontier.replace(logits=wanted))[1]
    state, live = strategy.step(state, frontier)
    differs = newest(live.tokens, live.lengths) != newest(other.tokens, other.lengths)
    return state, live.replace(_is_cut=live._is_cut | differs)


def _without_overflow(logits: Array) -> Array:
    return jnp.where(jnp.isposinf(logits), jnp.finfo(jnp.float32).max, logits)  # Half precision can overflow.


@by_row
def stop(plan: Plan, search: Search, mask: Tensor, *, reason: FinishReason) -> Search:
    """Ends the marked hypotheses from outside."""
    mask = jnp.broadcast_to(mask, search.live.lengths.shape)
    strategy_state, live = plan.strategy.stop(search.strategy_state, search.live, mask, reason)
    return search.replace(strategy_state=strategy_state, live=live)


@by_row
def rank(plan: Plan, search: Search) -> Generation:
    """Ranks the results. What is still running ends with `LENGTH`."""
    search = stop(plan, search, search.live.running, reason=FinishReason.LENGTH)
    results, scores = plan.strategy.results(search.strategy_state, search.live)
    mask = first(results.lengths, results.tokens.shape[-1])
    along_path = jax.vmap(lambda record, path: record[path, jnp.arange(path.shape[-1])])
    records = {name: along_path(record, results._path) for name, record in search.records.items()}
    total = results.logprobs.sum(axis=-1)
    ended_early = results._is_cut & (results.finish_reason == FinishReason.STOP)
    return Generation(
        tokens=jnp.where(mask, results.tokens, plan.pad_token_id),
        lengths=results.lengths,
        mask=mask,
        logprobs=results.logprobs,
        token_scores=results.token_scores,
        scores=scores,
        total_logprob=total,
        perplexity=perplexity(total, results.lengths),
        finish_reason=jnp.where(ended_early, jnp.int32(FinishReason.LENGTH), results.finish_reason),
        **where_rows(mask, records, jax.tree.map(jnp.zeros_like, records)),
    )


@by_row
def committed(plan: Plan, search: Search) -> tuple[Array, Array, Array]:
    """The common start of all that may still be returned: its tokens, their log-probabilities, and its length."""
    results, scores = plan.strategy.results(search.strategy_state, search.live)
    contenders = search.live.join(results)
    counted = jnp.concatenate([search.live.running, (scores > -jnp.inf) | (results.lengths > 0)], axis=1)
    one = contenders.take(counted.argmax(axis=1, keepdims=True))
    agrees = (contenders.tokens == one.tokens) & first(contenders.lengths, one.tokens.shape[-1])
    shared = (agrees | ~counted[..., None]).all(axis=1) & counted.any(axis=1, keepdims=True)
    return one.tokens[:, 0], one.logprobs[:, 0], jnp.cumprod(shared, axis=-1).sum(axis=-1)


def with_more_slots(plan: Plan, search: Search, slots: int, vocab_size: int) -> Search:
    """The same search with room for `slots` new tokens. What is added is as it would be at the start."""

    def kept(fresh: Array, old: Array) -> Array:
        return old if fresh.shape == old.shape else jax.lax.dynamic_update_slice(fresh, old, (0,) * old.ndim)

    return jax.tree.map(kept, begin(plan, search.prompts, slots=slots, vocab_size=vocab_size), search)


def endings_of(plan: Plan, prompts: Prompts) -> Endings:
    return Endings(prompts, plan.eos_token_ids, plan.stopping)
