"""Sets of characters."""

import bisect
import functools
import itertools
import re
import sys
from collections.abc import Hashable, Iterable
from typing import TypeAlias, TypeVar

import numpy as np

T = TypeVar("T", bound=Hashable)

Characters: TypeAlias = frozenset[int]
"""An inversion list: the code points at which membership flips, so [a-c] is {97, 100}.

For sets that do not overlap, `a ^ b` is their union, and `ALL ^ a` is the complement of `a`.
"""

END = sys.maxunicode + 1
NONE: Characters = frozenset()
ALL: Characters = frozenset({0, END})


def between(first: int, last: int) -> Characters:
    return frozenset({first, last + 1})


@functools.lru_cache(maxsize=4096)
def single(character: str) -> Characters:
    return between(ord(character), ord(character))


def among(characters: str) -> Characters:
    return union(map(single, characters))


@functools.lru_cache(maxsize=4096)
def _flips(characters: Characters) -> list[int]:
    return sorted(characters)


def runs(characters: Characters) -> list[range]:
    flips = _flips(characters)
    return list(map(range, flips[::2], flips[1::2]))


def holds(characters: Characters, character: str) -> bool:
    return bisect.bisect(_flips(characters), ord(character)) % 2 == 1


def union(sets: Iterable[Characters]) -> Characters:
    return functools.reduce(frozenset.__xor__, (part for part, _ in _partition(tuple(sets))), NONE)


def common(*sets: Characters) -> Characters:
    return next((part for part, members in _partition(sets) if len(members) == len(sets)), NONE)


def split(edges: Iterable[tuple[Characters, T]]) -> list[tuple[Characters, list[T]]]:
    """Cuts edges whose sets overlap into disjoint sets, each with the targets of all the edges that cover it."""
    targets: dict[Characters, list[T]] = {}
    for characters, target in edges:
        targets.setdefault(characters, []).append(target)
    lists = list(targets.values())
    return [(part, [t for index in members for t in lists[index]]) for part, members in _partition(tuple(targets))]


@functools.lru_cache(maxsize=4096)
def _partition(sets: tuple[Characters, ...]) -> list[tuple[Characters, tuple[int, ...]]]:
    flipped: dict[int, set[int]] = {}
    for index, characters in enumerate(sets):
        for code in characters:
            flipped.setdefault(code, set()).add(index)
    parts: dict[tuple[int, ...], list[int]] = {}
    inside: set[int] = set()
    for first, end in itertools.pairwise(sorted(flipped)):
        inside ^= flipped[first]
        if inside:
            parts.setdefault(tuple(sorted(inside)), []).extend((first, end))
    return [(frozenset(flips), members) for members, flips in parts.items()]


@functools.lru_cache(maxsize=1024)
def scan(repeated: re.Pattern[str]) -> Characters:
    """The characters of a class, found by trying them all. The pattern is the class followed by `+`."""
    return frozenset(code for run in repeated.finditer(_every_character()) for code in run.span())


@functools.cache
def _every_character() -> str:
    return np.arange(END, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
