"""What the engine's caches take in memory, and how `cache_tokens` is divided between pages and rows."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen._core.buckets import power_of_two
from jaxgen._core.errors import TooLongError
from jaxgen._core.memory import size_of
from jaxgen._core.mesh import mesh_of, on_mesh
from jaxgen._core.programs import Program
from jaxgen._core.types import Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._engine.job import Job, StateSize
from jaxgen.decode._engine.weights import Weights, split_for
from jaxgen.decode._request.footprint import room_for
from jaxgen.decode._request.shapes import FIRST_STAGE, ROOMY
from jaxgen.transforms._context import UNLIMITED

_FIRST_POOL, _GROWTH = 2048, 4
"""Without `cache_tokens`, the pool starts with so many tokens and grows by this factor. Each size is compiled."""


def page_size() -> int:
    """A CPU pays for every empty slot. An accelerator pays for each page's partial sums: see `make check-gpu`."""
    return 32 if jax.default_backend() == "cpu" else 128


def row_count(needed: int) -> int:
    """1, 4, 8, 16, ... A step for two rows mostly waits for the weights, so it is not worth a compilation."""
    return needed if needed <= 1 else power_of_two(needed, 4)


class StateLayout(NamedTuple):
    """The part of a cache that is not in pages: its shapes, those in a hashable form, and one row's bytes."""

    shapes: Cache
    key: Hashable
    row_bytes: int


