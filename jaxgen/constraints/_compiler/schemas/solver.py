"""Works out the shapes of the values that pass some schemas and fail others.

Every step under-approximates: it may lose valid values, and never adds an invalid one. The complement of such a set
would hold invalid values, so `not` and `oneOf` never take complements. They build values that break some keyword.
"""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxgen._core.json import Json
from jaxgen.constraints._compiler.automata.language import one_of
from jaxgen.constraints._compiler.limits import MAX_ALTERNATIVES, check_time, reserve, too_large
from jaxgen.constraints._compiler.patterns.numbers import is_multiple
from jaxgen.constraints._compiler.schemas.document import Contains, Schema, Terms
from jaxgen.constraints._compiler.schemas.keywords import ABOUT, LOWER_BOUNDS, SIZES, UPPER_BOUNDS
from jaxgen.constraints._compiler.schemas.shape import EVERYTHING, Shape, both, kind_of, mentioned_by, narrowed, sized

_BRANCHING = ("enum", "anyOf", "oneOf", "if", "dependencies", "not")
_MOST_VIOLATIONS = 32


class _Violation(NamedTuple):
    """A subset of a shape whose values all fail a schema.

    Attributes:
        is_total: Whether it holds every value that would be written for the shape, so that no other subset is needed.
    """

    shape: Shape
    is_total: bool = False


