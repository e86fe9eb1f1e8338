"""Decides which requests run, and in which rows and pages. It is plain Python, and knows no model."""

import collections
import heapq
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from jaxgen._core.buckets import power_of_two, rung

_PREFILLED_AT_ONCE = 8192
"""The most tokens that one admission prefills, unless one prompt has more. They are held twice for a moment."""

_PATIENCE, _PATIENCE_FOR_A_NEW_SIZE = 4, 48
"""How many steps a batch must have had rows to spare before it shrinks.

A new request may be about to take them. And compiling for a new size costs as much as many steps with rows to spare.
"""

_LEAST_POOL, _SMALL_POOL, _POOL_STEP = 1024, 2048, 8192
"""Each size of a pool is compiled, so a small one grows in large steps: from 1,024 tokens to 2,048, and then by up to a
quarter. A large one takes as long to read as the weights, so it grows by 8,192 tokens, or by up to a sixteenth.
"""


class Task(Protocol):
    """What the scheduler knows of a request."""

    @property
    def cost(self) -> int:
        """The tokens of cache that it needs for its next step."""

    def shares_with(self, other: Any) -> int:
        """How much of its cost it need not hold if it is prefilled together with another."""

    @property
    def can_pause(self) -> bool:
        """Whether its cost grows as it runs. If so, it can give up its cache and be prefilled again later."""


T = TypeVar("T", bound=Task)
Owner = TypeVar("Owner", bound=Hashable)


class Scheduler(Generic[T]):
    """First come, first served, so no request starves.

    Attributes:
        waiting: Those that hold no cache, the oldest first.
        running: Those that have been admitted, the oldest first.
    """

    def __init__(self, batch_size: int, cache_tokens: int) -> None:
        self.batch_size, self.cache_tokens = batch_size, cache_tokens
        self.waiting: collections.deque[T] = collections.deque()
        self.running: list[T] = []

    @property
    def free_tokens(self) -> int:
        return self.cache_tokens - sum(task.cost for task in self.running)

    def admit(self, headroom: int) -> list[T]:
        """Starts the oldest requests that fit. Each that can grow is left `headroom`, or it would be paused at once."""
        if not self.waiting or len(self.running) >= self.batch_size:
            return []
        admitted: list[T] = []
        free, allowance = self.free_tokens - headroom * sum(t.can_pause for t in self.running), _PREFILLED_AT_ONCE
        while self.waiting and len(self.running) < self.batch_size:
            cost = self.waiting[0].cost
            allowance -= cost - (self.waiting[0].shares_with(admitted[-1]) if admitted else 0)
            if (self.running and cost > free) or (admitted and allowance < 0):
                break
            admitted.append(task := self.waiting.popleft())
            self.running.append(task)
            free -= cost + headroom * task.can_pause
        return admitted

    def overflow(self) -> Iterator[T]:
        """Pauses the newest requests until the others' next step fits. One that is alone always goes on."""
        free = self.free_tokens
        for task in self.running[::-1]:
            if free < 0 and task.can_pause and len(self.running) > 1:
                free += task.cost
                self.requeue(task)
                yield task

    def requeue(self, task: T) -> None:
        """Puts a request at the head of the queue."""
        self.remove(task)
        self.waiting.appendleft(task)

    def remove(self, task: T) -> None:
        if task in self.running:
            self.running.remove(task)
        elif task in self.waiting:
            self.waiting.remove(task)


def row_ladder(count: int) -> int:
    """1, 4, 8, 12, 16, 24, ... A step for two rows mostly waits for the weights, so it is not worth a compilation."""
    return count if count <= 1 else power_of_two(count, 4) if count <= 8 else rung(count)


