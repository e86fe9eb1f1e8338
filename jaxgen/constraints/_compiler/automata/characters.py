"""Sets of characters."""

import bisect
import functools
import itertools
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from jaxgen.constraints._compiler.limits import cached, check_time, reserve

T = TypeVar("T", bound=Hashable)

Characters: TypeAlias = frozenset[int]
"""An inversion list: the code points at which membership flips, so [a-c] is {97, 100}.

For sets that do not overlap, `a ^ b` is their union, and `ALL ^ a` is the complement of `a`.
"""

END = sys.maxunicode + 1
_SCANNED_AT_ONCE = 2**12  # `re` tries the members of a class one by one, so a large class is slow to scan.
NONE: Characters = frozenset()
ALL: Characters = frozenset({0, END})


def between(first: int, last: int) -> Characters:
    return frozenset({first, last + 1})


@cached(4096)
def single(character: str) -> Characters:
    return between(ord(character), ord(character))


def among(characters: str) -> Characters:
    return union(map(single, characters))


@cached(4096)
def _flips(characters: Characters) -> list[int]:
    return sorted(characters)


def runs(characters: Characters) -> list[range]:
    flips = _flips(characters)
    return list(map(range, flips[::2], flips[1::2]))


def holds(characters: Characters, character: str) -> bool:
    return bisect.bisect(_flips(characters), ord(character)) % 2 == 1


def union(sets: Iterable[Characters]) -> Characters:
    return disjoint_union([part for part, _ in _partition(tuple(sets))])


def disjoint_union(sets: Sequence[Characters]) -> Characters:
    """`a ^ b ^ ...` in linear time."""
    if len(sets) == 1:
        return sets[0]
    flips: set[int] = set()
    for characters in sets:
        flips ^= characters
    return frozenset(flips)


def common(*sets: Characters) -> Characters:
    return next((part for part, members in _partition(sets) if len(members) == len(sets)), NONE)


def split(edges: Iterable[tuple[Characters, T]]) -> Iterator[tuple[Characters, list[T]]]:
    """Cuts edges whose sets overlap into disjoint sets, each with the targets of all the edges that cover it."""
    targets: dict[Characters, list[T]] = {}
    for characters, target in edges:
        targets.setdefault(characters, []).append(target)
    lists = list(targets.values())
    for part, members in _partition(tuple(targets)):
        check_time()
        yield part, [target for index in members for target in lists[index]]


@cached(4096)
def _partition(sets: tuple[Characters, ...]) -> list[tuple[Characters, tuple[int, ...]]]:
    flipped: dict[int, set[int]] = {}
    for index, characters in enumerate(sets):
        check_time()
        for code in characters:
            flipped.setdefault(code, set()).add(index)
    parts: dict[tuple[int, ...], list[int]] = {}
    inside: set[int] = set()
    for first, end in itertools.pairwise(sorted(flipped)):
        inside ^= flipped[first]
        if inside:
            members = tuple(sorted(inside))
            reserve(0 if members in parts else 8 * len(members))
            parts.setdefault(members, []).extend((first, end))
    reserve(64 * sum(map(len, parts.values())))
    return [(frozenset(flips), members) for members, flips in parts.items()]


@cached(1024)
def scan(repeated: re.Pattern[str]) -> Characters:
    """The characters of a class, found by trying them all. The pattern is the class followed by `+`."""
    flips: list[int] = []
    for first in range(0, END, _SCANNED_AT_ONCE):
        check_time()
        for run in repeated.finditer(_every_character(), first, first + _SCANNED_AT_ONCE):
            start, end = run.span()
            if flips and flips[-1] == start:
                flips[-1] = end
            else:
                flips += start, end
    return frozenset(flips)


@functools.cache
def _every_character() -> str:
    return np.arange(END, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