class Solver:
    """Resolves `Terms` into shapes, and caches the results.

    Attributes:
        empty: The subschemas under which nothing can be written, innermost first.
    """

    def __init__(self) -> None:
        self._known: dict[Terms, list[Shape] | None] = {}  # `None` while they are being worked out.
        self._failing: dict[tuple[Terms, Schema], bool] = {}
        self._of_any_type: set[Terms] = set()
        self.empty: list[Schema] = []

    def shapes(self, terms: Terms) -> list[Shape]:
        """The shapes to write for these terms. Without `type`, only the types that their keywords apply to."""
        if terms not in self._known:
            self._known[terms] = None
            shapes = self._passing(EVERYTHING, [schema for schema, holds in terms if holds])
            if terms not in self._of_any_type:
                shapes = [shape for shape in shapes if shape.kind in shape.mentioned or not shape.mentioned]
            shapes = self._failing_all(shapes, [schema for schema, holds in terms if not holds])
            self._known[terms] = list(dict.fromkeys(shape._replace(mentioned=frozenset()) for shape in shapes))
            reserve(sum(map(_size, shapes)))
            if not shapes and len(terms) == 1 and terms[0][1] and not terms[0][0].is_false:
                self.empty.append(terms[0][0])
        known = self._known[terms]
        return list(EVERYTHING) if known is None else known  # Mid-recursion, assume that any value may pass.

    def endless(self) -> dict[Terms, list[Terms]]:
        """The terms whose every value would have to nest for ever, each with the endless terms that it requires."""
        needs = {
            terms: [_needed(shape) + _contained(shape) for shape in shapes]
            for terms, shapes in self._known.items()
            if shapes
        }
        # Inner terms are mostly found later, so going backwards takes few rounds.
        size = None
        while size != (size := len(needs)):
            for terms in reversed(list(needs)):
                check_time()
                if any(needs.keys().isdisjoint(needed) for needed in needs[terms]):
                    del needs[terms]
        return {terms: [one for some in needed for one in some if one in needs] for terms, needed in needs.items()}

    def allow_any_type(self, terms: Terms) -> bool:
        """Also writes the types that the terms allow without mentioning them. Returns whether there are any."""
        if terms in self._of_any_type:
            return False
        self._of_any_type.add(terms)
        return self._known.pop(terms) != self.shapes(terms)

    def _passing(self, shapes: Sequence[Shape], schemas: Iterable[Schema]) -> list[Shape]:
        parts = [(owner, *assertion[:2]) for schema in schemas for owner, assertion in schema.with_parts()]
        mentioned = frozenset(kind for _, keyword, value in parts for kind in mentioned_by(keyword, value))
        # Keywords that branch come last, since a shape that is already narrow splits into fewer alternatives.
        for owner, keyword, value in sorted(parts, key=lambda part: part[1] != "type"):
            if keyword not in _BRANCHING:
                shapes = [new for shape in shapes if (new := narrowed(shape, owner, keyword, value))]
        shapes = self._simplified(shape._replace(mentioned=shape.mentioned | mentioned) for shape in shapes)
        branching = (part for part in parts if part[1] in _BRANCHING)
        for owner, keyword, value in sorted(branching, key=lambda part: _BRANCHING.index(part[1])):
            shapes = self._bounded(self._branches(shapes, keyword, value, owner), owner)
        return shapes

    def _branches(self, shapes: list[Shape], keyword: str, value: Json, owner: Schema) -> Iterator[Shape]:
        match keyword:
            case "enum":
                scalars, containers = value
                for shape in shapes:
                    if values := tuple(one for one in scalars if kind_of(one) == shape.kind and shape.allows(one)):
                        yield Shape(shape.kind, shape.mentioned, values, whole=shape.whole)
                yield from self._branches(shapes, "anyOf", containers, owner)
            case "anyOf":
                for schema in value:
                    yield from self._passing(shapes, [schema])
            case "oneOf":
                for at, schema in enumerate(value):
                    yield from self._failing_all(self._passing(shapes, [schema]), value[:at] + value[at + 1 :])
            case "not":
                yield from self._failing_all(shapes, [value])
            case "if":
                condition, then, otherwise = value
                yield from self._passing(shapes, [condition, then])
                yield from self._failing_all(self._passing(shapes, [otherwise]), [condition])
            case "dependencies":
                objects = [shape for shape in shapes if shape.kind == "object"]
                for name, schema in value.items():
                    present = self._passing([shape.requiring(name) for shape in objects], [schema])
                    objects = self._bounded(
                        [*self._simplified(_without(one, name) for one in objects), *present], owner
                    )
                yield from (shape for shape in shapes if shape.kind != "object")
                yield from objects

    def _bounded(self, shapes: Iterable[Shape], owner: Schema) -> list[Shape]:
        distinct: dict[Shape, None] = {}
        for shape in shapes:
            check_time()
            distinct[shape] = None
            if len(distinct) > MAX_ALTERNATIVES:
                raise too_large(f"the schema at {owner.path} has more than {MAX_ALTERNATIVES:,} alternatives")
        return list(distinct)

    def _simplified(self, shapes: Iterable[Shape]) -> list[Shape]:
        kept = []
        for shape in shapes:
            check_time()
            if (simple := shape.simplified()) and all(map(self.shapes, _needed(simple))):
                kept.append(simple)
        return kept

    def _failing_all(self, shapes: Sequence[Shape], schemas: Sequence[Schema]) -> list[Shape]:
        result = []
        for shape in shapes:
            parts = [shape]
            for schema in schemas:
                ways = (way.shape for part in parts for way in self._failing_one(part, schema))
                parts = list(dict.fromkeys(itertools.islice(ways, _MOST_VIOLATIONS)))
            result += parts
        return result

    def _failing_one(self, shape: Shape, schema: Schema) -> list[_Violation]:
        check_time()
        ways = []
        assertions = sorted(schema.assertions, key=lambda one: one.keyword not in ("type", "required"))
        for keyword, value, is_binding in assertions:
            if is_binding and ABOUT.get(keyword, shape.kind) == shape.kind:
                for way, is_total in self._breaking(shape, keyword, value):
                    for simple in self._simplified([way]):
                        if is_total or simple == shape:
                            return [_Violation(simple, True)]
                        ways.append(_Violation(simple))
        return ways

    def _breaking(self, shape: Shape, keyword: str, value: Json) -> Iterator[_Violation]:
        match keyword:
            case "$ref" | "allOf":
                for schema in value:
                    yield from self._failing_one(shape, schema)
            case "anyOf" | "oneOf":
                yield from self._breaking_all(shape, value)
            case "enum" if shape.kind in ("array", "object"):
                yield from self._breaking_all(shape, value[1])
            case "not":
                yield from (
                    _Violation(one._replace(mentioned=shape.mentioned)) for one in self._passing([shape], [value])
                )
            case "if":
                condition, then, otherwise = value
                yield from map(_Violation, self._failing_all(self._passing([shape], [condition]), [then]))
                yield from map(_Violation, self._failing_all([shape], [condition, otherwise]))
            case "items" if value[0] == 0 and not self._always_fails(shape.item(0), value[1]):
                yield _Violation(
                    sized(shape._replace(contains=(*shape.contains, Contains(value[1], holds=False))), least=1)
                )
            case "prefixItems" | "items":
                for at, schema in enumerate(value) if keyword == "prefixItems" else [value]:
                    is_total = at < shape.least and self._always_fails(shape.item(at), schema)
                    yield _Violation(sized(shape.with_items(at, [schema.terms(False)]), least=at + 1), is_total)
            case "contains":
                yield _Violation(shape.with_items(0, [], value.schema.terms(False)))
            case "required":
                listed = shape.listed()
                for name in value:
                    is_written = (
                        name in listed or shape.patterned or (shape.writes_unlisted and name not in shape.absent)
                    )
                    yield _Violation(_without(shape, name), not is_written)
            case "dependencies":
                for name, schema in value.items():
                    yield from map(_Violation, self._failing_all([shape.requiring(name)], [schema]))
            case "properties" | "patternProperties" | "additionalProperties":
                yield from self._breaking_a_member(shape, keyword, value)
            case _:
                yield from map(_Violation, _breaking_simple_keyword(shape, keyword, value))

    def _breaking_all(self, shape: Shape, schemas: list[Schema]) -> list[_Violation]:
        ways = [_Violation(shape, True)]
        for schema in schemas:
            parts = (
                _Violation(one.shape, way.is_total and one.is_total)
                for way in ways
                for one in self._failing_one(way.shape, schema)
            )
            ways = list(itertools.islice(parts, _MOST_VIOLATIONS))
        return ways

    def _breaking_a_member(self, shape: Shape, keyword: str, value: Json) -> Iterator[_Violation]:
        listed = shape.listed()
        if keyword == "properties":
            members = [(name, one) for name, one in value.items() if name in listed or shape.writes_unlisted]
        elif keyword == "patternProperties":
            members = [(name, one) for name in listed for pattern, one in value if name in pattern.sure]
        else:
            others = (name for name in listed if name not in value.names)
            members = [(name, value.schema) for name in others if not any(name in p.possible for p in value.patterns)]
        for name, schema in sorted(members, key=lambda member: member[0] not in shape.required):
            is_total = name in shape.required and self._always_fails(shape.member(name), schema)
            terms = schema.terms(False)
            properties = (*shape.properties, (name, terms)) if terms else shape.properties
            yield _Violation(shape.requiring(name)._replace(properties=properties), is_total)

    def _always_fails(self, terms: Terms, schema: Schema) -> bool:
        if (terms, schema) not in self._failing:
            self._failing[terms, schema] = False
            ways = (self._failing_one(shape, schema) for shape in self.shapes(terms))
            self._failing[terms, schema] = all(any(way.is_total for way in some) for some in ways)
        return self._failing[terms, schema]


