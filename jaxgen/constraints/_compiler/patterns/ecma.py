r"""The patterns of JSON schemas, which follow ECMA 262 and match anywhere in a string.

Validators read them with their own engines, which disagree on `\d`, `\w`, `\s`, `.` and `$`. So a pattern has two
languages: what surely matches, for where a match is needed, and what might, for where one is forbidden.
"""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import regex

from jaxgen.constraints._compiler.automata.characters import ALL, Characters, among, between, common, runs, scan, union
from jaxgen.constraints._compiler.automata.language import ANY_TEXT, NO_TEXT, Language, one_of
from jaxgen.constraints._compiler.limits import cached, check_time
from jaxgen.constraints._compiler.patterns.python import (
    ENDS,
    MATCHED,
    STARTS,
    Nfa,
    Node,
    Tree,
    check_length,
    class_members,
    parse,
)

_DIGITS = between(ord("0"), ord("9"))
_WORD = union([_DIGITS, among("_"), between(ord("a"), ord("z")), between(ord("A"), ord("Z"))])
_LINE_ENDS = among("\n\r\u2028\u2029")
_SPACE = union([_LINE_ENDS, among("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff"), between(0x2000, 0x200A)])
_THE_END, _THE_LAST_LINE_END = one_of([""]), one_of(["", "\n"])

# Each of these stops before the next place where it could start, or else matches. So searching takes linear time.
_ESCAPE = r"\\(?:[pP]\{[^}\\]*\}|[pP][A-Z]|[ux]\{\w+\}|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|c[A-Za-z]|.)"
_PYTHON_ESCAPE = r"\\(?:x\w\w|u(?![dD][89abAB]\w\w\\u[dD][c-fC-F])\w{4}|U\w{8}|[0-7]{1,3}|N\{[^}\\]*\})"
_CLASS_MEMBER = re.compile(rf"{_PYTHON_ESCAPE}|{_ESCAPE}|.", re.DOTALL)
# In [^]a], the first `]` is a member: read as ECMA's "any character", it would leave the second one unmatched.
_CLASS = r"\[\^?\](?:\\.|[^\][\\])*\]|\[(?:\\.|[^\]\\])*\]?"
_PART = re.compile(rf"({_ESCAPE}|{_CLASS}|\(\?<(?![=!])[^>(]*>)", re.DOTALL)
_SET = re.compile(r"\\[dswpDSWP]")
_COUNTED_CLASS = re.compile(r"\^(\[(?:\\.|[^\]\\])+\]|\\[dswDSW]|\.)\{([0-9]{1,30}),([0-9]{1,30})\}\$")


@dataclasses.dataclass(frozen=True)
class SchemaPattern:
    """A pattern in a schema. Errors refer to it as `name`."""

    source: str
    name: str = dataclasses.field(compare=False)

    @property
    def sure(self) -> Language:
        """The strings in which every validator finds a match."""
        return _search(self, True)

    @property
    def possible(self) -> Language:
        """The strings in which some validator does."""
        return _search(self, False)

    def split_max_length(self) -> tuple["SchemaPattern", float]:
        """Rewrites `^x{m,n}$` as `^x{m,}$` and a maximum length, which the device counts without using states."""
        if (counted := _COUNTED_CLASS.fullmatch(self.source)) and int(counted[2]) <= int(counted[3]):
            return SchemaPattern(f"^{counted[1]}{{{counted[2]},}}$", self.name), int(counted[3])
        return self, float("inf")


@cached(256)
def _search(pattern: SchemaPattern, surely: bool) -> Language:
    tree = parse(_translated(pattern), pattern.name)
    search = _Search(pattern.name, surely)
    entry = search.add(Node([search.sequence(tree, tree.state.flags, search.matched)]))
    search.nodes[entry].targets.append(search.add(Node([entry], ALL)))
    return search.determinise(entry, match_all=search.match_all)


