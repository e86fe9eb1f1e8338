"""The bytes that spell a character: UTF-8, and the escapes of a JSON string."""

import bisect
import math
from typing import TypeAlias

import numpy as np

from jaxgen.constraints._compiler.automata.characters import ALL, END, Characters, among, between, common, runs
from jaxgen.constraints._compiler.limits import cached, check_time, reserve

_Digits: TypeAlias = tuple[tuple[bytes, ...], ...]
"""For each place of a number, and each of its digits, the bytes that stand for that digit."""

_TAIL = tuple(bytes([byte]) for byte in range(0x80, 0xC0))
_HEX = tuple(f"{digit:x}{digit:X}".encode() for digit in range(16))
_SURROGATE_PAIR: _Digits = (_HEX[8:12], _HEX, _HEX, (b"\\",), (b"u",), (b"dD",), _HEX[12:], _HEX, _HEX)
# The first lead byte, how many there are, the bytes after one, and the code points that take that many.
_UTF_8 = [(0xC0, 32, 1, range(0x80, 0x800)), (0xE0, 16, 2, range(0x800, 0x10000)), (0xF0, 5, 3, range(0x10000, END))]
_SHORT_ESCAPES = dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True))
_PLAIN_IN_QUOTES = between(0x20, 0x7E) ^ among('"\\')
_NO_SURROGATE = ALL ^ between(0xD800, 0xDFFF)


@cached(4096)
def split_single_bytes(characters: Characters, is_quoted: bool) -> tuple[np.ndarray, Characters]:
    """The byte values of the characters that are written as one byte, and the set of the other characters."""
    plain = common(characters, _PLAIN_IN_QUOTES if is_quoted else between(0, 0x7F))
    return np.array([code for run in runs(plain) for code in run], np.intp), characters ^ plain


@cached(256)
def character_automaton(sets: tuple[Characters, ...], is_quoted: bool) -> tuple[np.ndarray, list[set[int]]]:
    """An automaton that reads one character and says which set holds it.

    Returns:
        Its `[states, 256]` successors, the start last: 0 for none, then one number for each set, then its own states.
        And for each state, the indices of the sets that can be reached from it.
    """
    tree = _Tree(sets)
    start = tree.row(0, (tuple(bytes([byte]) for byte in range(0x80)),), range(0x80))
    for first, count, tails, codes in _UTF_8:
        start |= tree.row(0, (tuple(bytes([first + lead]) for lead in range(count)), *[_TAIL] * tails), codes)
    if is_quoted:
        start = {byte: target for byte, target in start.items() if byte >= 0x20 and byte != ord('"')}
        start[ord("\\")] = tree.state(_escapes(tree))
    reserve(4096 * len(tree.states))
    rows = [*map(dict, tree.states), start]
    successors = np.zeros((len(rows), 256), np.int32)
    reached = [set(), *({index} for index in range(len(sets)))]
    for successor, row in zip(successors, rows, strict=True):
        successor[list(row)] = list(row.values())
        reached.append(set().union(*(reached[target] for target in set(row.values()))))
        reserve(64 * len(reached[-1]))
    return successors, reached[1 + len(sets) :]


def _escapes(tree: "_Tree") -> dict[int, int]:
    basic, astral = range(0x10000), range(0x10000, END)
    after_d = tree.state(tree.row(0xD000, (_HEX,) * 3, basic) | tree.row(0x10000, _SURROGATE_PAIR, astral))
    code = tree.state(tree.row(0, (_HEX,) * 4, basic) | dict.fromkeys(b"dD", after_d))
    return {letter: tree.label(meant) for letter, meant in _SHORT_ESCAPES.items()} | {ord("u"): code}


class _Tree:
    """A trie over the digits of a code point's encoding, in which equal subtrees are one state."""

    def __init__(self, sets: tuple[Characters, ...]) -> None:
        labels = {0: 0}
        spans = ((run, label) for label, one in enumerate(sets, 1) for run in runs(common(one, _NO_SURROGATE)))
        for run, label in sorted(spans, key=lambda span: span[0].start):
            labels |= {run.start: label, run.stop: 0}
        self._starts, self._labels, self._first = list(labels), list(labels.values()), 1 + len(sets)
        self._uniform: dict[tuple[int, _Digits], int] = {}
        self.states: dict[frozenset[tuple[int, int]], int] = {}

    def label(self, code: int) -> int:
        return self._labels[bisect.bisect(self._starts, code) - 1]

    def state(self, row: dict[int, int]) -> int:
        check_time()
        edges = frozenset((byte, target) for byte, target in row.items() if target)
        return self.states.setdefault(edges, self._first + len(self.states)) if edges else 0

    def row(self, first: int, digits: _Digits, valid: range) -> dict[int, int]:
        """Where the next digit leads, among the codes from `first` on."""
        size = math.prod(map(len, digits[1:]))
        targets = (self._branch(first + digit * size, size, digits[1:], valid) for digit in range(len(digits[0])))
        return {byte: target for spelt, target in zip(digits[0], targets, strict=True) if target for byte in spelt}

    def _branch(self, first: int, size: int, digits: _Digits, valid: range) -> int:
        last = first + size - 1
        if last < valid.start or first >= valid.stop:
            return 0
        if (
            first < valid.start
            or last >= valid.stop
            or bisect.bisect(self._starts, first) != bisect.bisect(self._starts, last)
        ):
            return self.state(self.row(first, digits, valid))
        label = self.label(first)
        if label and digits and (label, digits) not in self._uniform:
            self._uniform[label, digits] = self.state(self.row(first, digits, valid))
        return self._uniform.get((label, digits), label)