def _needed(shape: Shape) -> list[Terms]:
    """The terms of the items or properties that every value of the shape must have."""
    if shape.kind == "array":
        return [shape.item(index) for index in range(min(shape.least, len(shape.prefix) + 1))]
    return [shape.member(name) for name in shape.required]


def _contained(shape: Shape) -> list[Terms]:
    """The terms of the item that `contains` requires, if they are the same wherever that item stands."""
    if len(shape.contains) != 1 or shape.prefix or not shape.contains[0].least:
        return []
    return [both(shape.items, shape.contains[0].schema.terms(shape.contains[0].holds))]


def _size(shape: Shape) -> int:
    return sys.getsizeof(shape) + 8 * sum(len(field) for field in shape if isinstance(field, tuple))


def _without(shape: Shape, name: str) -> Shape:
    return shape._replace(absent=shape.absent | {name})


def _breaking_simple_keyword(shape: Shape, keyword: str, value: Json) -> Iterator[Shape]:
    """The subsets of a shape that break a keyword that has no subschema."""
    if keyword in LOWER_BOUNDS:
        yield shape._replace(high=min(shape.high, (value[0], value[1] - 1)))
    elif keyword in UPPER_BOUNDS:
        yield shape._replace(low=max(shape.low, (value[0], value[1] + 1)))
    elif keyword in SIZES and keyword.startswith("min"):
        yield sized(shape, most=value - 1)
    elif keyword in SIZES:
        yield sized(shape, least=value + 1)
    elif keyword == "pattern":
        yield shape._replace(outside=(*shape.outside, value.possible))
    elif keyword == "type" and shape.kind not in value:
        if shape.kind != "number" or "integer" not in value:
            yield shape
        elif not shape.whole:
            yield shape._replace(whole=False)
    elif keyword == "multipleOf" and shape.values is not None:
        yield shape._replace(values=tuple(one for one in shape.values if is_multiple(one, value) == {False}))
    elif keyword == "multipleOf" and isinstance(value, int):
        yield shape._replace(gaps=(*shape.gaps, value))
    elif keyword == "enum":
        yield from _other_than(shape, [one for one in value[0] if kind_of(one) == shape.kind])


def _other_than(shape: Shape, values: list[Json]) -> Iterator[Shape]:
    if shape.values is not None:
        banned = set(values)
        yield shape._replace(values=tuple(one for one in shape.values if one not in banned))
    elif shape.kind == "string":
        yield shape._replace(outside=(*shape.outside, one_of(values))) if values else shape
    else:
        lows = [(-math.inf, 0), *((value, 1) for value in sorted(values))]
        highs = [*((value, -1) for value in sorted(values)), (math.inf, 0)]
        for low, high in zip(lows, highs, strict=True):
            yield shape._replace(low=max(shape.low, low), high=min(shape.high, high))
