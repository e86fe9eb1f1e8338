"""Prefixes that are kept for later requests, and the one rule that says when they are stale."""

import collections
import dataclasses
import itertools
import weakref
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgen._protocols.model import Model
from jaxgen.decode._prefilling.feed import Work
from jaxgen.decode._prefilling.prefill import prefilling
from jaxgen.decode._request.inputs import Batch
from jaxgen.decode._request.prefix import Prefix

SHORTEST_START = 32
"""Prefilling fewer tokens takes about as long as the extra programs that would share them."""

LONG_START = 128
"""A start of so many tokens, and as many as the budget, is held once for all that go on from it.

A shorter one is copied into each row, which can then share a pass with any other, and ends by itself.
"""


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two rows agree on, from their first."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def common_start(rows: Sequence[list[int]]) -> int:
    """How many tokens all rows agree on."""
    return common_length(min(rows, default=[]), max(rows, default=[]))


def can_share(model: Model, longest: int) -> bool:
    """Whether the start of a text of up to so many tokens has the same cache whatever follows it.

    An encoder looks ahead, and past a limit some rotary positions depend on the length of the whole text.
    """
    return not model.is_encoder_decoder and longest <= (model.rope_switch_length or longest)


def shared_starts(rows: Sequence[list[int]], overhead: int = 0) -> list[tuple[int, ...]]:
    """For each row, the lengths of the starts that are worth prefilling once for it and others, the shortest first.

    `overhead` is what one more start costs, counted in tokens.
    """
    found: list[tuple[int, ...]] = [()] * len(rows)
    order = sorted((index for index, row in enumerate(rows) if len(row) >= SHORTEST_START), key=rows.__getitem__)
    branches: list[tuple[tuple[int, ...], list[int]]] = [((), order)] if order else []
    while branches:  # A walk of the rows' trie.
        lengths, members = branches.pop()
        depth = common_length(rows[members[0]], rows[members[-1]])
        gain = depth - max(lengths, default=0)
        if len(members) > 1 and gain >= SHORTEST_START and (len(members) - 1) * gain >= overhead:
            lengths = (*lengths, depth)
        following = {index: rows[index][depth : depth + 1] for index in members}
        for token, group in itertools.groupby(members, following.__getitem__):
            if len(branch := list(group)) > 1 and token:
                branches.append((lengths, branch))
            for index in branch:
                found[index] = lengths
    return found


class _Stamp:
    """All that a cache depends on: the structure of a model, which includes its static attributes, and each leaf.

    A JAX array cannot change, so it counts by identity. Any other leaf can, so it counts by value.
    """

    def __init__(self, model: Model) -> None:
        leaves, structure = jax.tree.flatten(model)
        self._structure: object = structure
        self._arrays = [weakref.ref(leaf) for leaf in leaves if isinstance(leaf, jax.Array)]
        self._values = [None if isinstance(leaf, jax.Array) else _digest(leaf) for leaf in leaves]

    def matches(self, other: "_Stamp") -> bool:
        if self._structure != other._structure or self._values != other._values:
            return False
        return all(one() is two() for one, two in zip(self._arrays, other._arrays, strict=True))


def _digest(leaf: Any) -> Hashable:
    array = np.ascontiguousarray(leaf)
    return array.shape, array.dtype, zlib.crc32(array.view(np.uint8).data) if array.size > 16 else array.tobytes()


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    ids: list[int]
    prefix: Prefix
    is_start: bool  # Whether others are known to go on from exactly here, so that no longer entry replaces it.


class Store:
    """The prefixes of one version of one model. It holds a bounded number, and drops the least recently used.

    Args:
        entries: How many it holds.
        shortest: Fewer tokens than this are neither kept nor reused, unless a caller asks for them as a start.
    """

    def __init__(self, entries: int = 8, shortest: int = SHORTEST_START) -> None:
        self._most, self._shortest = entries, shortest
        self._stamp: _Stamp | None = None
        self._shelf = Shelf(entries, shortest)

    def shelf_for(self, model: Model) -> "Shelf":
        """What is kept for the model as it is now. Work that began on other weights still has their shelf."""
        stamp = _Stamp(model)
        if self._stamp is None or not self._stamp.matches(stamp):
            self.clear()
            self._stamp = stamp
        return self._shelf

    def clear(self) -> None:
        self._shelf.trim(0)
        self._stamp, self._shelf = None, Shelf(self._most, self._shortest)


class Shelf:
    """The entries of a `Store`."""

    def __init__(self, most: int, shortest: int) -> None:
        self._most, self.shortest = most, shortest
        self._entries: collections.OrderedDict[_Entry, None] = collections.OrderedDict()

    def add(self, ids: list[int], prefix: Prefix, *, is_start: bool = False, rewinds: bool = False) -> None:
        """If the cache `rewinds`, the new entry replaces those that it begins with."""
        for entry in list(self._entries):
            if entry.ids == ids or (rewinds and not entry.is_start and entry.ids == ids[: len(entry.ids)]):
                is_start |= entry.is_start
                del self._entries[entry]
        self._entries[_Entry(ids, prefix, is_start)] = None
        while len(self._entries) > self._most:
            self._entries.popitem(last=False)

    def trim(self, tokens: int) -> None:
        """Drops entries until their caches have at most so many slots together."""
        while self._entries and sum(entry.prefix.tokens.shape[1] for entry in self._entries) > tokens:
            self._entries.popitem(last=False)

    def prefill(self, model: Model, ids: list[int], starts: Sequence[int]) -> Work[tuple[Prefix | None, int, int]]:
        """Finds the longest kept start of `ids`, and goes on through those of the lengths `starts`, keeping each.

        It returns the prefix, its length, and how much of that was kept before.
        """
        prefix, known, wanted = self._longest(ids, max(starts, default=0))
        length = known
        if prefix is not None and known in starts:
            self.add(ids[:known], prefix, is_start=True)
        for end in sorted(end for end in {*starts, wanted} if end > known):
            prefix, length = (yield from prefilling(model, Batch([ids[length:end]], prefix=prefix))), end
            self.add(ids[:end], prefix, is_start=True)
        return prefix, length, known

    def _longest(self, ids: list[int], start: int) -> tuple[Prefix | None, int, int]:
        """A prefix and its length; and a longer length that is shared with an entry that cannot go back to it, or 0."""
        matches = [(common_length(entry.ids, ids), entry) for entry in self._entries]
        # Rows that share a start can hold it once only if they all stop there, so a few tokens more are left unused.
        matches = [(start if start and start < n < start + SHORTEST_START else n, entry) for n, entry in matches]
        wanted = 0
        for length, entry in sorted(matches, key=lambda match: (-match[0], len(match[1].ids))):
            if not length or (length < self.shortest and length != start):
                break
            try:
                prefix = entry.prefix if length == len(entry.ids) else entry.prefix.truncate(length)
            except ValueError:  # A recurrent state, or a sliding window that has moved on.
                wanted = max(wanted, length)
                continue
            self._entries.move_to_end(entry)
            return prefix, length, wanted if wanted >= length + SHORTEST_START else 0
        return None, 0, wanted if wanted >= SHORTEST_START else 0
