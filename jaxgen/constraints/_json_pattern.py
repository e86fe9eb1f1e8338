"""The pattern of the JSON texts that a schema allows.

outlines-core has a translation of its own, but it ignores keywords that it does not know or that come in pairs, and
leaves names and patterns unescaped, so that its texts need not be valid.

A list is written `(item,)*item`, never `item(,item)*`. The automaton then reads both copies of `item` at once, and so
has the states of one.
"""

import json
import math
import re
from typing import Any

from jaxgen.constraints._limits import MAX_STATES, too_large
from jaxgen.constraints._numbers import integer_pattern, number_pattern
from jaxgen.constraints._shape import TYPES, Shape, Shapes
from jaxgen.constraints._syntax import Ranges, either, joined, literal, one_of, repeat
from jaxgen.constraints._translate import Translator, scan
from jaxgen.constraints._vocabulary import Vocabulary

_COMMA, _COLON = ", ?", ": ?"
_HEX = "[0-9a-fA-F]"
_ESCAPED_CODE = either(
    [f"(?:[0-9a-cA-CefEF]{_HEX}|[dD][0-7]){_HEX}{{2}}", rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"]
)
_CHARACTER = either([r'[^"\\\x00-\x1f]', rf'\\(?:["\\/bfnrt]|u{_ESCAPED_CODE})'])
_LONGEST_COUNTED = MAX_STATES // 25  # Counting one character, in UTF-8 or escaped, takes 22 states.
_MUST_ESCAPE = (*range(0x20), ord('"'), ord("\\"))
_AS_IS = (0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF)


def json_pattern(shapes: Shapes, vocabulary: Vocabulary) -> str:
    return either(pattern for shape in shapes for pattern in _Writer(shape, vocabulary).alternatives())


class _Writer:
    def __init__(self, shape: Shape, vocabulary: Vocabulary) -> None:
        self.shape, self.vocabulary = shape, vocabulary

    def alternatives(self) -> list[str]:
        if self.shape.values is not None:
            return [self._constant(value) for value in self.shape.values.values()]
        types = self.shape.types & self.shape.mentioned
        if not types:
            raise self._unbounded("the schema", "give it a 'type'")
        return [self._of_type(kind) for kind in TYPES if kind in types and (kind != "integer" or "number" not in types)]

    def _of_type(self, kind: str) -> str:
        match kind:
            case "null":
                return self._text("null")
            case "boolean":
                return either(map(self._text, ["true", "false"]))
            case "integer":
                return integer_pattern(self.shape.low, self.shape.high)
            case "number":
                return number_pattern(self.shape.low, self.shape.high)
            case "string":
                return self._text('"') + self._characters() + '"'
            case "array":
                return self._array()
        return self._object()

    def _text(self, text: str) -> str:
        self.vocabulary.require_characters(text, f"the schema at {self.shape.path}")
        return literal(text)

    def _enclosed(self, brackets: str, content: str | None, optional: bool = False) -> str:
        inside = "" if content is None else f"(?:{content} ?){'?' * optional}"
        return f"{self._text(brackets[0])} ?{inside}{self._text(brackets[1])}"

    def _constant(self, value: Any) -> str:
        if isinstance(value, list):
            return self._enclosed("[]", _COMMA.join(map(self._constant, value)) or None)
        if isinstance(value, dict):
            members = (self._constant(name) + _COLON + self._constant(member) for name, member in value.items())
            return self._enclosed("{}", _COMMA.join(members) or None)
        plain, escaped = json.dumps(value, ensure_ascii=False), json.dumps(value)
        return self._text(plain) if plain == escaped else either([self._text(plain), literal(escaped)])

    def _characters(self) -> str:
        shape = self.shape
        if not shape.patterns:
            bounded = shape.max_length < math.inf
            if (shape.max_length if bounded else shape.min_length) > _LONGEST_COUNTED:
                keyword = "maxLength" if bounded else "minLength"
                raise too_large(f"{keyword!r} at {shape.path} is above {_LONGEST_COUNTED:,}")
            return repeat(_CHARACTER, shape.min_length, shape.max_length)
        if len(shape.patterns) > 1:
            raise ValueError(f"the string at {shape.path} has more than one 'pattern' or 'format': merge them")
        translator = _StringTranslator(shape.patterns[0], f"'pattern' at {shape.path}", self.vocabulary)
        margin = f"{_CHARACTER}*"  # A schema's pattern may match anywhere in the string, unless it is anchored.
        pattern = translator.translate(margin)
        shortest, longest = translator.tree.getwidth()
        if shortest < shape.min_length or (math.inf if margin in pattern else longest) > shape.max_length:
            keyword = "minLength" if shortest < shape.min_length else "maxLength"
            raise ValueError(
                f"{keyword!r} at {shape.path} cannot be enforced beside a 'pattern' or 'format' that allows other "
                "lengths: put the length in an anchored pattern, as in '^[a-z]{2,8}$'"
            )
        return pattern

    def _array(self) -> str:
        shape = self.shape
        most = min(shape.max_items, shape.prefix_items.index(()) if () in shape.prefix_items else math.inf)
        prefix = shape.prefix_items[: int(min(most, len(shape.prefix_items)))]
        if shape.items is None and (shape.min_items > len(prefix) or (most > 0 and not prefix)):
            raise self._unbounded("an item of the array", "give the array 'items'")
        parts = [self._nested(shapes, f"item {index} of the array") for index, shapes in enumerate(prefix)]
        if shape.items and most > len(prefix):
            item = json_pattern(shape.items, self.vocabulary)
            parts.append(
                repeat(item + _COMMA, max(shape.min_items - len(prefix) - 1, 0), most - len(prefix) - 1) + item
            )
        rest = ""
        for index, part in reversed(list(enumerate(parts))[1:]):
            rest = _COMMA + part + rest if index < shape.min_items else f"(?:{_COMMA}{part}{rest})?"
        return self._enclosed("[]", parts[0] + rest if parts else None, optional=shape.min_items == 0)

    def _object(self) -> str:
        shape = self.shape
        names = [name for name in dict.fromkeys([*shape.properties, *shape.required]) if shape.member(name) != ()]
        if shape.other_properties:
            if shape.properties or shape.required:
                raise ValueError(
                    f"'additionalProperties' at {shape.path} cannot be a schema beside 'properties' or 'required': "
                    "make it false, or move the other properties into an object of their own"
                )
            member = self._text('"') + f'{_CHARACTER}*"{_COLON}' + json_pattern(shape.other_properties, self.vocabulary)
            return self._enclosed("{}", f"(?:{member}{_COMMA})*{member}", optional=True)
        if not names and shape.other_properties is None:
            raise self._unbounded("a property of the object", "give the object 'properties' or 'additionalProperties'")

        def member_pattern(name: str) -> str:
            what = f"the {'required ' * (name in shape.required)}property {name!r} of the object"
            return self._constant(name) + _COLON + self._nested(shape.member(name), what)

        members = [member_pattern(name) for name in names]
        if not shape.required:
            return self._enclosed("{}", _some_of(members) if members else None, optional=True)
        last = max(map(names.index, shape.required))
        before = (f"(?:{members[at]}{_COMMA}){'?' * (names[at] not in shape.required)}" for at in range(last))
        after = (f"(?:{_COMMA}{member})?" for member in members[last + 1 :])
        return self._enclosed("{}", joined([*before, members[last], *after]))

    def _nested(self, shapes: Shapes | None, what: str) -> str:
        if shapes is None:
            raise self._unbounded(what, "give it a schema with a 'type'")
        return json_pattern(shapes, self.vocabulary)

    def _unbounded(self, what: str, advice: str) -> ValueError:
        return ValueError(
            f"{what} at {self.shape.path} may be any JSON value, and a finite automaton cannot follow nesting of any "
            f"depth: {advice}"
        )


def _some_of(members: list[str]) -> str:
    """One or more of the members, in order. Halving keeps the pattern short and shallow."""
    if len(members) == 1:
        return members[0]
    early, late = members[: len(members) // 2], members[len(members) // 2 :]
    return either([_some_of(early), joined(f"(?:{member}{_COMMA})?" for member in early) + _some_of(late)])


class _StringTranslator(Translator):
    """Translates a pattern about a string's value into one about how JSON writes it."""

    def members(self, source: str, flags: int) -> Ranges:
        # Validators disagree on whether \d, \w and \s reach beyond ASCII. What passes both ways is valid for them all.
        if re.search(r"\\[dDwWsS]", source):
            return scan(f"(?=(?a:{source})){source}", flags)
        return scan(source, flags)

    def spell(self, ranges: Ranges) -> str:
        overlaps = ((max(first, low), min(last, high)) for first, last in ranges for low, high in _AS_IS)
        as_is = tuple((first, last) for first, last in overlaps if first <= last)
        escaped = (chr(code) for code in _MUST_ESCAPE if any(first <= code <= last for first, last in ranges))
        escapes = [literal(json.dumps(char)[1:-1]) for char in escaped]
        return either([one_of(as_is), *escapes] if as_is else escapes)
