"""A run between two steps: how it starts from a request, and the results that it ends in."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxgen._core.arguments import numpy_for
from jaxgen._core.memory import require_memory, size_of
from jaxgen._core.mesh import DATA, mesh_of, place
from jaxgen._core.programs import Program
from jaxgen._core.pytree import PyTree, static
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding import loop as _loop
from jaxgen.decode._decoding.guidance import paired, unpaired
from jaxgen.decode._decoding.results import Generation
from jaxgen.decode._decoding.search import begin, choose, predicted
from jaxgen.decode._decoding.speculation import DraftCache
from jaxgen.decode._prefilling.feed import fed_when_read, fork, padded_prompts, read_prompts, take_rows
from jaxgen.decode._prefilling.prefill import with_results
from jaxgen.decode._request.drafts import guess_count
from jaxgen.decode._request.inputs import Inputs
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.request import Request, describe, forks
from jaxgen.decode._request.tokens import Tokens
from jaxgen.strategies._prompts import Prompts
from jaxgen.transforms._context import UNLIMITED


class State(PyTree):
    """A run between two steps. It is a pytree, whose contents are private."""

    _plan: Plan
    _progress: _loop.Progress
    _memory: _loop.Memory
    # With `return_prefix`, the prompts. They keep a cache only if that of the run cannot become the results'.
    _prompts: Prefix | None
    _batch: int = static()
    _steps: int = static()

    @property
    def done(self) -> Bool[Array, ""]:
        """Whether every prompt is done."""
        return ~_loop.shown_search(self._plan, self._progress).active.any()


def start(model: Model, plan: Plan, request: Request) -> State:
    """Reads the prompts, and makes room for the hypotheses."""
    if request.is_traced:
        model, plan, request = jax.lax.stop_gradient((model, plan, request))
    strategy, sizes = plan.strategy, request.sizes
    prompts, in_prefix = padded_prompts(model, request.inputs, sizes)
    xp, fed = numpy_for(in_prefix), fed_when_read(prompts.lengths, in_prefix)
    filler = sizes.rows - request.inputs.batch
    budgets = xp.clip(request.max_length - prompts.lengths, 0, xp.pad(request.max_new_tokens, (0, filler)))
    is_prompt = (np.arange(sizes.rows) < request.inputs.batch) & (prompts.lengths > fed)
    negative = None if plan.guidance_scale is None else _negative_prompts(model, request, prompts, budgets)
    is_prompt = is_prompt & (negative is None or negative[1].valid)
    started = prompts.replace(budgets=budgets, valid=prompts.valid & is_prompt)
    keys = (
        request.keys if request.keys is None or request.keys.ndim == 1 else xp.pad(request.keys, ((0, filler), (0, 0)))
    )
    # Whichever of the search and the cache cannot be made, it is refused before the other is compiled.
    beginning = jax.tree.leaves(model)[:1], plan, started, fed, keys
    _begin.trace(*beginning, slots=request.slots, vocab=model.vocab_size)
    cache = read_prompts(model, request.inputs, sizes, prompts, in_prefix)
    progress = _begin(*beginning, slots=request.slots, vocab=model.vocab_size)

    kept, spread = None, 1
    if request.return_prefix:
        own: Any = cache if strategy.ranks else None
        kept = Prefix._of(model, prompts, fed, own, request.capacity)
    if negative is not None:
        negative_cache = read_prompts(model, negative[0], sizes, negative[1], xp.zeros_like(fed))
        cache = paired(cache, prompts.lengths, negative_cache, negative[1])
    if forks(strategy, request.return_prefix):
        cache = _forked(plan, request, cache)
    elif strategy.width > 1 or (kept is not None and strategy.ranks):
        spread = strategy.width
        cache = take_rows(cache, np.arange(sizes.rows, dtype=np.int32).repeat(spread))

    draft_state = None
    if plan.draft is not None:
        cache = _with_slack(cache, guess_count(plan.draft) + 1)
        if (small := plan.draft.draft_model) is not None:
            none = jax.device_put(np.zeros(sizes.rows, np.int32))
            draft_state = DraftCache(_read_for_draft(plan, request, prompts, small), none)
    memory = _loop.Memory(cache, draft_state, spread)
    return State(plan, progress, memory, kept, request.inputs.batch, request.steps)


start_traced = Program(start)


def _negative_prompts(model: Model, request: Request, prompts: Prompts, budgets: Array) -> tuple[Inputs, Prompts]:
    """The caller's, or as in transformers each prompt's last token."""
    inputs = Inputs(request.negative or Tokens(prompts.last_token, prompts.lengths[:, None] > 0))
    negative, _ = padded_prompts(model, inputs, request.sizes)
    fits = negative.lengths + budgets <= min(model.max_positions or UNLIMITED, request.capacity or UNLIMITED)
    return inputs, negative.replace(valid=negative.valid & (negative.lengths > 0) & fits)


def _forked(plan: Plan, request: Request, cache: Cache) -> Cache:
    slots = request.slots + guess_count(plan.draft)
    return fork(cache, width=plan.strategy.width, slots=slots, reorders=plan.strategy.reorders)


def _read_for_draft(plan: Plan, request: Request, prompts: Prompts, model: Model) -> Cache:
    """A draft model has no cache of a prefix, so it reads the prompts whole."""
    assert plan.draft is not None
    inputs = request.inputs
    if inputs.prefix is not None:
        inputs = inputs.replace(prompt=Tokens.of_lengths(prompts.tokens, prompts.lengths), prefix=None)
    sizes = dataclasses.replace(request.sizes, own=None)
    cache = read_prompts(model, inputs, sizes, *padded_prompts(model, inputs, sizes))
    cache = _forked(plan, request, cache) if plan.strategy.width > 1 else cache
    return _with_slack(cache, guess_count(plan.draft) + 1)


def _with_slack(cache: Cache, tokens: int) -> Cache:
    """A cache with no ring stays as it is, and is not copied."""
    resize = functools.partial(_resize_rings, tokens=tokens)
    return cache if size_of(jax.eval_shape(resize, cache)) == size_of(cache) else resize(cache)


@Program
def _resize_rings(cache: Cache, *, tokens: int) -> Cache:
    return cache.with_rewind_room(tokens)


@Program
def _begin(
    weight: list[Array], plan: Plan, prompts: Prompts, fed: Array, keys: Array | None, *, slots: int, vocab: int
) -> _loop.Progress:
    """The search before its first token, on the devices that the model's `weight` is on."""
    batch, width = len(fed), plan.strategy.width
    search = begin(plan, prompts.replace(keys=None if keys is None else _keys_per_prompt(keys, batch)), slots, vocab)
    require_memory(size_of(search) + 4 * batch * width * vocab, describe(batch, width, slots))
    # This finds a transform of the wrong shape before anything compiles. The loop uses the same trace.
    jax.eval_shape(choose, plan, search, predicted(plan, batch, width, vocab_size=vocab), search.active)
    return place(mesh_of(weight), _loop.Progress(search, jnp.zeros_like(fed), fed[:, None].repeat(width, 1)), DATA)


