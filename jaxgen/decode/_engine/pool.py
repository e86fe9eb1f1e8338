"""The pool: the pages on the device, the snapshots of states that go with them, and when those are stale."""

import dataclasses
import threading
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxgen._core.buckets import power_of_two
from jaxgen._core.flat import Flat, Snapshot, tree_of
from jaxgen._core.mesh import DATA, data_shards, mesh_of, on_mesh
from jaxgen._core.programs import Program
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._engine.footprint import Footprint
from jaxgen.decode._engine.job import Job, StateSize
from jaxgen.decode._engine.pages import Page, PageAllocator
from jaxgen.decode._engine.weights import PagedCache, Weights

_SHARED_STARTS = 8
"""The pool keeps at least so many snapshots at points where prompts part."""


@dataclasses.dataclass(eq=False)
class StateSnapshot:
    """A row's state after the first `fed` of some tokens. Nobody may change it or give its memory away.

    Attributes:
        state: It has a row for each shard, of which that of its sequence's shard counts.
        is_start: Whether several prompts are known to go on from here.
        earliest: The shortest length that it can be rewound to, once that has been asked.
    """

    namespace: Hashable
    tokens: list[int]
    fed: int
    state: Cache
    size: StateSize
    row_bytes: int
    is_start: bool = False
    earliest: int | None = None


