"""Feeds prompts to a model. From Python it runs a few small programs, and under `jit` it is part of the caller's."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.buckets import power_of_two
from jaxgen._core.flat import one_weight
from jaxgen._core.memory import require_memory, size_of
from jaxgen._core.mesh import mesh_of
from jaxgen._core.programs import Program
from jaxgen._core.pytree import expand_to, first
from jaxgen._core.types import Tensor, Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen._protocols.wrapper import ModelWrapper
from jaxgen.decode._prefilling.images import Placed, placed
from jaxgen.decode._request.inputs import Inputs, outgrows_rotation
from jaxgen.decode._request.shapes import FEW_ROWS, Shapes
from jaxgen.strategies._prompts import Prompts

LONG_CHUNK = 512
_COST_OF_A_PASS = {"cpu": 16, "default": 256}
"""Reading the weights takes about as long as multiplying so many tokens by them."""


def padded_prompts(model: Model, inputs: Inputs, shapes: Shapes) -> tuple[Prompts, Int[Array, " rows"]]:
    """The prompts in these shapes, each after its prefix, and how many tokens of each the prefix's cache holds."""
    inputs = inputs.with_rows(shapes.rows)
    if inputs.source is not None:
        inputs = inputs.replace(source=inputs.source.padded(shapes.source))
    prompts, fed = inputs.joined(model, shapes.slots)
    if inputs.prefix is not None and model.rope_switch_length is not None:  # Under `jit`, no error could say so.
        kept = numpy_for(inputs.prefix.lengths).resize(inputs.prefix.lengths, shapes.rows)
        prompts = prompts.replace(valid=prompts.valid & ~outgrows_rotation(model, kept, prompts.lengths))
    return prompts, fed


def prefill_prompts(
    model: Model, inputs: Inputs, shapes: Shapes, prompts: Prompts, fed: Array, ahead: Tensor | int = 0
) -> Cache:
    """Feeds all of each prompt but its last token, which is the input of the first step. No logits are computed.

    `prompts` and `fed` are those of `padded_prompts`. `ahead` is how many more tokens of each row are known already,
    and will be fed together. The cache is new, so the caller may give its memory away.
    """
    cache = new_cache(model, inputs, shapes, prompts, prompts.lengths + ahead)
    width = inputs.prompt.ids.shape[1]
    most = width * (width > 1) if inputs.prefix is None else width + inputs.prefix._most_unfed - 1
    images = images_in(model, inputs, prompts)
    return feed(model, cache, prompts.tokens, fed, fed_after_prefill(prompts.lengths, fed), most, images)


def own_start(inputs: Inputs, prompts: Prompts) -> Int[Array, " rows"]:
    """The position of each row's first token after its prefix."""
    return prompts.lengths - inputs.prompt.with_rows(len(prompts.lengths)).mask.sum(axis=1, dtype=np.int32)


def images_in(model: Model, inputs: Inputs, prompts: Prompts) -> Placed | None:
    """The images of the padded prompts, by position."""
    if inputs.images is None:
        return None
    slots = prompts.tokens.shape[1]
    is_own = first(prompts.lengths - 1, slots) & ~first(own_start(inputs, prompts), slots)
    return placed(model, inputs.images, prompts.tokens, is_own)


def new_cache(
    model: Model, inputs: Inputs, shapes: Shapes, prompts: Prompts, expected: Array, encoded: Tree = None
) -> Cache:
    """A cache with the prefix or the source in it, and room for the rest. The source may be `encoded` already."""
    maker = cache_maker(model)
    if inputs.prefix is not None:
        return _copy_of_prefix(maker, inputs.prefix._cache, expected, shape=inputs.prefix.tokens.shape, shapes=shapes)
    if model.is_encoder_decoder and encoded is None:
        encoded = model.encode_compiled(*source_of(inputs, prompts))
    return _empty(maker, encoded, expected, slots=0 if shapes.slots == 1 and shapes.forks else shapes.slots)


