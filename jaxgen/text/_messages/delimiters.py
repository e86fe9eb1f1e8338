"""The delimiters of a response template's fields, as patterns and as the texts that they match."""

import itertools
import re
from collections.abc import Mapping
from re import _constants as ops  # type: ignore[attr-defined]
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from jaxgen.constraints._compiler import CALL_ID

_MOST_SPELLINGS = 512
_BLANKS = ["\n", " "]
SLOTS = {"name": "\ue000", "key": "\ue001", "value": "\ue002", "id": CALL_ID}
"""What stands in a spelling for each named group that a call fills in."""


def pattern_of(field: Mapping[str, Any], side: str) -> str | None:
    """A field's `"open"` or `"close"` delimiter, or a template's `"start_anchor"`, as a pattern."""
    if (literals := field.get(side)) is None:
        return field.get(f"{side}_pattern")
    longest_first = sorted([literals] if isinstance(literals, str) else literals, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first))


def spellings(pattern: str | None) -> list[str]:
    """Some texts that a pattern matches, the shortest first. There is none if it needs free text.

    A part that may repeat is written once at most. Anchors and lookarounds are passed over, so a caller must check a
    spelling in its place.
    """
    try:
        tree = _parser.parse(pattern or "")
    except re.error:  # transformers reads patterns with the regex package, whose syntax is wider.
        return []
    slots = {number: SLOTS[name] for name, number in tree.state.groupdict.items() if name in SLOTS}
    return sorted(set(_sequence(tree, slots)), key=lambda text: (len(text), text))


def _sequence(tree: Any, slots: dict[int, str]) -> list[str]:
    products = itertools.product(*(_part(op, argument, slots) for op, argument in tree))
    return list(map("".join, itertools.islice(products, _MOST_SPELLINGS)))


def _part(op: Any, argument: Any, slots: dict[int, str]) -> list[str]:
    match op:
        case ops.LITERAL:
            return [chr(argument)]
        case ops.AT | ops.ASSERT | ops.ASSERT_NOT:
            return [""]
        case ops.CATEGORY if argument is ops.CATEGORY_SPACE:
            return _BLANKS
        case ops.IN if argument[0][0] is not ops.NEGATE:
            return [text for member in argument for text in _part(member[0], member[1], slots)]
        case ops.BRANCH:
            return [text for branch in argument[1] for text in _sequence(branch, slots)]
        case ops.SUBPATTERN:
            return [slots[argument[0]]] if argument[0] in slots else _sequence(argument[3], slots)
        case ops.MAX_REPEAT | ops.MIN_REPEAT | ops.POSSESSIVE_REPEAT:
            least, _, body = argument
            return [""] * (least == 0) + [text * max(least, 1) for text in _sequence(body, slots)]
    return []
