"""Pieces of patterns in the syntax that outlines-core reads, that of Rust's regex crate."""

from collections.abc import Iterable
from typing import TypeAlias

from jaxgen.constraints._limits import MAX_PATTERN_LENGTH, MAX_STATES, too_large
from jaxgen.constraints._worker import NUL

Ranges: TypeAlias = tuple[tuple[int, int], ...]
"""A set of characters, as the first and last code point of each run."""


def literal(text: str) -> str:
    return "".join(map(_escaped, text)).replace(_escaped("\0"), NUL)


def one_of(ranges: Ranges) -> str:
    runs = "".join(f"{_escaped(chr(max(first, 1)))}-{_escaped(chr(last))}" for first, last in ranges if last > 0)
    return either([NUL] * (ranges[0][0] == 0) + [f"[{runs}]"] * bool(runs))


def either(patterns: Iterable[str]) -> str:
    return f"(?:{joined(patterns, '|')})"


def repeat(pattern: str, least: int, most: float) -> str:
    """`most` may be infinite."""
    bounded = most != float("inf")
    if (count := most if bounded else least) > MAX_STATES:
        raise too_large(f"counting to {count:,} takes more than {MAX_STATES:,} states")
    return f"(?:{pattern}){{{least},{most if bounded else ''}}}"


def joined(patterns: Iterable[str], separator: str = "") -> str:
    parts, length = [], 0
    for pattern in patterns:
        parts.append(pattern)
        if (length := length + len(pattern)) > MAX_PATTERN_LENGTH:
            raise too_large(f"written out as one pattern, it has more than {MAX_PATTERN_LENGTH:,} characters")
    return separator.join(parts)


def _escaped(character: str) -> str:
    return character if character.isascii() and character.isalnum() else rf"\x{{{ord(character):x}}}"
