"""The model as the engine holds it, and its pass over the pool."""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Int

from jaxgen._core.flat import Flat, Snapshot, flattened, kept_flat
from jaxgen._core.mesh import DATA, data_shards, mesh_of, on_mesh, shard, spans_hosts, spec
from jaxgen._core.programs import Program, is_tracing
from jaxgen._protocols.cache import Cache, PageTable
from jaxgen._protocols.images import Fed, ImageVectors, Mixed
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.prediction import Prediction
from jaxgen.decode._engine.stamp import stamp_of
from jaxgen.decode._prefilling.feed import logits_of
from jaxgen.decode._request.inputs import checked_snapshot
from jaxgen.decode._request.outputs import Layers
from jaxgen.decode._request.prefix import Maker

T = TypeVar("T")

NOTHING = -1
"""In a feed, no token or no page. The token `NOTHING - 1 - row` stands for the one last chosen for that row."""

_SHALLOW = 48
"""A model of up to so many arrays compiles as fast whole as by blocks."""

_SHORT_JOB = 512
"""On a CPU a pass by blocks is only a fifth slower than a whole one, and compiling takes cores from it. So a process
with no lasting engine compiles as little as it can for so many steps, and a whole pass only after so many of its shape.
"""


class PagedCache(NamedTuple):
    """What a pass updates in place: the part of the cache that is in rows, the layers in pages, and the table.

    The first two stay flat from one pass to the next.
    """

    state: Flat[Cache]
    layers: Flat[list[Any]]
    table: PageTable

    @classmethod
    def of(cls, state: Cache | Flat[Cache], layers: list[Any] | Flat[list[Any]], table: PageTable) -> "PagedCache":
        return cls(kept_flat(state), kept_flat(layers), table)


@dataclasses.dataclass
class History:
    """What this process has run for models of one shape.

    Attributes:
        steps: The decoding passes, by their numbers of rows and of columns in the feed.
        has_tiles: Whether rows have shared enough pages to read them together.
    """

    steps: collections.Counter[tuple[int, ...]] = dataclasses.field(default_factory=collections.Counter)
    has_tiles: bool = False
    row_counts: set[int] = dataclasses.field(default_factory=set)

    @property
    def is_long(self) -> bool:
        return self.steps.total() >= _SHORT_JOB


@functools.lru_cache(maxsize=16)
def _history(maker: Maker) -> History:
    return History()