class _Search(Nfa):
    """The NFA of a pattern that may match anywhere, as all validators see it (`surely`) or as any one does."""

    def __init__(self, name: str, surely: bool) -> None:
        super().__init__(name)
        self._surely = surely
        self.matched = self.add(Node([MATCHED]))
        self.match_all = self.add(Node([self.matched], ALL))
        self.nodes[self.matched].targets.append(self.match_all)

    def node(self, kind: str, value: Any, flags: int, then: int, is_first: bool, is_last: bool) -> int:
        if kind == "AT" and value.name in STARTS + ENDS:
            if flags & re.MULTILINE and not self._surely:
                return then
            # Python's `$` also matches before a last newline.
            end = _THE_END if self._surely else _THE_LAST_LINE_END
            return self.add(Node([then], ahead=(ANY_TEXT, NO_TEXT) if value.name in STARTS else (end, end)))
        if kind in ("ASSERT", "ASSERT_NOT") and value[0] > 0:
            return self.add(Node([then], ahead=self._lookahead(value[1], flags, kind == "ASSERT")))
        if kind in ("ASSERT", "ASSERT_NOT"):
            raise ValueError(f"{self.name} has a lookbehind, which a constraint cannot enforce")
        return super().node(kind, value, flags, then, False, False)

    def _lookahead(self, tree: Tree, flags: int, is_positive: bool) -> tuple[Language, Language]:
        inner = _Search(self.name, self._surely == is_positive)
        entry = inner.sequence(tree, flags, inner.matched)
        first, later = (inner.determinise(entry, at_start, inner.match_all) for at_start in (True, False))
        return (first, later) if is_positive else (ANY_TEXT - first, ANY_TEXT - later)

    def members(self, kind: str, value: Any, flags: int) -> Characters:
        readings = [class_members(kind, value, flags)]
        if kind == "ANY" and not flags & re.DOTALL:
            readings.append(ALL ^ _LINE_ENDS)
        if kind == "IN" and any(member.name == "CATEGORY" for member, _ in value):
            readings += [class_members(kind, value, flags, one) for one in [(_DIGITS, _SPACE, _WORD), _unicode()]]
        return common(*readings) if self._surely else union(readings)


@functools.cache
def _unicode() -> tuple[Characters, ...]:
    r"""\d, \s and \w as Unicode defines them, and as pydantic's engine reads them."""
    return tuple(scan(regex.compile(rf"\{letter}+")) for letter in "dsw")


def _translated(pattern: SchemaPattern) -> str:
    """The pattern in Python's syntax."""
    check_length(len(pattern.source), pattern.name)
    pieces, length = [], 0
    for piece in _translated_pieces(pattern):
        check_time()
        check_length(length := length + len(piece), f"with its Unicode properties written out, {pattern.name}")
        pieces.append(piece)
    return "".join(pieces)


def _translated_pieces(pattern: SchemaPattern) -> Iterator[str]:
    try:
        for is_part, piece in zip(itertools.cycle([False, True]), _PART.split(pattern.source)):
            if not is_part:
                yield piece
            elif piece[0] == "(":  # The start of a named group.
                yield "(?:"
            elif piece[0] == "\\":
                yield r"\Z" if piece == r"\z" else f"[{_escape(piece)}]" if piece[1] in "pP" else _escape(piece)
            else:
                yield from _class(piece)
    except (ValueError, OverflowError, regex.error) as error:
        raise ValueError(f"{pattern.name} is not a valid regular expression: {error}") from None


def _class(source: str) -> Iterator[str]:
    """A class in Python's syntax. Its punctuation is escaped, or `re` would warn about `[[`, `--` and `&&`."""
    if source in ("[]", "[^]"):
        yield r"[^\s\S]" if source == "[]" else r"[\s\S]"
        return
    if re.search(r"\[:\^?[a-z]+:\]", source):
        raise ValueError("ECMA 262 has no POSIX classes")
    opening = "[^" if source.startswith("[^") else "["
    members = collections.deque(_CLASS_MEMBER.findall(source, len(opening)))
    if not members or members.pop() != "]":
        raise ValueError("unterminated character set")
    yield opening
    while members:
        yield _member(first := members.popleft())
        # A hyphen next to a set, as in [\w-.], is no range.
        if len(members) > 1 and members[0] == "-" and not (_SET.match(first) or _SET.match(members[1])):
            yield members.popleft() + _member(members.popleft())
    yield "]"


def _member(member: str) -> str:
    if len(member) == 1:
        return re.escape(member)
    return member if re.fullmatch(_PYTHON_ESCAPE, member) else _escape(member)


def _escape(escape: str) -> str:
    if len(escape) <= 2:
        return escape
    if escape[1] in "pP":
        ranges = runs(scan(regex.compile(f"{escape}+")))
        return "".join(f"{re.escape(chr(run[0]))}-{re.escape(chr(run[-1]))}" for run in ranges)
    if escape[1] == "c":
        code = ord(escape[2]) % 32
    elif escape[2] == "{":
        code = int(escape[3:-1], 16)
    else:
        code = ord(bytes.fromhex(escape.replace(r"\u", "")).decode("utf-16-be"))
    return rf"\U{code:08x}"
