"""Rewrites a pattern of Python's `re` for outlines-core.

The dialects disagree on what `\\w`, `\\s`, `\\d` and ignoring case cover, and on syntax such as `{,3}` and `[a&&b]`.
So `re` parses the pattern and says which characters each class holds, and the result lists them.
"""

import functools
import math
import re
import sys
from re import _parser  # type: ignore[attr-defined]
from typing import Any, TypeAlias

import numpy as np

from jaxgen.constraints._syntax import Ranges, either, joined, one_of, repeat
from jaxgen.constraints._vocabulary import Vocabulary

_Margin: TypeAlias = str | None
"""At an end of the whole pattern, what may stand beyond it if no anchor does. `None` in the middle."""

_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "SPACE": r"\s", "NOT_SPACE": r"\S", "WORD": r"\w", "NOT_WORD": r"\W"}
_STARTS = [(_parser.AT, _parser.AT_BEGINNING), (_parser.AT, _parser.AT_BEGINNING_STRING)]
_ENDS = [(_parser.AT, _parser.AT_END), (_parser.AT, _parser.AT_END_STRING)]
_UNSUPPORTED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": r"a word boundary (\b, \B) or an anchor (^, $) that is not at its start or end",
}


class Translator:
    """Translates one pattern, which errors call `name`."""

    def __init__(self, pattern: str, name: str, vocabulary: Vocabulary) -> None:
        self.name, self.vocabulary = name, vocabulary
        self.tree = parse(pattern, name)

    def translate(self, margin: str = "") -> str:
        """`margin` is the pattern of what may stand before and after a match, where no anchor forbids it."""
        try:
            return self._sequence(self.tree, self.tree.state.flags, margin, margin)
        except RecursionError:
            raise ValueError(f"{self.name} is nested too deeply") from None

    def members(self, source: str, flags: int) -> Ranges:
        """The characters that a class matches."""
        return scan(source, flags)

    def spell(self, ranges: Ranges) -> str:
        """The pattern of one of these characters."""
        return one_of(ranges)

    def _sequence(self, tree: Any, flags: int, before: _Margin, after: _Margin) -> str:
        nodes = list(tree)
        while before is not None and nodes and nodes[0] in _STARTS:
            nodes, before = nodes[1:], ""
        while after is not None and nodes and nodes[-1] in _ENDS:
            nodes, after = nodes[:-1], ""
        if not nodes:
            return (before or "") + (after or "")
        return joined(
            self._node(kind.name, value, flags, before if at == 0 else None, after if at == len(nodes) - 1 else None)
            for at, (kind, value) in enumerate(nodes)
        )

    def _node(self, kind: str, value: Any, flags: int, before: _Margin, after: _Margin) -> str:
        if kind == "BRANCH":
            return either(self._sequence(branch, flags, before, after) for branch in value[1])
        if kind == "SUBPATTERN":
            _, added, removed, body = value
            removed |= re.ASCII if added & re.UNICODE else 0
            return self._sequence(body, (flags | added) & ~removed, before, after)
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):  # Laziness picks among matches, and changes no full match.
            least, most, body = value
            pattern = repeat(self._sequence(body, flags, None, None), least, _unless_endless(most))
        elif kind in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            pattern = self._character(kind, value, flags & (re.IGNORECASE | re.DOTALL | re.ASCII))
        else:
            raise ValueError(f"{self.name} has {_UNSUPPORTED.get(kind, kind)}, which a constraint cannot enforce")
        return (before or "") + pattern + (after or "")

    def _character(self, kind: str, value: Any, flags: int) -> str:
        source = _source(kind, value)
        ranges = ((value, value),) if kind == "LITERAL" and not flags & re.IGNORECASE else self.members(source, flags)
        if not any(self.vocabulary.has(chr(code)) for first, last in ranges for code in range(first, last + 1)):
            what = repr(chr(value)) if kind == "LITERAL" else f"any character of {source}"
            raise ValueError(f"the tokenizer cannot spell {what}, which {self.name} needs")
        return self.spell(ranges)


def parse(pattern: str, name: str) -> Any:
    try:
        return _parser.parse(pattern)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise ValueError(f"{name} is not a valid regular expression: {error}") from None


@functools.lru_cache(maxsize=1024)
def scan(source: str, flags: int = 0) -> Ranges:
    """The characters that a one-character pattern matches, found by trying them all. UTF-8 has no surrogates."""
    runs, everything = re.compile(f"(?:{source})++", flags), _every_character()
    spans = (0, 0xD800), (0xE000, len(everything))
    return tuple((run.start(), run.end() - 1) for span in spans for run in runs.finditer(everything, *span))


@functools.cache
def _every_character() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _unless_endless(count: int) -> float:
    return math.inf if count == _parser.MAXREPEAT else count


def _source(kind: str, value: Any) -> str:
    """A class, or a member of one, back in Python's syntax."""
    match kind:
        case "LITERAL":
            return re.escape(chr(value))
        case "NOT_LITERAL":
            return f"[^{re.escape(chr(value))}]"
        case "IN":
            return "[" + "".join(_source(member.name, argument) for member, argument in value) + "]"
        case "RANGE":
            return "-".join(re.escape(chr(code)) for code in value)
        case "CATEGORY":
            return _CATEGORIES[value.name.removeprefix("CATEGORY_")]
    return {"ANY": ".", "NEGATE": "^"}[kind]