class Seats(Generic[Owner]):
    """Who has which row of some arrays. When their number changes, a method returns each new row's old index.

    Args:
        compiled: The numbers of rows that have been used before. It adds its own.
    """

    def __init__(self, compiled: set[int], ladder: Callable[[int], int] = row_ladder) -> None:
        self.rows: dict[Owner, int] = {}
        self.size, self._compiled, self._ladder, self._idle_steps = 0, compiled, ladder, 0

    def add(self, owners: Sequence[Owner]) -> np.ndarray | None:
        """Gives each owner the lowest free row."""
        before, least = self.size, self._ladder(len(self.rows) + len(owners))
        if least > before:
            self.size = next((size for size in range(least, 2 * least + 1) if size in self._compiled), least)
            self._compiled.add(self.size)
        self.rows.update(zip(owners, sorted(set(range(self.size)) - set(self.rows.values())), strict=False))
        return None if self.size == before else np.minimum(np.arange(self.size, dtype=np.int32), max(before - 1, 0))

    def shrink(self) -> np.ndarray | None:
        """Called once a step. Packs the owners into fewer rows, if that has been possible for a while."""
        size = self._ladder(len(self.rows))
        self._idle_steps = self._idle_steps + 1 if 0 < size < self.size else 0
        if self._idle_steps < _PATIENCE:
            return None
        if self._idle_steps < _PATIENCE_FOR_A_NEW_SIZE:
            size = next((size for size in range(size, self.size) if size in self._compiled), self.size)
        if size == self.size:
            return None
        self._compiled.add(size)
        index = np.zeros(size, np.int32)
        index[: len(self.rows)] = list(self.rows.values())
        self.rows, self.size, self._idle_steps = {owner: row for row, owner in enumerate(self.rows)}, size, 0
        return index


class PageTable(Generic[Owner]):
    """Who has which pages of a pool. The pool follows the tokens held, since a step reads all of it."""

    def __init__(self, page_size: int, most_tokens: int) -> None:
        self.page_size, self.size, self._most = page_size, 0, -(-most_tokens // page_size)
        self.pages: dict[Owner, list[int]] = {}
        self._free: list[int] = []

    def release(self, owner: Owner) -> None:
        for page in self.pages.pop(owner, ()):
            heapq.heappush(self._free, page)

    def reserve(self, tokens: Mapping[Owner, int], *, may_shrink: bool = False) -> np.ndarray | None:
        """Gives owners pages for so many tokens. If the pool's size changes, it returns each page's old index."""
        wanted = {
            owner: -(-count // self.page_size) - len(self.pages.get(owner, ())) for owner, count in tokens.items()
        }
        needed, index = self.size - len(self._free) + sum(more for more in wanted.values() if more > 0), None
        # With a tenth to spare, so that a pool that has just shrunk need not grow again at once.
        if needed > self.size or (may_shrink and self._size_for(needed + needed // 10) < self.size):
            index = self._pack(self._size_for(needed))
        for owner, more in wanted.items():
            self.pages.setdefault(owner, []).extend(heapq.heappop(self._free) for _ in range(more))
        return index

    def table(self, rows: Mapping[Owner, int]) -> np.ndarray:
        """For each page, its owner's row (-1 if it is free) and the position of its first slot."""
        owners, starts = [-1] * self.size, [0] * self.size
        for owner, pages in self.pages.items():
            for number, page in enumerate(pages):
                owners[page], starts[page] = rows[owner], number * self.page_size
        return np.array([owners, starts], np.int32)

    def _size_for(self, pages: int) -> int:
        top = power_of_two(tokens := max(pages, 1) * self.page_size, _LEAST_POOL)
        step = top if top <= _SMALL_POOL else max(min(top // 8, _POOL_STEP), top // 32)
        size = -(-tokens // step) * step // self.page_size
        return max(pages, min(size, self._most))

    def _pack(self, size: int) -> np.ndarray:
        old = [page for pages in self.pages.values() for page in pages]
        new = {page: index for index, page in enumerate(old)}
        self.pages = {owner: [new[page] for page in pages] for owner, pages in self.pages.items()}
        self.size, self._free = size, list(range(len(old), size))
        return np.array(old + [0] * (size - len(old)), np.int32)