def cache_maker(model: Model) -> Model:
    """The model without the wrappers that only hand `init_cache` on. Its interventions then share these programs."""
    while isinstance(model, ModelWrapper) and type(model).init_cache is ModelWrapper.init_cache:
        model = model.model
    return model


def source_of(inputs: Inputs, prompts: Prompts) -> tuple[Tree, Array | None]:
    """The arguments of `Model.encode`, with the rows of the padded prompts."""
    features = inputs.with_rows(len(prompts.lengths)).features
    return prompts.source if features is None else features, prompts.source_mask


def fed_after_prefill(lengths: Int[Array, " rows"], fed: Int[Array, " rows"]) -> Int[Array, " rows"]:
    return numpy_for(lengths, fed).maximum(fed, lengths - 1)


@Program
def _empty(model: Model, encoded: Tree, expected: Array, *, slots: int) -> Cache:
    return affordable(model.init_cache(len(expected), slots, encoded).expect(expected), len(expected), slots)


@Program
def _copy_of_prefix(model: Model, kept: Cache, expected: Array, *, shape: tuple[int, int], shapes: Shapes) -> Cache:
    """A copy of a prefix's cache with room to go on. `shape` is the prefix's rows and slots."""
    rows, held = shape
    if shapes.own is not None:
        cache = kept.share_prefix(model.init_cache(shapes.rows, shapes.slots, None), shapes.own)
    else:
        cache = kept if rows == shapes.rows else kept.take(jnp.arange(shapes.rows) % rows)
        cache = cache if held == shapes.slots else model.init_cache(shapes.rows, shapes.slots, None).place(0, cache)
    return affordable(cache.expect(expected), shapes.rows, shapes.slots)


def affordable(cache: Cache, rows: int, slots: int) -> Cache:
    require_memory(
        size_of(cache), f"a cache for {rows} rows of {slots:,} tokens (the prompt, max_new_tokens, capacity)"
    )
    return cache


def feed(
    model: Model, cache: Cache, tokens: Array, start: Array, end: Array, most: int, images: Placed | None = None
) -> Cache:
    """Feeds each row's tokens or vectors from `start` to `end`, which are at most `most`. `cache` is used up."""
    if is_traced(tokens, start, end, cache, images):
        return _feed_traced(model, cache, tokens, start, end, most, images)
    counts = np.asarray(end - start)
    if not _is_cheaper_by_row(model, counts):
        return _feed_together(model, cache, tokens, start, end, images)
    for row in np.flatnonzero(counts > 0).tolist():
        one = take_rows(cache, np.array([row], np.int32))
        own = None if images is None else images.replace(index=images.index[row, None])
        one = _feed_together(model, one, tokens[row, None], start[row, None], end[row, None], own)
        cache = _place(cache, np.int32(row), one)
    return cache


