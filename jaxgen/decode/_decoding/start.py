"""How a run starts: the prefill of its prompts, the cache for its hypotheses, and the search before any token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.arguments import numpy_for
from jaxgen._core.flat import one_weight
from jaxgen._core.memory import require_memory, size_of
from jaxgen._core.mesh import DATA, mesh_of, shard
from jaxgen._core.programs import Program
from jaxgen._core.pytree import pad_rows
from jaxgen._core.types import Tensor
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.guidance import paired
from jaxgen.decode._decoding.search import begin, choose, predicted
from jaxgen.decode._decoding.speculation import DraftCache
from jaxgen.decode._decoding.state import State
from jaxgen.decode._decoding.step import Memory, Progress, Rows
from jaxgen.decode._prefilling.feed import (
    affordable,
    fed_after_prefill,
    fork,
    padded_prompts,
    prefill_prompts,
    take_rows,
)
from jaxgen.decode._request.drafts import guess_count
from jaxgen.decode._request.inputs import Inputs, outgrows_rotation
from jaxgen.decode._request.keys import keys_per_prompt
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.request import Layout, Request, describe, forks
from jaxgen.decode._request.shapes import Shapes
from jaxgen.decode._request.tokens import Tokens
from jaxgen.strategies._prompts import Prompts
from jaxgen.transforms._context import UNLIMITED


def start(model: Model, plan: Plan, request: Request, ahead: Tensor | int = 0, *, layout: Layout) -> State:
    """Prefills the prompts, and makes room for the hypotheses. `ahead` is as for `prefill_prompts`."""
    if request.is_traced:
        model, plan, request = jax.lax.stop_gradient((model, plan, request))
    plan = plan.with_keys(request.key_counts)
    strategy, shapes, stage = plan.strategy, layout.cache, layout.stages[0]
    prompts, in_prefix = padded_prompts(model, request.inputs, shapes)
    xp, fed = numpy_for(in_prefix), fed_after_prefill(prompts.lengths, in_prefix)
    budgets = xp.clip(request.max_length - prompts.lengths, 0, pad_rows(request.max_new_tokens, shapes.rows))
    valid = prompts.valid & (np.arange(shapes.rows) < request.inputs.batch) & (prompts.lengths > fed)
    if request.is_traced and model.rope_switch_length is not None:
        valid &= ~outgrows_rotation(model, prompts.lengths, prompts.lengths, budgets)
    negative = negative_prompts(model, plan, request.negative, prompts, shapes)
    if negative is not None:
        room = min(model.max_positions or UNLIMITED, request.capacity or UNLIMITED)
        valid &= negative[1].valid & (negative[1].lengths > 0) & (negative[1].lengths + budgets <= room)

    searched = prompts.replace(tokens=prompts.tokens[:, : layout.search_width], budgets=budgets, valid=valid)
    keys = request.keys
    keys = keys if keys is None or keys.ndim == 1 else pad_rows(keys, layout.search_rows)
    rows = jax.tree.map(lambda leaf: leaf[: layout.search_rows], (searched, fed))
    beginning = one_weight(model), plan, *rows, keys
    # Whichever of the search and the cache cannot be made, it is refused before the other is compiled.
    _begin.trace(*beginning, slots=stage.search_slots, vocab=model.vocab_size)
    cache = prefill_prompts(model, request.inputs, shapes, prompts, in_prefix, ahead)
    progress = _begin(*beginning, slots=stage.search_slots, vocab=model.vocab_size)

    kept, spread, is_forked = None, 1, forks(strategy, request.return_prefix)
    if request.return_prefix:
        own: Any = cache if strategy.ranks else None
        has_vectors = prompts.has_vectors or request.inputs.images is not None
        kept = Prefix._of(model, prompts.replace(has_vectors=has_vectors), fed, own, request.capacity)
    if not is_forked and (strategy.width > 1 or (kept is not None and strategy.ranks)):
        spread = strategy.width
    fork_slots = stage.cache_slots if is_forked else None
    cache = for_hypotheses(model, plan, cache, prompts, negative, shapes, fork_slots)
    if not is_forked and (spread > 1 or (kept is not None and strategy.ranks)):
        cache = take_rows(cache, np.arange(shapes.rows, dtype=np.int32).repeat(spread))
    if more := layout.stages[-1].cache_slots - stage.cache_slots:
        affordable(grown.trace(cache, slots=more, guesses=0), shapes.rows, layout.stages[-1].cache_slots)

    draft_shapes = dataclasses.replace(shapes, rows=layout.search_rows)
    own_slots = stage.cache_slots if is_forked else stage.search_slots + guess_count(plan.draft)
    draft_cache = prefill_draft(plan, request.inputs, prompts, draft_shapes, own_slots)
    memory = Memory(cache, draft_cache, Rows(shapes.rows, spread))
    return State(plan, progress, memory, kept, request.inputs.batch, request.steps, request.key_counts)


start_traced = Program(start)


def negative_prompts(
    model: Model, plan: Plan, given: Tokens | None, prompts: Prompts, shapes: Shapes
) -> tuple[Inputs, Prompts] | None:
    """Under guidance: the caller's negative prompts or, as in transformers, each prompt's last token."""
    if plan.guidance_scale is None:
        return None
    inputs = Inputs(given or Tokens(prompts.last_token, prompts.lengths[:, None] > 0))
    return inputs, padded_prompts(model, inputs, shapes)[0]


def for_hypotheses(
    model: Model,
    plan: Plan,
    cache: Cache,
    prompts: Prompts,
    negative: tuple[Inputs, Prompts] | None,
    shapes: Shapes,
    fork_slots: int | None,
) -> Cache:
    """Turns the cache of the prompts into that which the steps use. It is forked if `fork_slots` is given."""
    if negative is not None:
        none = numpy_for(prompts.lengths).zeros_like(prompts.lengths)
        negative_cache = prefill_prompts(model, negative[0], shapes, negative[1], none)
        cache = paired(cache, prompts.lengths, negative_cache, negative[1])
    if fork_slots is not None:
        cache = fork(cache, width=plan.strategy.width, slots=fork_slots, reorders=plan.strategy.reorders)
    return cache if plan.draft is None else _with_rewind_room(cache, shapes.rows, guess_count(plan.draft) + 1)


def prefill_draft(plan: Plan, inputs: Inputs, prompts: Prompts, shapes: Shapes, fork_slots: int) -> DraftCache | None:
    """The cache of a draft model, if there is one. It has no part in a prefix, so it is fed the whole prompts."""
    if plan.draft is None or (model := plan.draft.draft_model) is None:
        return None
    if inputs.prefix is not None:
        whole = Tokens.of_lengths(prompts.tokens[: inputs.batch], prompts.lengths[: inputs.batch])
        inputs = inputs.replace(prompt=whole, prefix=None)
    shapes = dataclasses.replace(shapes, own=None)
    inputs = inputs.replace(images=None)  # Without them a draft only guesses right less often.
    cache = prefill_prompts(model, inputs, shapes, *padded_prompts(model, inputs, shapes))
    cache = for_hypotheses(model, plan, cache, prompts, None, shapes, fork_slots if plan.strategy.width > 1 else None)
    return DraftCache(cache, jax.device_put(np.zeros(shapes.rows, np.int32)))


def _with_rewind_room(cache: Cache, rows: int, tokens: int) -> Cache:
    """A cache with no ring stays as it is, and is not copied."""
    resized = _resize_rings.trace(cache, rows=rows, tokens=tokens)
    return cache if size_of(resized) == size_of(cache) else _resize_rings(cache, rows=rows, tokens=tokens)


@Program
def _resize_rings(cache: Cache, *, rows: int, tokens: int) -> Cache:
    cache.rewind(jnp.zeros(rows, jnp.int32))  # A cache that cannot is refused now, and not at the first guess.
    return cache.with_rewind_room(tokens)


@Program
def grown(cache: Cache, *, slots: int, guesses: int) -> Cache:
    """With so many more slots for each hypothesis. A ring that has reached its window gets room for the guesses."""
    cache = cache.with_more_slots(slots)
    return cache.with_rewind_room(guesses + 1) if guesses else cache


@Program
def _begin(
    weight: list[Array], plan: Plan, prompts: Prompts, fed: Array, keys: Array | None, *, slots: int, vocab: int
) -> Progress:
    """The search before its first token, on the devices that the model's `weight` is on."""
    batch, width = len(fed), plan.strategy.width
    prompts = prompts.replace(keys=None if keys is None else keys_per_prompt(keys, batch))
    search = begin(plan, prompts, slots=slots, vocab_size=vocab)
    require_memory(size_of(search) + 4 * batch * width * vocab, describe(batch, width, slots))
    # This finds a transform of the wrong shape before anything compiles. The step uses the same trace.
    jax.eval_shape(choose, plan, search, predicted(plan, batch, width, vocab_size=vocab), search.active)
    return shard(mesh_of(weight), Progress(search, jnp.zeros_like(fed), fed[:, None].repeat(width, 1)), DATA)