class Footprint:
    """A token of `cache_tokens` stands for the bytes that one more token of a short text takes, in all layers.

    Args:
        features: For an encoder that reads no tokens, an example of its input.

    Attributes:
        room: The bytes that all requests together may take.
        most_bytes: Those that one request may take, if it runs alone.
        pages: The shapes of the pool's layers, with one page for each shard.
        pool_sizes: The numbers of pages in a shard that the pool may grow through.
        first_pool: The size to start with. The smaller ones are for requests whose states leave little room.
        usual_pool: The largest of those that leaves room for the rows' states.
        most_slots: A state with so many slots can take any number of tokens.
    """

    def __init__(self, weights: Weights, batch_size: int, cache_tokens: int | None, features: Tree = None) -> None:
        self._model = model = weights.model
        self.shards, self.max_positions, self.is_bounded = weights.shards, model.max_positions, cache_tokens is not None
        self._is_resizable, self._features = model.resizable_cache, features
        self._states: dict[Hashable, StateLayout] = {}
        source = int(model.is_encoder_decoder and features is None)
        one, two = (self._cache(StateSize(slots, source), features) for slots in (1, 2))
        self.token_bytes = max((_bytes(two) - _bytes(one)) or _bytes(one), 1) / weights.shards
        self.most_bytes = room_for(model, one) if cache_tokens is None else cache_tokens * self.token_bytes
        # By default a request may take all of the memory, but several together leave some for the steps.
        self.room = self.most_bytes * (3 / 4 if cache_tokens is None else 1)
        self.cache_tokens = cache_tokens or int(min(self.room / self.token_bytes, UNLIMITED))

        state, layers = split_for(model, one)
        self.has_state, self._no_state = bool(jax.tree.leaves(state)), StateLayout(state, None, 0)
        # A small cache gets small pages and states, so that little of it is lost to rounding.
        fraction = power_of_two(self.cache_tokens // weights.shards + 1) // 128
        self.page_size = min(page_size(), max(fraction, 4)) if layers else UNLIMITED
        self._least_slots = min(32 if model.computes_empty_slots else ROOMY, max(4 * fraction, 4))
        self.pages = _page_shapes.trace(weights.anchor, layers, size=self.page_size)
        self.page_bytes = size_of(self.pages) // weights.shards
        self.most_slots = self._most_slots(state, source)

        # States get half of the room, or their part of a token if that is more, but no more than they could use.
        share = max(1 / 2, 1 - self.page_bytes / self.page_size / self.token_bytes)
        largest = self.state(StateSize(self.most_slots, source * ROOMY), features).row_bytes
        reserve = min(share * self.room, 8 * row_count(batch_size) * largest)
        self.usual_pool, most = self.pages_in(self.room - reserve), self.pages_in(self.most_bytes)
        first = max(min(_FIRST_POOL // self.page_size, most // 16), 1) if layers else 64
        steps = [first * _GROWTH**power for power in range(12) if first * _GROWTH**power < self.usual_pool]
        is_known = cache_tokens is not None and layers and not model.is_encoder_decoder
        sizes = {*([] if is_known else steps), self.usual_pool or most, most}
        self.first_pool = min(sizes)
        smaller = (_GROWTH**power for power in range(12) if _GROWTH**power < self.first_pool)
        self.pool_sizes = sorted(sizes.union(smaller if self.has_state else ()))
        # A pool may outlive these weights, and must not keep them in memory.
        self._model = jax.tree.map(_shape_of, model) if self.has_state else None  # type: ignore[assignment]

    def pages_in(self, size: float) -> int:
        """How many pages each shard has in a pool of so many bytes."""
        return int(min(size / self.page_bytes, UNLIMITED) // self.shards) if self.page_bytes else UNLIMITED

    def state(self, size: StateSize, features: Tree) -> StateLayout:
        if not self.has_state:
            return self._no_state
        name = size, *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(features))
        if name not in self._states:
            shapes = split_for(self._model, self._cache(size, features))[0]
            leaves, structure = jax.tree.flatten(shapes)
            key = structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
            self._states[name] = StateLayout(shapes, key, _bytes(shapes) // self.shards)
        return self._states[name]

    def state_size(self, job: Job) -> StateSize:
        """The size of state that a job needs for now. It is rounded up, unless the job would then not fit."""
        if not self.has_state:
            return StateSize()
        needed = max(one.end for one in job.sequences) + 1
        if self._is_resizable:  # It moves to a larger state when it has filled this one.
            needed = min(needed, max(FIRST_STAGE, 2 * max(len(one.tokens) for one in job.sequences)))
        if (prefix := job.request.inputs.prefix) is not None:
            needed = max(needed, prefix.tokens.shape[1])
        rounded = self.rounded(needed, job.source_length)
        fits = self.most_bytes_of(job, rounded) <= self.room
        return rounded if fits else StateSize(min(needed, self.most_slots), job.source_length)

    def rounded(self, slots: int, source: int) -> StateSize:
        source = source and power_of_two(source, min(self._least_slots, 32))
        return StateSize(min(power_of_two(slots, self._least_slots), self.most_slots), source)

    def most_bytes_of(self, job: Job, size: StateSize) -> float:
        """What a job's cache takes if it uses its whole budget. It has one shard's part of the room."""
        pages = 0
        for one in job.sequences:
            shared = (one.prompt_length - 1) // self.page_size if one.lane != job.sequences[0].lane else 0
            pages += -(-max(one.end, one.prompt_length) // self.page_size) - shared
        rows = len(job.sequences) * self.state(size, job.request.inputs.features).row_bytes
        return (pages * self.page_bytes + rows) * self.shards

    def require_room(self, job: Job) -> None:
        size, slots = self.state_size(job), max(one.end for one in job.sequences)
        if self.has_state and size.slots < min(slots, self.most_slots):
            whole = size._replace(slots=min(power_of_two(slots), self.most_slots))
            size = whole if self.most_bytes_of(job, whole) <= self.most_bytes else whole._replace(slots=slots)
        if (needed := self.most_bytes_of(job, size)) > self.most_bytes:
            tokens, room = math.ceil(needed / self.token_bytes), round(self.most_bytes / self.token_bytes)
            raise TooLongError(
                f"the prompt and its new tokens (max_new_tokens, max_length) may need a cache of {tokens:,} tokens, "
                f"and there is room for {room:,} (cache_tokens, or the device's memory)"
            )

    def _most_slots(self, smallest: Cache, source: int) -> int:
        most = self.max_positions or 2**20
        if not (self.has_state and self._is_resizable):
            return most if self.has_state else 1
        largest = self.state(StateSize(most, source), self._features).shapes
        pairs = zip(jax.tree.leaves(smallest), jax.tree.leaves(largest), strict=True)
        return max((b for x, y in pairs for a, b in zip(x.shape, y.shape, strict=True) if a != b), default=1)

    def _cache(self, size: StateSize, features: Tree) -> Cache:
        rows = self.shards
        source = source_of(np.zeros(size.source, np.int32), size, features, rows)
        return _cache_shapes.trace(self._model, source, rows=rows, slots=size.slots)


def source_of(ids: np.ndarray, size: StateSize, features: Tree, rows: int) -> tuple[Tree, Any] | None:
    """The arguments of `Model.encode`, with a row for each shard; `None` for a decoder."""
    if features is not None:
        return jax.tree.map(lambda leaf: np.asarray(leaf).repeat(rows, axis=0), features), None
    if not size.source:
        return None
    padded = np.pad(ids, (0, size.source - len(ids)))
    return np.tile(padded, (rows, 1)), np.tile(np.arange(size.source) < len(ids), (rows, 1))


def _shape_of(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) if isinstance(leaf, jax.Array) else leaf


def _bytes(cache: Tree) -> int:
    """The bytes of the keys, values and states, without the positions and lengths that go with them."""
    leaves = jax.tree.leaves(cache)
    return size_of([x for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact) or x.dtype == jnp.int8] or leaves)


@Program
def _cache_shapes(model: Model, source: Tree, *, rows: int, slots: int) -> Cache:
    return model.init_cache(rows, slots, None if source is None else model.encode(*source))


@Program
def _page_shapes(anchor: jax.Array, layers: list[Cache], *, size: int) -> list[Any]:
    return [layer.to_pages(size) for layer in on_mesh(mesh_of(anchor), layers)]