def _feed_traced(
    model: Model, cache: Cache, tokens: Array, start: Array, end: Array, most: int, images: Placed | None
) -> Cache:
    if not (chunks := -(-most // LONG_CHUNK)):
        return cache
    if images is not None and images.table.ahead is not None:  # No chunk may end inside an image.
        chunks = 1
    size = -(-most // chunks)

    def chunk(cache: Cache, offset: Tensor | int) -> tuple[Cache, None]:
        return _feed_chunk(model, cache, tokens, start + offset, end, size, images), None

    return chunk(cache, 0)[0] if chunks == 1 else jax.lax.scan(chunk, cache, jnp.arange(chunks) * size)[0]


def _feed_together(model: Model, cache: Cache, tokens: Array, start: Any, end: Any, images: Placed | None) -> Cache:
    while (left := int((end - start).max())) > 0:
        size = min(next(chunk_sizes(len(tokens), left)), tokens.shape[1])
        stop = np.minimum(start + size, end)
        if images is not None:
            stop = np.minimum(stop + images.ahead(stop - 1), end)
            size = max(size, min(power_of_two(int((stop - start).max())), tokens.shape[1]))
        cache, start = _feed_chunk(model, cache, tokens, start, stop, size, images), np.maximum(start, stop)
    return cache


def _feed_chunk(
    model: Model, cache: Cache, tokens: Array, start: Array, end: Any, size: int, images: Placed | None
) -> Cache:
    ids, mask = chunk_of(tokens, start, end, size)
    chunk = ids if images is None else images.mixed(ids, start)
    return model.call_compiled(chunk, positions_from(model, start, mask), mask, cache, hidden=False)[1]


def chunk_of(tokens: Array, start: Array, end: Array, size: int) -> tuple[Array, Bool[Array, "batch 1 size"]]:
    """`size` tokens or vectors of each row from `start` on, as a model takes them, and which come before `end`."""
    xp = numpy_for(tokens, start)
    index = xp.minimum(start[:, None] + xp.arange(size), tokens.shape[1] - 1)
    return xp.take_along_axis(tokens, expand_to(index, tokens.ndim), axis=1)[:, None], first(end - start, size)[:, None]


def _pass_cost() -> int:
    return _COST_OF_A_PASS.get(jax.default_backend(), _COST_OF_A_PASS["default"])


def chunk_sizes(rows: int, count: int) -> Iterator[int]:
    """The sizes of the chunks in which to feed `count` tokens of each row. There are few, as each is compiled."""
    small = max(16, 2 * _pass_cost() // power_of_two(rows))
    large = 4 * small
    # On a CPU, a long chunk of one row takes 0.85 times as long as four large ones.
    while rows == 1 and large < LONG_CHUNK < count + small:
        yield LONG_CHUNK
        count -= LONG_CHUNK
    while count > 0:
        small_ones = -(-count // small) * (rows * small + _pass_cost())
        yield (size := small if small_ones <= rows * large + _pass_cost() else large)
        count -= size


def _is_cheaper_by_row(model: Model, counts: Int[np.ndarray, " rows"]) -> bool:
    """Whether to prefill one row at a time, which feeds no padding and needs no program for the number of rows."""

    def cost(rows: int, count: int) -> int:
        return sum(rows * size + _pass_cost() for size in chunk_sizes(rows, count))

    if len(counts) == 1 or model.prompt_count is not None or mesh_of(one_weight(model)) is not None:
        return False
    together, apart = cost(len(counts), counts.max()), sum(cost(1, count) for count in counts)
    # With few rows, a small gain is not worth a compilation.
    return apart < together * (1.5 if len(counts) <= FEW_ROWS else 1)


@Program
def take_rows(cache: Cache, rows: Array) -> Cache:
    return cache.take(rows)


def _place_rows(cache: Cache, row: Array, other: Cache) -> Cache:
    return cache.place(row, other)


_place = Program(_place_rows, donate=0)


@Program
def fork(cache: Cache, *, width: int, slots: int, reorders: bool) -> Cache:
    forked = cache.fork(width, slots, reorders)
    require_memory(size_of(forked), f"a cache for {width} hypotheses of {slots:,} new tokens for each prompt")
    return forked


def positions_from(model: Model, start: Int[Tensor, " batch"], mask: Bool[Tensor, "batch n new"]) -> Array:
    """The positions of tokens that follow each other from `start`. Padding stays inside the model's table."""
    xp = numpy_for(start, mask)
    last = None if model.max_positions is None else model.max_positions - 1
    positions = xp.clip(start[:, None, None] + xp.arange(mask.shape[2]), 0, last)
    return xp.broadcast_to(positions, mask.shape).astype(np.int32)


def logits_of(model: Model, hidden: Tree) -> Array:
    logits = model.logits(hidden)
    if logits.shape != (expected := (*jax.tree.leaves(hidden)[0].shape[:-1], model.vocab_size)):
        raise ValueError(f"{type(model).__name__}.logits must return shape {expected}, got {logits.shape}")
    return logits.astype(jnp.float32)
