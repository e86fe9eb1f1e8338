"""Makes the guesses of a draft, for speculative decoding."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.prediction import Feed, predict
from jaxgen.decode._decoding.search import Search, by_row, choose, token_after
from jaxgen.decode._request.drafts import guess_count
from jaxgen.decode._request.outputs import Layers, Recording
from jaxgen.decode._request.plan import Plan


class DraftCache(Cache):
    """The cache of a draft model, and how many steps' inputs it holds."""

    cache: Cache
    fed: Int[Array, " batch"]


def propose(
    plan: Plan, search: Search, state: DraftCache | None, vocab_size: int
) -> tuple[Int[Array, "batch n guesses"], Bool[Array, ""] | None, DraftCache | None]:
    """The guesses; whether any is worth checking, or `None` if they always are; and the draft model's next cache."""
    assert plan.draft is not None
    if (model := plan.draft.draft_model) is not None:
        assert state is not None
        guesses, state = _search_ahead(model, plan, search, state)
        return guesses, None, state
    guesses = _guess(plan, search)
    return jnp.clip(guesses, 0, vocab_size - 1), (search.live.running & (guesses[..., 0] >= 0)).any(), None


@by_row
def _guess(plan: Plan, search: Search) -> Int[Array, "batch n guesses"]:
    draft, live = plan.draft, search.live
    assert draft is not None
    guesses = jnp.asarray(draft.guess(search.prompts.context(live.tokens, live.lengths, plan.eos_token_ids)))
    if guesses.shape != (shape := (*live.lengths.shape, guess_count(draft))) or guesses.dtype.kind not in "iu":
        raise ValueError(
            f"{type(draft).__name__}.guess must return ids of shape {shape}, "
            f"got {guesses.dtype} of shape {guesses.shape}"
        )
    return guesses.astype(jnp.int32)


def _search_ahead(model: Model, plan: Plan, search: Search, state: DraftCache) -> tuple[Array, DraftCache]:
    """Runs a copy of the search on the draft model for a few steps."""
    count, plan = guess_count(plan.draft), plan.replace(recording=Recording(0, None), layers=Layers())

    def wanted(trial: Search) -> Bool[Array, " batch"]:
        return trial.active & (trial.steps < search.steps + count)

    def guess(loop: tuple[Search, DraftCache]) -> tuple[Search, DraftCache]:
        # After a round in which every guess held, the cache is one token behind, and the first turn only feeds that.
        trial, state = loop
        mask = wanted(trial)[:, None] & trial.live.running
        tokens, position = token_after(trial, state.fed)
        cache, seen = predict(model, Layers(), Feed(tokens[..., None], position, mask[..., None]), state.cache)
        after = choose(plan, trial, seen.at(0), wanted(trial) & (state.fed == trial.steps))
        return after, DraftCache(cache, state.fed + wanted(trial))

    fed = jnp.minimum(state.fed, search.steps)
    state = DraftCache(state.cache.rewind(jnp.maximum(search.prompts.lengths - 1 + fed, 0)), fed)
    trial, state = jax.lax.while_loop(lambda loop: wanted(loop[0]).any(), guess, (search.replace(records={}), state))
    ahead = search.steps[:, None, None] + jnp.arange(count)
    return jnp.take_along_axis(trial.live.tokens, ahead, axis=-1, mode="clip"), state