def _keys_per_prompt(data: Array, batch: int) -> Array:
    if data.ndim == 2:
        return jax.vmap(_threefry)(data)
    return jax.vmap(functools.partial(jax.random.fold_in, _threefry(data)))(jnp.arange(batch))


def _threefry(data: Array) -> Array:
    """Other generators draw different numbers under `vmap`, which would tie a row's draws to its neighbours."""
    return functools.reduce(jax.random.fold_in, data[2:], jax.random.wrap_key_data(data[:2], impl="threefry2x32"))


def prefix_of(state: State, results: Generation) -> Prefix | None:
    """The prompts followed by their results, if that was asked for. Ranked results are yet to be read."""
    if (prompts := state._prompts) is None:
        return None
    if state._plan.strategy.ranks:
        rows = np.arange(state._batch, dtype=np.int32).repeat(results.lengths.shape[1])
        fed = numpy_for(prompts._fed).asarray(prompts._fed)[rows]
        return with_results(prompts, results, take_rows(prompts._cache, rows), fed, results.tokens.shape[2] + 1)
    cache = unpaired(state._memory.cache)
    if state._plan.draft is None:
        return with_results(prompts, results, cache, state._progress.fed, 1)
    cache, fed, valid = _without_guesses(state._plan, state._progress, cache)
    prefix = with_results(prompts, results, cache, fed, 1)
    return prefix.replace(_valid=prefix._valid & valid)


@Program
def _without_guesses(plan: Plan, progress: _loop.Progress, cache: Cache) -> tuple[Cache, Array, Array]:
    """Drops what a draft has added past the positions that were handed out, and says in which rows it could."""
    fed = _loop.fed_for(_loop.shown_search(plan, progress), progress.fed).reshape(-1)
    return cache.rewind(fed).with_rewind_room(0), fed, fed >= cache.rewind_limit()
