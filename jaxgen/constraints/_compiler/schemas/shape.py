"""A shape is a set of JSON values of one type, with no alternatives left in it. Each keyword narrows it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxgen._core.json import Json
from jaxgen.constraints._compiler.automata.language import Language
from jaxgen.constraints._compiler.limits import check_time
from jaxgen.constraints._compiler.patterns.ecma import SchemaPattern
from jaxgen.constraints._compiler.patterns.formats import INTEGER_FORMATS, string_format
from jaxgen.constraints._compiler.patterns.numbers import is_multiple
from jaxgen.constraints._compiler.patterns.ranges import Bound, integer_bounds
from jaxgen.constraints._compiler.schemas.document import Contains, Others, Schema, Terms
from jaxgen.constraints._compiler.schemas.keywords import ABOUT, LOWER_BOUNDS, SIZES, UPPER_BOUNDS


class Shape(NamedTuple):
    """The values of one kind that pass every field. What is inside an array or object is left as `Terms`."""

    kind: str
    mentioned: frozenset[str] = frozenset()  # The kinds that the schema names or has keywords for.
    values: tuple[Json, ...] | None = None  # The allowed scalars, if they are listed, as by `enum`.
    least: int = 0  # The fewest characters, items or properties.
    most: float = math.inf

    low: Bound = (-math.inf, 0)
    high: Bound = (math.inf, 0)
    whole: bool | None = None  # Whether a number must be an integer, must not be one, or may be either.
    steps: tuple[float, ...] = ()  # What a number is a multiple of.
    gaps: tuple[int, ...] = ()  # What a number is not a multiple of.

    inside: tuple[Language, ...] = ()  # What a string must match.
    outside: tuple[Language, ...] = ()  # What it must not match.

    prefix: tuple[Terms, ...] = ()
    items: Terms = ()
    contains: tuple[Contains, ...] = ()
    unique_at: str | None = None  # The path of the schema that has `uniqueItems`, if one does.

    properties: tuple[tuple[str, Terms], ...] = ()  # A name may come more than once.
    patterned: tuple[tuple[SchemaPattern, Schema], ...] = ()
    others: tuple[Others, ...] = ()
    names: Terms = ()
    required: tuple[str, ...] = ()
    absent: frozenset[str] = frozenset()
    lists_names: bool = False  # Whether the schema has `properties` or `patternProperties`.

    def item(self, index: int) -> Terms:
        return self.prefix[index] if index < len(self.prefix) else self.items

    def with_items(self, first: int, terms: Iterable[Terms], rest: Terms = ()) -> "Shape":
        """Adds terms for the items from `first` on, and `rest` for all that follow those."""
        added = [*[()] * first, *terms]
        added += [rest] * (len(self.prefix) - len(added))
        prefix = tuple(both(self.item(index), more) for index, more in enumerate(added))
        return self._replace(prefix=prefix, items=both(self.items, rest))

    def listed(self) -> list[str]:
        """The names of the properties that the schema mentions and allows, in its order."""
        names = dict.fromkeys([*(name for name, _ in self.properties), *self.required])
        return [name for name in names if name not in self.absent]

    @property
    def writes_unlisted(self) -> bool:
        """Whether to write properties that the schema neither lists nor has a pattern for.

        A schema that lists properties allows others by default, but its author seldom wants them.
        """
        if any(not others.schema.is_false for others in self.others):
            return True
        return not self.lists_names or (not self.patterned and self.least > len(self.listed()))

    def member(self, name: str) -> Terms:
        check_time()
        own = (terms for listed, terms in self.properties if listed == name)
        patterned = (schema.terms() for pattern, schema in self.patterned if name in pattern.possible)
        others = (
            schema.terms()
            for names, patterns, schema in self.others
            if name not in names and not any(name in pattern.sure for pattern in patterns)
        )
        return both(*own, *patterned, *others)

    def requiring(self, *names: str) -> "Shape":
        return self._replace(required=tuple(dict.fromkeys(self.required + names)))

    def allows(self, value: Json) -> bool:
        """Whether a scalar of this kind passes."""
        check_time()
        return (self.values is None or value in self.values) and self._passes(value)

    def simplified(self) -> "Shape | None":
        """Drops the listed values that other fields rule out. `None` if the fields contradict each other."""
        if self.values is not None:
            values = tuple(filter(self._passes, self.values))
            return Shape(self.kind, self.mentioned, values, whole=self.whole) if values else None
        least, most = integer_bounds(self.low, self.high) if self.whole else (0, 0)
        if self.low > self.high or least > most or max(self.least, len(self.required)) > self.most:
            return None
        return self if self.absent.isdisjoint(self.required) else None

    def _passes(self, value: Json) -> bool:
        if self.kind == "number":
            return (
                self.low <= (value, 0) <= self.high
                and self.whole in (None, value == int(value))
                and all(is_multiple(value, step) == {True} for step in self.steps)
                and all(is_multiple(value, gap) == {False} for gap in self.gaps)
            )
        return self.kind != "string" or (
            self.least <= len(value) <= self.most
            and all(value in language for language in self.inside)
            and not any(value in language for language in self.outside)
        )


EVERYTHING = (
    Shape("null", values=(None,)),
    Shape("boolean", values=(True, False)),
    *map(Shape, ("number", "string", "array", "object")),
)


def both(*terms: Terms) -> Terms:
    check_time()
    return tuple(dict.fromkeys(term for some in terms for term in some))


def kind_of(scalar: Json) -> str:
    return {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}[type(scalar)]


def mentioned_by(keyword: str, value: Json) -> set[str]:
    """The kinds of value that a keyword shows the schema to be about."""
    match keyword:
        case "type":
            return {"number" if name == "integer" else name for name in value}
        case "enum":
            return set(map(kind_of, value[0]))
        case "format":
            return {"number" if value in INTEGER_FORMATS else "string"}
    return {ABOUT[keyword]} if keyword in ABOUT else set()


def narrowed(shape: Shape, schema: Schema, keyword: str, value: Json) -> Shape | None:
    """The part of a shape that passes a keyword that brings no alternatives. `None` if no part does."""
    check_time()
    if keyword == "type":
        if shape.kind == "number" and "integer" in value and "number" not in value:
            return None if shape.whole is False else shape._replace(whole=True)
        return shape if shape.kind in value else None
    if shape.kind not in mentioned_by(keyword, value):
        return shape
    if keyword in LOWER_BOUNDS:
        return shape._replace(low=max(shape.low, value))
    if keyword in UPPER_BOUNDS:
        return shape._replace(high=min(shape.high, value))
    if keyword in SIZES:
        return sized(shape, least=value) if keyword.startswith("min") else sized(shape, most=value)
    match keyword:
        case "multipleOf":
            return shape._replace(steps=(*shape.steps, value))
        case "format" if value in INTEGER_FORMATS:
            least, most = INTEGER_FORMATS[value]
            bounded = shape._replace(low=max(shape.low, (least, 0)), high=min(shape.high, (most, 0)))
            return narrowed(bounded, schema, "type", {"integer"})
        case "format":
            language, longest = string_format(value)
            return sized(shape._replace(inside=(*shape.inside, language)), most=longest)
        case "pattern":
            pattern, longest = value.split_max_length()
            return sized(shape._replace(inside=(*shape.inside, pattern.sure)), most=longest)
        case "prefixItems":
            return shape.with_items(0, [item.terms() for item in value])
        case "items":
            return shape.with_items(value[0], [], value[1].terms())
        case "unevaluatedItems":
            return _unevaluated_items(shape, schema, value)
        case "contains":
            return shape._replace(contains=(*shape.contains, value))
        case "uniqueItems":
            return shape._replace(unique_at=schema.path)
        case "properties":
            listed = tuple((name, member.terms()) for name, member in value.items())
            return shape._replace(properties=shape.properties + listed, lists_names=True)
        case "patternProperties":
            return shape._replace(patterned=shape.patterned + value, lists_names=True)
        case "additionalProperties":
            return shape._replace(others=(*shape.others, value))
        case "unevaluatedProperties":
            return _unevaluated_properties(shape, schema, value)
        case "propertyNames":
            return shape._replace(names=both(shape.names, value.terms()))
    assert keyword in ("required", "discriminator")
    return shape.requiring(*value)


def sized(shape: Shape, least: int = 0, most: float = float("inf")) -> Shape:
    return shape._replace(least=max(shape.least, least), most=min(shape.most, most))


# An item or property that only an `anyOf`, `oneOf` or `if` evaluates is treated as unevaluated. That is stricter than
# the schema, so what is written is still valid.


def _unevaluated_items(shape: Shape, schema: Schema, rest: Schema) -> Shape:
    parts = [assertion for _, assertion in schema.with_parts() if assertion.is_binding]
    if any(keyword == "items" for keyword, _, _ in parts) or _is_in_a_part("unevaluatedItems", schema):
        return shape
    evaluated = max((len(value) for keyword, value, _ in parts if keyword == "prefixItems"), default=0)
    # Since draft 2020-12, the items that match a `contains` count as evaluated.
    contained = [
        one.value.schema
        for owner, one in schema.with_parts()
        if one.keyword == "contains" and min(owner.draft, schema.draft) >= 2020
    ]
    return shape.with_items(evaluated, [], (rest.or_any_of(contained) if contained else rest).terms())


def _is_in_a_part(keyword: str, schema: Schema) -> bool:
    """Whether a schema under `allOf` or `$ref` has this `unevaluated` keyword, and so evaluates all that is left."""
    return any(
        one.keyword == keyword and owner is not schema and owner.draft >= 2019 for owner, one in schema.with_parts()
    )


def _unevaluated_properties(shape: Shape, schema: Schema, rest: Schema) -> Shape:
    parts = [assertion for _, assertion in schema.with_parts() if assertion.is_binding]
    has_additional = any(keyword == "additionalProperties" for keyword, _, _ in parts)
    if has_additional or _is_in_a_part("unevaluatedProperties", schema):
        return shape
    names = frozenset(name for keyword, value, _ in parts if keyword == "properties" for name in value)
    patterns = tuple(one for keyword, value, _ in parts if keyword == "patternProperties" for one, _ in value)
    return shape._replace(others=(*shape.others, Others(names, patterns, rest)))
