"""Which page of the pool holds which tokens, and who uses it. It is plain Python, and knows no model."""

import bisect
import collections
import dataclasses
import operator
from collections.abc import Hashable
from typing import cast

from jaxgen._core.sequences import common_length


@dataclasses.dataclass(eq=False, slots=True)
class Page:
    """Slots for consecutive tokens. It is found by its tokens as soon as it is allocated, and any user may fill it.

    Attributes:
        users: How many sequences hold it. With none, it is kept until its room is needed.
        filled: How many of its slots have been written, or will be by passes that were sent off.
        parent: In the prefix cache: the page before it, or for a first page a namespace. Otherwise `None`.
        tokens: The tokens that the prefix cache knows it by.
        source: A page that begins with `common` of its tokens, and is copied into it once those are written.
        released: The allocator's `clock` when its last user left.
    """

    shard: int
    index: int
    users: int = 1
    filled: int = 0
    parent: Hashable = None
    tokens: tuple[int, ...] = ()
    source: "Page | None" = None
    common: int = 0
    released: int = 0


_TOKENS = operator.attrgetter("tokens")


class PageAllocator:
    """Counts pages by reference, and finds those of a known start. Each shard of a mesh has its own.

    A namespace stands for all but the tokens that a page's contents depend on, such as the weights.

    Args:
        sizes: The numbers of pages in a shard that the pool may grow through.
        first: It skips the sizes below this one, where its limit allows.
        shortest: A start of fewer tokens is not worth sharing, unless it is a whole prompt.
        recent: The pool grows sooner than drop a page of the last so many requests.

    Attributes:
        limit: The size that the pool may grow to for now.
        last_resort: The size that it may grow to if it has no other page to give.
        clock: How many requests have ended.
    """

    def __init__(
        self, page_size: int, shards: int, sizes: list[int], first: int = 0, shortest: int = 1, recent: int = 0
    ) -> None:
        self.page_size, self.shards, self.shortest = page_size, shards, min(shortest, page_size)
        self.size, self.limit, self.last_resort, self.clock = 0, sizes[-1], 0, 0
        self._sizes, self._first, self._recent = sizes, first, recent
        self._free: list[list[int]] = [[] for _ in range(shards)]
        self._kept = [collections.OrderedDict[Page, None]() for _ in range(shards)]  # The least recently used first.
        self._children: dict[Hashable, list[Page]] = {}  # Each list is sorted by tokens.
        self._awaiting_source: dict[Page, None] = {}
        self._copies: dict[tuple[int, int], int] = {}  # From a shard and a target's index to its source's.

    @property
    def kept(self) -> int:
        return sum(map(len, self._kept))

    @property
    def used(self) -> int:
        return self.size * self.shards - sum(map(len, self._free)) - self.kept

    def has_room(self, shard: int, count: int) -> bool:
        """Whether so many more pages can be had."""
        unused = len(self._free[shard]) + len(self._kept[shard])
        return count <= unused + self._largest(max(self.limit, self.last_resort)) - self.size

    def grow_to(self, size: int) -> None:
        """Grows to the largest size that is not more than this one."""
        size = self._largest(size)
        for free in self._free:
            free[:0] = reversed(range(self.size, size))
        self.size = size

    def lookup(self, namespace: Hashable, tokens: list[int]) -> tuple[list[Page], int]:
        """The pages of the longest known start, and its length. The last page may agree only in part."""
        pages, length, parent = list[Page](), 0, namespace
        while length == len(pages) * self.page_size and length < len(tokens):
            parent, common = self._closest(parent, tuple(tokens[length : length + self.page_size]))
            if parent is None:
                break
            pages.append(parent)
            length += common
        return (pages, length) if length >= min(self.shortest, len(tokens)) else ([], 0)

    def allocate(self, shard: int, namespace: Hashable, tokens: list[int], slots: int) -> tuple[list[Page], int]:
        """Pages with so many slots that begin with `tokens`, and how many of those were known."""
        pages, known = self.lookup(namespace, tokens)
        source = pages.pop() if known % self.page_size else None
        for page in pages:
            self._hold(page)
        if source is not None:
            # The last token of a sequence is fed by its first step, so no copy waits for it.
            common = min(known, slots - 1) - len(pages) * self.page_size
            pages.append(self._continued(source, known % self.page_size, common))
        while len(pages) * self.page_size < slots:
            pages.append(self.new_page(shard))
        self._remember(namespace, tokens, pages)
        return pages, known

    def new_page(self, shard: int) -> Page:
        """A free page; else the least recently used of those that are kept, or one that the pool has grown by."""
        free, oldest = self._free[shard], next(iter(self._kept[shard]), None)
        if not free and (oldest is None or self.clock - oldest.released < self._recent):
            larger = next((size for size in self._sizes if size > self.size), 0)
            self.grow_to(min(self.limit, max(larger, self._first)))
            if not free and oldest is None:
                self.grow_to(min(self.last_resort, larger))
        if not free and oldest is None:
            raise MemoryError("the engine's cache is full")
        if not free:
            self._forget([cast(Page, oldest)])
        return Page(shard, free.pop())

    def readable(self, pages: list[Page]) -> tuple[list[Page], int]:
        """The pages to fill and to read for now, and how far. A page that awaits a copy is replaced by its source."""
        for column, page in enumerate(pages if self._awaiting_source else ()):
            first, common = page, 0
            while first.source is not None:
                common, first = first.common, first.source
            if first is not page:
                return [*pages[:column], first], column * self.page_size + common
        return pages, len(pages) * self.page_size

    def filled(self, pages: list[Page]) -> int:
        """How many tokens these pages hold with no gap."""
        gaps = (at * self.page_size + page.filled for at, page in enumerate(pages) if page.filled < self.page_size)
        return next(gaps, len(pages) * self.page_size)

    def fill(self, pages: list[Page], start: int, end: int) -> list[int]:
        """Marks positions as written. It returns the index of each one's page, or -1 if that has it already."""
        targets: list[int] = []
        for column in range(start // self.page_size, -(-end // self.page_size)):
            page, offset = pages[column], column * self.page_size
            first, last = max(start - offset, 0), min(end - offset, self.page_size)
            written = min(max(page.filled, first), last)
            targets += [-1] * (written - first) + [page.index] * (last - written)
            page.filled = max(page.filled, last)
        return targets

    def take_copies(self) -> dict[tuple[int, int], int]:
        """The copies to make, all at once, before the next pass: from a shard and a target's index to its source's."""
        for page in list(self._awaiting_source):
            if (source := page.source) is not None and source.filled >= page.common:
                self._copy(source.index, page, page.common)
                self._drop_source(page)
        copies, self._copies = self._copies, {}
        return copies

    def exchange(self, old: list[Page], new: list[Page]) -> None:
        """Holds the new pages in place of the old ones."""
        for page in new:
            self._hold(page)
        self.release(old)

    def keep(self, namespace: Hashable, tokens: list[int], pages: list[Page], fed: int) -> None:
        """Releases pages that hold the first `fed` of these tokens, for later requests to find."""
        for column, page in enumerate(pages):
            page.filled = max(page.filled, min(fed - column * self.page_size, self.page_size))
        path = self._remember(namespace, tokens, pages)
        self.exchange(pages, path)
        self.release(path)

    def release(self, pages: list[Page]) -> None:
        for page in reversed(pages):  # So that a page is dropped before those that it follows.
            page.users -= 1
            if page.users:
                continue
            self._drop_source(page)
            self._kept[page.shard][page], page.released = None, self.clock
            if page.parent is None or not page.filled:
                self._forget([page])

    def forget_all(self) -> None:
        """Empties the prefix cache. Pages that are in use stay with their users."""
        self._forget([page for pages in self._children.values() for page in pages])

    def _largest(self, most: int) -> int:
        return max([self.size, *(size for size in self._sizes if size <= most)])

    def _continued(self, source: Page, known: int, common: int) -> Page:
        """A page of one's own that begins as `source` does. If that is unused and has no other tokens, it is itself."""
        if not source.users and known == len(source.tokens):
            self._hold(source)
            source.filled = min(source.filled, known)
            return source
        while source.source is not None and common <= source.common:
            source = source.source
        if source.users and source.filled < common:
            page = self.new_page(source.shard)
            page.source, page.common, self._awaiting_source[page] = source, common, None
            self._hold(source)
            return page
        # The new page may be the very source, if that is the last to be had.
        index, filled = source.index, min(common, source.filled)
        self._copy(index, page := self.new_page(source.shard), filled)
        return page

    def _copy(self, source: int, target: Page, filled: int) -> None:
        if filled:
            self._copies[target.shard, target.index] = self._copies.get((target.shard, source), source)
            target.filled = filled

    def _drop_source(self, page: Page) -> None:
        if (source := page.source) is not None:
            page.source = None
            del self._awaiting_source[page]
            self.release([source])

    def _hold(self, page: Page) -> None:
        page.users += 1
        self._kept[page.shard].pop(page, None)

    def _closest(self, parent: Hashable, tokens: tuple[int, ...]) -> tuple[Page | None, int]:
        """The page after `parent` that agrees with these tokens for longest, and for how long."""
        siblings = self._children.get(parent, [])
        at = bisect.bisect_left(siblings, tokens, key=_TOKENS)
        pairs = ((page, common_length(page.tokens, tokens)) for page in siblings[max(at - 1, 0) : at + 1])
        page, common = max(pairs, key=operator.itemgetter(1), default=(None, 0))
        return page if common else None, common

    def _remember(self, namespace: Hashable, tokens: list[int], pages: list[Page]) -> list[Page]:
        """Enters pages in the prefix cache. It returns those by which the tokens are now found, which may be others."""
        path: list[Page] = []
        for page, start in zip(pages, range(0, len(tokens), self.page_size), strict=False):
            parent, own = path[-1] if path else namespace, tuple(tokens[start : start + self.page_size])
            other, common = self._closest(parent, own)
            if other is None or common < len(own):
                self._unlink(other := page)
                page.parent, page.tokens = parent, own
                bisect.insort(self._children.setdefault(parent, []), page, key=_TOKENS)
            path.append(other)
        return path

    def _forget(self, pages: list[Page]) -> None:
        """Takes pages out of the prefix cache, with all that follow them, and frees those that nobody uses."""
        while pages:
            self._unlink(page := pages.pop())
            pages += self._children.get(page, ())
            if self._kept[page.shard].pop(page, False) is None:
                self._free[page.shard].append(page.index)

    def _unlink(self, page: Page) -> None:
        if page.parent is not None:
            self._children[page.parent].remove(page)
            if not self._children[page.parent]:
                del self._children[page.parent]
            page.parent = None