class Weights(Snapshot[Model]):
    """A model as it is at one moment. NumPy arrays among its leaves are copied, since they could change.

    Args:
        is_lasting: Whether there will be so many steps that every compilation repays itself.
    """

    def __init__(self, model: Model, is_lasting: bool = True) -> None:
        given = checked_snapshot(model).flat
        if is_tracing() or any(isinstance(leaf, jax.core.Tracer) for leaf in given.leaves):
            raise TypeError("the engine and generate_many run from Python; inside jit, use generate")
        leaves = [jax.device_put(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf for leaf in given.leaves]
        super().__init__(given.outline.unflatten(leaves))
        self.variants = weakref.WeakValueDictionary[int, Any]()  # The variants that requests hold, by their stamps.
        self.stamps = stamp_of(given), stamp_of(self.flat)  # They differ only if arrays were copied.
        with self.in_use():
            self.model, self.maker = self.tree, Maker.of(self.tree)
        self.history, self.shards = _history(self.maker), data_shards(mesh_of(self.leaves[:1]))
        self._sharding = next((x.sharding for x in self.leaves if isinstance(x, jax.Array) and x.committed), None)
        self.anchor: Any = self.put(np.zeros((), np.int32))  # It places a program that is given no weight.
        # Several hosts must run the same programs at the same time, whatever else each has run.
        self.compiles_at_once = len(self.leaves) <= _SHALLOW or spans_hosts(self.leaves)
        self.is_lasting = is_lasting or spans_hosts(self.leaves) or jax.default_backend() != "cpu"

    @property
    def layout(self) -> Hashable:
        """Weights with the same layout run on the same compiled programs."""
        return self.flat.outline

    def for_one_call(self, rows: np.ndarray) -> Any:
        """`put`, for an array that programs read once or twice. On one device, a call uploads it sooner itself."""
        return self.put(rows, DATA) if isinstance(self._sharding, NamedSharding) else rows

    def put(self, tree: T, *axes: str) -> T:
        """Uploads arrays to the devices of the weights, placed as results are, so that both fit one program."""
        if not isinstance(own := self._sharding, NamedSharding):
            return jax.device_put(tree, own)

        def placed(array: np.ndarray) -> Array:
            sharding = NamedSharding(own.mesh, spec(own.mesh, array.shape, axes))
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(placed, tree)

    def run(
        self,
        model: Snapshot[Model],
        layers: Layers | None,
        feed: Array,
        chosen: Array | None,
        memory: PagedCache,
        page_size: int,
        images: ImageVectors | None = None,
    ) -> tuple[PagedCache, Any]:
        """One pass of these weights or of a variant, as in `paged_pass`. It takes over `memory`.

        Until the whole pass has been compiled, in a thread, Python calls one compiled block for each layer.
        """
        arguments = model.flat, *map(flattened, (layers, feed, chosen, memory, images))
        if layers is not None:
            self.history.steps[feed.shape] += 1
        if self.compiles_at_once or run_paged_pass.is_compiled(*arguments, page_size=page_size):
            return run_paged_pass(*arguments, page_size=page_size)
        repays = self.is_lasting or self.history.steps[feed.shape] >= _SHORT_JOB
        # A CPU spends so long on a chunk of a prompt that the calls of the blocks do not count.
        if repays and (layers is not None or jax.default_backend() != "cpu"):
            run_paged_pass.compile_in_thread(*arguments, page_size=page_size)
        last, state, pool = self.model.max_positions, memory.state.tree, memory.layers.tree
        inputs, tables = _run_unpack(feed, chosen, memory.table, images, size=page_size, last=last, copies=len(pool))
        cache = merge(state, [pages.with_table(own) for pages, own in zip(pool, tables, strict=False)])
        with model.in_use():
            if layers is None:
                cache, seen = model.tree.call_compiled(*inputs, cache, hidden=False)[1], None
            else:
                hidden, states, cache = layers.call_compiled(model.tree, *inputs, cache)
                seen = Prediction(_logits(model.flat, hidden), states)
        return PagedCache.of(*_apart(cache, state, bool(pool)), tables[-1].replace(targets=None)), seen


def paged_pass(
    model: Model,
    layers: Layers | None,
    feed: Int[Array, "rows columns"],
    chosen: Int[Array, "2 many"] | None,
    memory: PagedCache,
    images: ImageVectors | None = None,
    *,
    page_size: int,
) -> tuple[PagedCache, Prediction | None]:
    """The model's pass for rows that each have their own pages.

    Args:
        layers: `None` for a prefill, which computes no logits.
        feed: The step's one upload. For each row: its first position, its new tokens, and the page that each goes to.
        chosen: Its first line has the token that was last chosen for each row, or `NOTHING` if the row has ended.
        images: In a prefill, the vectors among the new tokens.
    """
    inputs, (table,) = _unpack(feed, chosen, memory.table, images, size=page_size, last=model.max_positions, copies=0)
    state, pool = memory.state.tree, memory.layers.tree
    cache = merge(state, [pages.with_table(table) for pages in pool])
    hidden, states, cache = (layers or Layers()).call(model, *inputs, cache)
    seen = None if layers is None else Prediction(logits_of(model, hidden), states)
    state, pool = on_mesh(mesh_of(feed), _apart(cache, state, bool(pool)))
    return PagedCache.of(state, pool, table.replace(targets=None)), shard(mesh_of(feed), seen, DATA)


def _unpack(
    feed: Array,
    chosen: Array | None,
    table: PageTable,
    images: ImageVectors | None,
    *,
    size: int,
    last: int | None,
    copies: int,
) -> tuple[tuple[Fed, Array, Array], list[PageTable]]:
    """The model's inputs, and the table with the feed's pages in it: once, and a copy for each block to use up."""
    start, (tokens, targets) = feed[:, :1], jnp.split(feed[:, 1:], 2, axis=1)
    positions, pages = jnp.clip(start + np.arange(tokens.shape[1]), 0, None if last is None else last - 1), table.pages
    if chosen is not None:  # A prefill's table is whole already.
        tokens = jnp.where(tokens < NOTHING, jnp.take(chosen[0], NOTHING - 1 - tokens, mode="clip"), tokens)
        for position, target in zip(positions.T[..., None], targets.T[..., None], strict=True):
            pages = jnp.where((np.arange(pages.shape[1]) == position // size) & (target >= 0), target, pages)
    ids = jnp.maximum(tokens, 0)[:, None]
    inputs = ids if images is None else Mixed(ids, images), positions[:, None], (tokens >= 0)[:, None]
    table = table.replace(pages=pages, targets=targets)
    return shard(mesh_of(feed), (inputs, [jax.tree.map(jnp.copy, table) for _ in range(copies + 1)]), DATA)


def _apart(cache: Cache, old_state: Cache, has_pages: bool) -> tuple[Cache, list[Any]]:
    """After a pass: the state, and the layers in pages."""
    state, layers = split(cache, old_state) if has_pages else (cache, [])
    return state, [pages.with_table(None) for pages in layers]


run_paged_pass, _run_unpack, _logits = Program(paged_pass, donate=4), Program(_unpack), Program(logits_of)


class _InPages(Cache):
    """Stands in a cache where a layer's keys and values are in the pool."""


def split(cache: Cache, like: Cache | None = None) -> tuple[Cache, list[Any]]:
    """The cache without its pageable layers, and those layers. With `like`, the layers are where that lacks them."""
    outline, structure = jax.tree.flatten(cache if like is None else like, is_leaf=_is_layer)
    pairs = list(zip(map(_is_layer, outline), cast(Any, structure).flatten_up_to(cache), strict=True))
    state = jax.tree.unflatten(structure, [_InPages() if is_layer else part for is_layer, part in pairs])
    return state, [part for is_layer, part in pairs if is_layer]


def split_for(model: Model, cache: Cache) -> tuple[Cache, list[Any]]:
    """`split`, if the model lets its cache be paged."""
    return split(cache) if model.resizable_cache else (cache, [])


def merge(state: Cache, layers: list[Any]) -> Cache:
    """The inverse of `split`."""
    each = iter(layers)
    if not layers:
        return state
    return jax.tree.map(lambda part: next(each) if _is_layer(part) else part, state, is_leaf=_is_layer)


def _is_layer(part: object) -> bool:
    return isinstance(part, _InPages) or (isinstance(part, Cache) and part.is_pageable)
