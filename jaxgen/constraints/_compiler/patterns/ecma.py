r"""The patterns of JSON schemas, which follow ECMA 262 and match anywhere in a string.

Validators read them with their own engines, which disagree on `\d`, `\w`, `\s`, `.` and `$`. So a pattern has two
languages: what surely matches, for where a match is needed, and what might, for where one is forbidden.
"""

import dataclasses
import functools
import re
import warnings
from typing import Any

import regex

from jaxgen.constraints._compiler.automata.characters import ALL, Characters, among, between, common, runs, scan, union
from jaxgen.constraints._compiler.automata.language import ANY_TEXT, NO_TEXT, Language, one_of
from jaxgen.constraints._compiler.patterns.python import ENDS, MATCHED, STARTS, Nfa, Node, Tree, class_members, parse

_DIGITS = between(ord("0"), ord("9"))
_WORD = union([_DIGITS, among("_"), between(ord("a"), ord("z")), between(ord("A"), ord("Z"))])
_LINE_ENDS = among("\n\r\u2028\u2029")
_SPACE = union([_LINE_ENDS, among("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff"), between(0x2000, 0x200A)])
_THE_END, _THE_LAST_LINE_END = one_of([""]), one_of(["", "\n"])

_ESCAPE = r"\\(?:[pP]\{[^}]*\}|[pP][A-Z]|[ux]\{\w+\}|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|c[A-Za-z]|.)"
_CLASS_PART = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
# In [^]a], the first `]` is a member: read as ECMA's "any character", it would leave the second one unmatched.
_CLASS = r"\[\^?\](?:\\.|[^\][\\])*\]|\[(?:\\.|[^\]\\])*\]"
_PART = re.compile(rf"{_ESCAPE}|{_CLASS}|\(\?<(?![=!])[^>]*>", re.DOTALL)
_COUNTED_CLASS = re.compile(r"\^(\[(?:\\.|[^\]\\])+\]|\\[dswDSW]|\.)\{([0-9]+),([0-9]+)\}\$")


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


@functools.lru_cache(maxsize=256)
def _search(pattern: SchemaPattern, surely: bool) -> Language:
    try:
        source = _PART.sub(lambda part: _for_python(part[0]), pattern.source)
    except (ValueError, OverflowError, regex.error) as error:
        raise ValueError(f"{pattern.name} is not a valid regular expression: {error}") from None
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        tree = parse(source, pattern.name)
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


def _for_python(part: str) -> str:
    """An escape, a class or the start of a named group, in Python's syntax."""
    if part[0] == "(":
        return "(?:"
    if part[0] == "\\":
        return r"\Z" if part == r"\z" else f"[{_escape(part)}]" if part[1] in "pP" else _escape(part)
    if part in ("[]", "[^]"):
        return r"[^\s\S]" if part == "[]" else r"[\s\S]"
    if re.search(r"\[:\^?[a-z]+:\]", part):
        raise ValueError("ECMA 262 has no POSIX classes")
    members = _CLASS_PART.findall(part[1:-1])
    is_set = [bool(re.match(r"\\[dswpDSWP]", member)) for member in members] + [False]
    # A hyphen next to a set, as in [\w-.], is no range.
    hyphens = {at for at, member in enumerate(members) if member == "-" and (is_set[at - 1] or is_set[at + 1])}
    return "[" + "".join(r"\-" if at in hyphens else _escape(member) for at, member in enumerate(members)) + "]"


def _escape(escape: str) -> str:
    if len(escape) <= 2:
        return escape
    if escape[1] in "pP":
        return "".join(rf"\U{run[0]:08x}-\U{run[-1]:08x}" for run in runs(scan(regex.compile(f"{escape}+"))))
    if escape[1] == "c":
        code = ord(escape[2]) % 32
    elif escape[2] == "{":
        code = int(escape[3:-1], 16)
    else:
        code = ord(bytes.fromhex(escape.replace(r"\u", "")).decode("utf-16-be"))
    return rf"\U{code:08x}"
