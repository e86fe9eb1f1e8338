"""Finds the starts that prompts share, and reads each one once."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from jaxgen import decode
from jaxgen._protocols.model import Model

_SHORTEST = 32  # Reading fewer tokens takes about as long as the extra call that would share them.
_KEPT = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """Tokens that some prompts begin with. They go on from those of `parent`, which more prompts share."""

    ids: list[int]
    parent: "Start | None" = None

    def lineage(self) -> Iterator["Start"]:
        start: Start | None = self
        while start is not None:
            yield start
            start = start.parent


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two rows agree on, from their first."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def can_share(model: Model, longest: int) -> bool:
    """Whether the start of a text of up to so many tokens is read the same way whatever follows it.

    An encoder looks ahead, and past a limit some rotary positions depend on the length of the whole text.
    """
    return not model.is_encoder_decoder and longest <= (model.rope_switch_length or longest)


class Starts:
    """The shared starts of one call. It holds the caches of the last few, so that prompts to come can use them too.

    Attributes:
        root: What every prompt begins with. Outside a session that is no token.
        keep_result: If a session has set it, it is given the prefix of the call's one result.
    """

    def __init__(self, model: Model, shared: Sequence[int] = (), known: decode.Prefix | None = None) -> None:
        """`known` holds the first of the `shared` tokens, or all of them."""
        self._model, self.root = model, Start([])
        self.keep_result: Callable[[decode.Prefix], None] | None = None
        self._prefixes: collections.OrderedDict[Start, decode.Prefix] = collections.OrderedDict()
        if known is not None:
            self.root = Start(list(shared[: known.lengths.item()]), self.root)
            self._prefixes[self.root] = known
        if len(shared) > len(self.root.ids):
            self.root = Start(list(shared), self.root)

    def group(
        self, rows: Sequence[list[int]], overhead: Callable[[list[int]], int], more: int = 0
    ) -> dict[Start, list[int]]:
        """For each start, the places of the rows that go on from it.

        Args:
            rows: Token ids.
            overhead: What it costs to run the rows at some places apart from the others, counted in tokens read.
            more: The most tokens that are read together with a row, after it.
        """
        if not can_share(self._model, max(map(len, rows), default=0) + more):
            return {self.root: list(range(len(rows)))}
        known = sorted([self.root, *self._prefixes], key=lambda start: -len(start.ids))
        by_known = collections.defaultdict(list)
        for place in sorted(range(len(rows)), key=rows.__getitem__):
            by_known[next(start for start in known if rows[place][: len(start.ids)] == start.ids)].append(place)

        # A walk of the rows' trie, depth first, so that a start is still held when those that extend it are read.
        groups: dict[Start, list[int]] = collections.defaultdict(list)
        branches = list(by_known.items())
        while branches:
            start, places = branches.pop()
            depth = common_length(rows[places[0]], rows[places[-1]])
            gain = depth - len(start.ids)
            if len(places) > 1 and gain >= _SHORTEST and (len(places) - 1) * gain >= overhead(places):
                start = Start(rows[places[0]][:depth], start)
            for token, branch in _by_token(rows, places, depth):
                if token and len(branch) > 1:
                    branches.append((start, branch))
                else:
                    groups[start] += branch
        return {start: sorted(places) for start, places in groups.items()}

    def read(self, start: Start) -> tuple[decode.Prefix | None, int]:
        """The start as a prefix of one row, and how many of its tokens had been read before."""
        unread = list(itertools.takewhile(lambda one: one.ids and one not in self._prefixes, start.lineage()))
        held = list(start.lineage())[len(unread)]
        prefix, length = self._prefixes.get(held), len(held.ids)
        for longer in reversed(unread):
            prefix = self._prefixes[longer] = decode.prefill(self._model, [longer.ids[length:]], prefix=prefix)
            length = len(longer.ids)
            self._drop_all_but_recent(longer)
        self._drop_all_but_recent(start)
        return prefix, len(held.ids)

    def _drop_all_but_recent(self, used: Start) -> None:
        """A start counts as used whenever one that extends it is. The one in use and the shortest go last."""
        for start in (*used.lineage(), used):
            if start in self._prefixes:
                self._prefixes.move_to_end(start)
        while len(self._prefixes) > _KEPT:
            self._prefixes.popitem(last=False)


def _by_token(rows: Sequence[list[int]], places: list[int], at: int) -> Iterator[tuple[list[int], list[int]]]:
    """Cuts sorted rows where their token at an index changes. A row that is shorter has none."""
    for token, branch in itertools.groupby(places, lambda place: rows[place][at : at + 1]):
        yield token, list(branch)
