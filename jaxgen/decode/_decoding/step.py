"""The one step: the model's pass, and then the choice of tokens. A run from Python compiles the two apart."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen._core.mesh import DATA, mesh_of, shard
from jaxgen._core.pytree import PyTree, first, pad_rows, static
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.prediction import Feed, Prediction, predict
from jaxgen.decode._decoding.search import Search, choose, token_after
from jaxgen.decode._decoding.speculation import DraftCache, propose
from jaxgen.decode._request.plan import Plan
from jaxgen.strategies._hypotheses import parents_of


class Rows(PyTree):
    """How the hypotheses of a search lie in the rows of its cache.

    Attributes:
        prompts: The prompts that the cache has room for. Those past the search's own are padding.
        spread: The rows for each prompt: more than 1 where each of several samples has a row to itself.
    """

    prompts: int = static()
    spread: int = static(default=1)

    def for_cache(self, feed: Feed) -> Feed:
        feed, shape = pad_rows(feed, self.prompts), (self.prompts * self.spread, -1, feed.tokens.shape[-1])
        return Feed(feed.tokens.reshape(shape), feed.start.repeat(self.spread), feed.mask.reshape(shape))

    def for_search(self, seen: Prediction, batch: int) -> Prediction:
        return jax.tree.map(lambda field: field.reshape(self.prompts, -1, *field.shape[2:])[:batch], seen)


class Memory(PyTree):
    """The large part of a run, which a step updates in place."""

    cache: Cache
    draft_cache: DraftCache | None
    rows: Rows


class Progress(PyTree):
    """The small part of a run. Every leaf has one row per prompt."""

    search: Search
    shown: Int[Array, " batch"]  # The positions that have been handed out. With a draft, the search runs ahead of it.
    fed: Int[Array, "batch n"]  # The tokens that the cache holds for each hypothesis.


class Correction(PyTree):
    """What a cache must do once the tokens are chosen: follow the beams' parents, or drop the wrong guesses."""

    parents: Int[Array, "rows n"] | None = None
    lengths: Int[Array, " rows"] | None = None

    @property
    def is_needed(self) -> bool:
        return self.parents is not None or self.lengths is not None

    def apply(self, cache: Cache) -> Cache:
        cache = cache if self.parents is None else cache.follow(self.parents)
        return cache if self.lengths is None else cache.rewind(self.lengths)


Carry = tuple[Progress, Memory]


def advance(model: Model, plan: Plan, carry: Carry) -> Carry:
    """Adds a token to each running hypothesis; with a draft, one more for each guess that holds."""
    # A `while_loop` has no reverse derivative, so a run inside a loss must not depend on what is differentiated.
    model, plan = jax.lax.stop_gradient((model, plan))

    def extend(guesses: Array | None, carry: Carry) -> Carry:
        progress, memory = carry
        feed = memory.rows.for_cache(next_feed(progress.search, guesses))
        cache, seen = predict(model, plan.layers, feed, memory.cache)
        progress, correction = conclude(plan, progress, seen, guesses, memory.rows)
        return progress, memory.replace(cache=correction.apply(cache))

    guesses, worthwhile = None, None
    if plan.draft is not None:
        guesses, worthwhile, draft_cache = propose(plan, carry[0].search, carry[1].draft_cache, model.vocab_size)
        carry = carry[0], carry[1].replace(draft_cache=draft_cache)
    if worthwhile is None:
        carry = extend(guesses, carry)
    else:
        carry = when(worthwhile, functools.partial(extend, guesses), carry)
        carry = when(~worthwhile, functools.partial(extend, None), carry)
    return shard(mesh_of(model), carry[0], DATA), carry[1]


def next_feed(search: Search, guesses: Int[Array, "batch n guesses"] | None) -> Feed:
    """The newest token of each running hypothesis, and the guesses after it that its budget allows."""
    newest, position = token_after(search, search.steps)
    tokens = newest[..., None] if guesses is None else jnp.concatenate([newest[..., None], guesses], axis=-1)
    room = jnp.where(search.live.running, (search.prompts.budgets - search.steps)[:, None], 0)
    return Feed(tokens, position, first(room, tokens.shape[-1]))


def conclude(
    plan: Plan, progress: Progress, seen: Prediction, guesses: Array | None, rows: Rows
) -> tuple[Progress, Correction]:
    """The half of a step that follows the pass."""
    fed = progress.fed + next_feed(progress.search, guesses).mask.sum(axis=-1, dtype=jnp.int32)
    search = accept(plan, progress.search, rows.for_search(seen, len(fed)), guesses, progress.search.active)
    correction = Correction(pad_rows(parents_of(search.live), rows.prompts) if plan.strategy.reorders else None)
    if guesses is not None:
        fed = fed_for(search, fed)
        correction = Correction(lengths=pad_rows(fed, rows.prompts).reshape(rows.prompts * rows.spread, -1).max(axis=1))
    return progress.replace(search=search, fed=fed), correction


def accept(
    plan: Plan, search: Search, seen: Prediction, guesses: Array | None, active: Bool[Array, " batch"]
) -> Search:
    """Chooses a token for the active prompts, and then another for as long as the last was guessed."""
    if guesses is None:
        return choose(plan, search, seen.at(0), active)

    # Each token is chosen exactly as without a draft. A guess that equals it only means that the next logits are ready.
    def verify(loop: tuple[Array, Search, Array]) -> tuple[Array, Search, Array]:
        index, search, ready = loop
        search = choose(plan, search, seen.at(index), ready)
        held = (token_after(search, search.steps)[0] == guesses[:, :, index]) | ~search.live.running
        return index + 1, search, ready & search.active & held.all(axis=1) & (index < guesses.shape[-1])

    return jax.lax.while_loop(lambda loop: loop[2].any(), verify, (jnp.int32(0), search, active))[1]


def fed_for(search: Search, fed: Int[Array, "batch n"]) -> Int[Array, "batch n"]:
    """How many of the tokens that were fed are a hypothesis's own, and not its last."""
    return jnp.clip(search.prompts.lengths[:, None] - 1 + search.live.lengths, 0, fed)


def when(condition: Bool[Array, ""], change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """A loop of at most one turn. XLA updates a loop's cache in place, where it copies that of a `cond`."""
    return jax.lax.while_loop(lambda loop: loop[0], lambda loop: (~loop[0], change(loop[1])), (condition, carry))[1]
