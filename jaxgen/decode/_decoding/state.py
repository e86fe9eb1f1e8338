"""A run between two steps, and the results and the prefix that it ends in."""

import numpy as np
from jaxtyping import Array, Bool

from jaxgen._core.arguments import numpy_for
from jaxgen._core.programs import Program
from jaxgen._core.pytree import PyTree, static
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.guidance import unpaired
from jaxgen.decode._decoding.results import Generation, resized, with_key_counts
from jaxgen.decode._decoding.step import Memory, Progress, fed_for
from jaxgen.decode._decoding.views import finish, shown_search
from jaxgen.decode._prefilling.feed import take_rows
from jaxgen.decode._prefilling.prefill import caught_up, on_device
from jaxgen.decode._request.outputs import KeyCounts
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.tokens import appended


class State(PyTree):
    """A run between two steps. It is a pytree, whose contents are private."""

    _plan: Plan
    _progress: Progress
    _memory: Memory
    # With `return_prefix`, the prompts. They keep a cache only if that of the run cannot become the results'.
    _prompts: Prefix | None
    _batch: int = static()
    _steps: int = static()
    _key_counts: KeyCounts = static()

    @property
    def done(self) -> Bool[Array, ""]:
        """Whether every prompt is done."""
        return ~shown_search(self._plan, self._progress).active.any()


def finalize(state: State) -> Generation:
    """Returns the results so far. Hypotheses that are still running end with `LENGTH`."""
    progress = state._progress.replace(search=state._progress.search.without_rules)
    results = resized(finish(state._plan.for_results, progress), state._batch, state._steps, state._plan.pad_token_id)
    return with_key_counts(results, state._key_counts).replace(prefix=_prefix_of(state, results))


def results_of(model: Model, state: State) -> Generation:
    """`finalize`, with the model at hand to feed the results that the prefix's cache lacks."""
    results = finalize(state)
    return results if results.prefix is None else results.replace(prefix=caught_up(model, results.prefix))


def _prefix_of(state: State, results: Generation) -> Prefix | None:
    """The prompts followed by their results, if that was asked for. Ranked results are not yet in its cache."""
    if (prompts := state._prompts) is None:
        return None
    if state._plan.strategy.ranks:
        rows = np.arange(state._batch, dtype=np.int32).repeat(results.lengths.shape[1])
        fed = numpy_for(prompts._fed).asarray(prompts._fed)[rows]
        return _with_results(prompts, results, take_rows(prompts._cache, rows), fed, results.tokens.shape[2] + 1)
    cache = unpaired(state._memory.cache)
    if state._plan.draft is None:
        return _with_results(prompts, results, cache, state._progress.fed, 1)
    cache, fed, valid = _without_guesses(state._plan, state._progress, cache)
    prefix = _with_results(prompts, results, cache, fed, 1)
    return prefix.replace(_valid=prefix._valid & valid)


@Program
def _without_guesses(plan: Plan, progress: Progress, cache: Cache) -> tuple[Cache, Array, Array]:
    """Drops what a draft has added past the positions that were handed out, and says in which rows it could."""
    fed = fed_for(shown_search(plan, progress), progress.fed).reshape(-1)
    return cache.rewind(fed).with_rewind_room(0), fed, fed >= cache.rewind_limit()


def _with_results(prompts: Prefix, results: Generation, cache: Cache, fed: Array, most_unfed: int) -> Prefix:
    """Each prompt followed by each of its results. `cache` and `fed` have a row for each result."""
    before = prompts.tokens, prompts.lengths, prompts._valid
    xp = numpy_for(before, results.tokens, fed)
    rows, steps = results.lengths.size, results.tokens.shape[2]
    tokens, lengths, valid = (xp.repeat(xp.asarray(field), results.lengths.shape[1], axis=0) for field in before)
    new, count = xp.asarray(results.tokens).reshape(rows, steps), xp.asarray(results.lengths).reshape(rows)
    joined = appended(tokens, lengths, new, count, tokens.shape[1])
    fields = {"_fed": xp.asarray(fed).reshape(rows), "_valid": valid, "_cache": cache, "_most_unfed": most_unfed}
    return on_device(prompts.replace(tokens=joined, lengths=lengths + count, **fields))
