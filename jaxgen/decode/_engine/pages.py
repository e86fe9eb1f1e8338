"""The pool of pages: the layers of a cache that can be paged, apart from those that stay in rows."""

from collections.abc import Hashable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array

from jaxgen._core.buckets import power_of_two
from jaxgen._core.programs import Program
from jaxgen._protocols.cache import Cache
from jaxgen.decode._engine.scheduler import PageTable


def page_size() -> int:
    """A CPU pays for every empty slot. An accelerator pays for each page's partial sums: see `make check-gpu`."""
    return 32 if jax.default_backend() == "cpu" else 128


class _Paged(Cache):
    """Stands in a cache where a layer's keys and values are in the pool."""


def split(cache: Cache, like: Cache | None = None) -> tuple[Cache, list[Any]]:
    """The cache without its pageable layers, and those layers. With `like`, the layers are where that lacks them."""
    outline, structure = jax.tree.flatten(cache if like is None else like, is_leaf=_is_layer)
    pairs = list(zip(map(_is_layer, outline), cast(Any, structure).flatten_up_to(cache), strict=True))
    rest = jax.tree.unflatten(structure, [_Paged() if is_layer else part for is_layer, part in pairs])
    return rest, [part for is_layer, part in pairs if is_layer]


def merge(rest: Cache, layers: Sequence[Any]) -> Cache:
    """The inverse of `split`."""
    each = iter(layers)
    return jax.tree.map(lambda part: next(each) if _is_layer(part) else part, rest, is_leaf=_is_layer)


def _is_layer(part: object) -> bool:
    return isinstance(part, _Paged) or (isinstance(part, Cache) and part.is_pageable)


class Pool:
    """Each operation runs a layer at a time. Layers then share its program, and only one is ever held twice."""

    def __init__(self, size: int, most_tokens: int) -> None:
        self.table = PageTable[Hashable](size, most_tokens)
        self.layers: list[Any] = []

    def reserve(self, tokens: dict[Any, int], *, may_shrink: bool = False) -> None:
        if (index := self.table.reserve(tokens, may_shrink=may_shrink)) is not None:
            for at in range(len(self.layers)):
                self.layers[at] = _take_pages(self.layers[at], index)

    def write(self, layers: Sequence[Any], slots: int, owners: Sequence[tuple[Hashable, int]]) -> None:
        """Copies rows of prefilled layers, each of so many slots, into the reserved pages of their owners."""
        size = self.table.page_size
        per_row, moves = -(-slots // size), []
        for owner, row in owners:
            moves += [(row * per_row + at, page) for at, page in enumerate(self.table.pages[owner][:per_row])]
        moves += [(0, self.table.size)] * (power_of_two(len(moves), 16) - len(moves))
        sources, targets = np.array(moves, np.int32).T
        if not self.layers:
            sources = np.zeros(self.table.size + 1, np.int32)
            sources[targets] = [source for source, _ in moves]
            self.layers = [_first_pages(layer, sources[:-1], size=size) for layer in layers]
            return
        for at, layer in enumerate(layers):
            self.layers[at] = _put_pages(self.layers[at], layer, sources, targets, size=size)

    def row_of(self, owner: Hashable, length: int, slots: int) -> list[Any]:
        """An owner's layers as caches of one row of `slots`, a multiple of the page size."""
        index = np.resize(np.array(self.table.pages[owner], np.int32), slots // self.table.page_size)
        return [_to_row(layer, index, np.array([length], np.int32)) for layer in self.layers]


@Program
def _take_pages(pages: Any, index: Array) -> Any:
    return pages.take(index)


@Program
def _first_pages(layer: Cache, sources: Array, *, size: int) -> Any:
    return layer.to_pages(size).take(sources)


def _put(pages: Any, layer: Cache, sources: Array, targets: Array, *, size: int) -> Any:
    return pages.put(targets, layer.to_pages(size).take(sources))


_put_pages = Program(_put, donate=0)


@Program
def _to_row(pages: Any, index: Array, length: Array) -> Any:
    return pages.take(index).to_row(length)
