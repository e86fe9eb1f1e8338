"""A cache whose rows are filled, emptied and moved one at a time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.buckets import power_of_two
from jaxgen._core.programs import Program
from jaxgen._protocols.cache import Cache, widened
from jaxgen.decode._decoding.start import grown
from jaxgen.decode._prefilling.feed import take_rows


class RowCache:
    """It has as many slots as its longest row has needed.

    Attributes:
        slots: Those that each hypothesis owns.
    """

    def __init__(self, cache: Cache, rows: int, slots: int) -> None:
        self.cache, self._rows, self.slots = cache, rows, slots

    def take(self, index: np.ndarray) -> None:
        """Row i becomes what row `index[i]` was."""
        if self._has_arrays and not np.array_equal(index, np.arange(self._rows)):
            self.cache = take_rows(self.cache, index)
        self._rows = len(index)

    def place(self, other: "RowCache", sources: Sequence[int], targets: Sequence[int]) -> None:
        """Overwrites rows with those of another cache."""
        self.slots = max(self.slots, other.slots)
        if not self._has_arrays:
            return
        pairs = zip(jax.tree.leaves(self.cache), jax.tree.leaves(other.cache), strict=True)
        if any(size < theirs for a, b in pairs for size, theirs in zip(a.shape[1:], b.shape[1:], strict=True)):
            self.cache = _widened(self.cache, other.cache)
        moves = np.zeros((2, self._rows), np.int32)
        moves[:, : len(sources)] = sources, targets
        self.cache = _place(self.cache, other.cache, moves, np.int32(len(sources)))

    def make_room(self, slots: int, guesses: int) -> None:
        """Doubles the slots until there are so many. Only a `resizable_cache` starts with fewer than it will need."""
        if slots > self.slots:
            more, self.slots = power_of_two(slots) - self.slots, power_of_two(slots)
            self.cache = grown(self.cache, slots=more, guesses=guesses) if self._has_arrays else self.cache

    @property
    def _has_arrays(self) -> bool:
        return bool(jax.tree.leaves(self.cache))


def gathered(
    held: RowCache | None, new: RowCache, sources: Sequence[int], targets: Sequence[int], rows: int
) -> RowCache:
    """`held`, with rows of `new` in it. The first rows of all are taken over without a copy, if they are in order."""
    if held is not None:
        held.place(new, sources, targets)
        return held
    index = np.minimum(np.arange(rows, dtype=np.int32), new._rows - 1)
    index[list(targets)] = sources
    first = RowCache(new.cache, new._rows, new.slots)
    first.take(index)
    return first


_widened = Program(widened)


def _place_rows(cache: Cache, other: Cache, moves: Array, count: Array) -> Cache:
    def place(index: Array, cache: Cache) -> Cache:
        return cache.place(moves[1, index], other.take(moves[0, index][None]))

    return jax.lax.fori_loop(jnp.int32(0), count, place, cache)


_place = Program(_place_rows, donate=0)