class Pool:
    """All that outlives a request. A session's calls share one.

    Args:
        recent: The caches of so many of the latest requests are kept, if there is room.
        shortest: As for `PageAllocator`.

    Attributes:
        snapshots: The least recently used first.
        is_changing: Set while its arrays and its pages may not agree, so that an interruption is noticed.
    """

    def __init__(self, footprint: Footprint, recent: int, shortest: int) -> None:
        self.footprint, self.recent, self._shortest = footprint, recent, shortest
        self.lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        """Frees everything. Sequences that held its pages must start again."""
        sizes = self.footprint
        self.pages = PageAllocator(
            sizes.page_size, sizes.shards, sizes.pool_sizes, sizes.first_pool, self._shortest, self.recent
        )
        self.snapshots: list[StateSnapshot] = []
        self.free_arrays()
        self.is_changing = False

    def free_arrays(self) -> None:
        self.held: list[Any] | Flat[list[Any]] = []
        self._size = 0

    @property
    def layers(self) -> list[Any]:
        """The pages of each layer, which the caller may replace. After a pass they are `held` flat."""
        self.held = tree_of(self.held)
        return self.held

    @property
    def size_in_bytes(self) -> int:
        return self.pages.size * self.pages.shards * self.footprint.page_bytes

    @property
    def kept_bytes(self) -> int:
        return self.pages.kept * self.footprint.page_bytes + sum(each.row_bytes for each in list(self.snapshots))

    def crowds_out(self, job: Job) -> bool:
        """Whether it has grown into the room that this job, or any usual one, needs for its rows."""
        footprint = self.footprint
        if not (footprint.has_state and self.size_in_bytes):
            return False
        state = footprint.state(footprint.state_size(job), job.request.inputs.features)
        left = footprint.room - len(job.sequences) * state.row_bytes * footprint.shards
        return self.pages.size > footprint.usual_pool > 0 or self.size_in_bytes > left

    @property
    def table_width(self) -> int:
        """The most pages that one row can have."""
        longest = self.footprint.max_positions or 2**30
        return min(self.pages.size, -(-longest // self.pages.page_size))

    def prepare(self, weights: Weights) -> None:
        """Makes the arrays as large as the allocator has grown, and makes the copies of pages that are due.

        That goes a layer at a time. Layers then share a program, and only one is ever held twice.
        """
        pages, copies = self.pages, self.pages.take_copies()
        if not self._size and self.footprint.pages:
            # A small first pool is uploaded, which saves a compilation. A large one is made on the device.
            self._size = 1 if self.footprint.is_bounded or pages.size != self.footprint.first_pool else pages.size
            zeros = jax.tree.map(
                lambda x: np.zeros((self._size * x.shape[0], *x.shape[1:]), x.dtype), self.footprint.pages
            )
            self.held = weights.put(zeros, DATA)
        if self._size < pages.size:
            for at, layer in enumerate(self.layers):
                self.layers[at] = _grown(layer, size=pages.size)
            self._size = pages.size
        if copies:
            moves = [[(old, new) for (at, new), old in copies.items() if at == shard] for shard in range(pages.shards)]
            self.copy(weights, moves)

    def copy(self, weights: Weights, moves: list[list[tuple[int, int]]]) -> None:
        """Copies pages, all at once. `moves` has a source and a target for each copy in each shard."""
        count = copy_count(max(map(len, moves)))
        padded = np.array([own + [(0, self.pages.size)] * (count - len(own)) for own in moves], np.int32)
        index = weights.put(padded, DATA)
        for at, layer in enumerate(self.layers):
            self.layers[at] = _copy_pages(layer, index)

    def write(self, layers: list[Cache], pages: list[Page], length: int) -> None:
        """Fills those of a sequence's pages that lack some of the first `length` tokens, from the layers of one row."""
        size, count = self.pages.page_size, self.pages.size * self.pages.shards
        targets = np.full(power_of_two(-(-length // size), 16), count, np.int32)
        for column, page in enumerate(pages):
            if page.filled < (filled := min(length - column * size, size)):
                page.filled, targets[column] = filled, page.shard * self.pages.size + page.index
        if (targets < count).any():
            for at, layer in enumerate(layers):
                self.layers[at] = _write_pages(self.layers[at], layer, targets, size=size)

    def read(self, pages: list[Page], length: int, slots: int) -> list[Cache]:
        """A sequence's pages as the layers of one row, with at least so many slots."""
        index = np.resize(
            [page.shard * self.pages.size + page.index for page in pages], -(-slots // self.pages.page_size)
        )
        return [_read_pages(layer, index.astype(np.int32), np.array([length], np.int32)) for layer in self.layers]

    def run(
        self,
        weights: Weights,
        model: Snapshot[Model],
        layers: Any,
        feed: Array,
        chosen: Any,
        state: Any,
        table: Any,
        images: Any = None,
    ) -> tuple[PagedCache, Any]:
        """`Weights.run` over these pages."""
        memory, seen = weights.run(
            model, layers, feed, chosen, PagedCache.of(state, self.held, table), self.pages.page_size, images
        )
        self.held = memory.layers
        return memory, seen

    def keep(self, snapshot: StateSnapshot) -> None:
        """Starts and ends are bounded apart, so that many results do not push out the start that they share."""
        if snapshot.namespace is not None:
            self.snapshots.append(snapshot)
            alike = [other for other in self.snapshots if other.is_start == snapshot.is_start]
            if len(alike) > max(self.recent, _SHARED_STARTS if snapshot.is_start else 1):
                self.snapshots.remove(alike[0])

    def trim(self, room: float) -> None:
        """Drops snapshots until they take at most so many bytes."""
        while self.snapshots and sum(each.row_bytes for each in self.snapshots) * self.pages.shards > room:
            del self.snapshots[0]


def copy_count(needed: int) -> int:
    """16, 64, 256, ...: the numbers of copies that are compiled."""
    return 4 ** max(-(-(needed - 1).bit_length() // 2), 2)


def copied(layer: Any, moves: Int[Array, "shards count 2"]) -> Any:
    """Copies pages within each shard, from the first index to the second. A target past the end is skipped."""

    def in_shard(pages: Array, moves: Array) -> Array:
        return pages.at[moves[:, 1]].set(jnp.take(pages, moves[:, 0], axis=0, mode="clip"), mode="drop")

    def in_leaf(leaf: Array) -> Array:
        return jax.vmap(in_shard)(leaf.reshape(len(moves), -1, *leaf.shape[1:]), moves).reshape(leaf.shape)

    return on_mesh(mesh_of(layer), jax.tree.map(in_leaf, layer))


def _written(pages: Any, layer: Cache, targets: Array, *, size: int) -> Any:
    def in_leaf(held: Array, new: Array) -> Array:
        return held.at[targets].set(jnp.take(new, np.arange(len(targets)), axis=0, mode="clip"), mode="drop")

    return on_mesh(mesh_of(pages), jax.tree.map(in_leaf, pages, on_mesh(mesh_of(pages), layer).to_pages(size)))


_copy_pages, _write_pages = Program(copied, donate=0), Program(_written, donate=0)


@Program
def _read_pages(pages: Any, index: Array, length: Array) -> Cache:
    return jax.tree.map(lambda leaf: leaf[index], pages).to_row(length)


@Program
def _grown(layer: Any, *, size: int) -> Any:
    """With so many pages in each shard."""
    shards = data_shards(mesh_of(layer))

    def padded(leaf: Array) -> Array:
        leaf = leaf.reshape(shards, -1, *leaf.shape[1:])
        return jnp.pad(leaf, [(0, 0), (0, size - leaf.shape[1])] + [(0, 0)] * (leaf.ndim - 2)).reshape(
            -1, *leaf.shape[2:]
        )

    return on_mesh(mesh_of(layer), jax.tree.map(padded, layer))


class KeptPool:
    """Holds a pool from one call of a session to the next, for as long as the model stays as it is."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._stamp: int | None = None
        self.pool: Pool | None = None

    def check(self, stamp: int) -> None:
        """Drops the pool if another model has filled it. Calls that are under way keep it for themselves."""
        if stamp != self._stamp:
            self._stamp, self.pool = stamp, None
