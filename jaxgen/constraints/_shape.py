"""What a schema allows, with references, `allOf` and `anyOf` worked out."""

import dataclasses
import itertools
import math
import re
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from jaxgen.constraints._limits import MAX_ALTERNATIVES, too_large
from jaxgen.constraints._numbers import Bound, integer_bounds

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

Shapes: TypeAlias = tuple["Shape", ...]
"""The values that have any of these shapes. Where `None` stands instead, the schema is silent and allows all."""


@dataclasses.dataclass(frozen=True)
class Shape:
    """The values that pass every field. As in JSON Schema, a field about one type says nothing of the others."""

    path: str
    types: frozenset[str] = frozenset(TYPES)  # Here "number" is a number that is not an integer.
    mentioned: frozenset[str] = frozenset()  # The types that the schema names or has keywords for.
    values: Mapping[Hashable, Any] | None = None  # By `identity`.
    low: Bound = (-math.inf, 0)
    high: Bound = (math.inf, 0)
    min_length: int = 0
    max_length: float = math.inf
    patterns: tuple[str, ...] = ()
    min_items: int = 0
    max_items: float = math.inf
    prefix_items: tuple[Shapes | None, ...] = ()
    items: Shapes | None = None
    properties: Mapping[str, Shapes | None] = dataclasses.field(default_factory=dict)
    required: tuple[str, ...] = ()
    other_properties: Shapes | None = None

    def item(self, index: int) -> Shapes | None:
        return self.prefix_items[index] if index < len(self.prefix_items) else self.items

    def member(self, name: str) -> Shapes | None:
        return self.properties.get(name, self.other_properties)


def intersect(some: Shapes, others: Shapes) -> Shapes:
    """The values that both allow. The result is empty only if there is none, though it may not be empty even then."""
    if len(some) * len(others) > MAX_ALTERNATIVES:
        raise too_large(f"the schema at {some[0].path} has more than {MAX_ALTERNATIVES:,} alternatives")
    merged = (_pruned(_merge(one, other)) for one, other in itertools.product(some, others))
    return tuple(shape for shape in merged if shape.types and shape.values != {})


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema counts as equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, list):
        return "array", tuple(map(identity, value))
    if isinstance(value, dict):
        return "object", frozenset((name, identity(member)) for name, member in value.items())
    return _type_of(value), value


def _both(some: Shapes | None, others: Shapes | None) -> Shapes | None:
    if some is None or others is None:
        return others if some is None else some
    return some if some is others else intersect(some, others)


def _merge(a: Shape, b: Shape) -> Shape:
    if a.values is None or b.values is None:
        values = b.values if a.values is None else a.values
    else:
        values = {key: value for key, value in a.values.items() if key in b.values}
    prefix = range(max(len(a.prefix_items), len(b.prefix_items)))
    return Shape(
        path=a.path if a.mentioned else b.path,
        types=a.types & b.types,
        mentioned=a.mentioned | b.mentioned,
        values=values,
        low=max(a.low, b.low),
        high=min(a.high, b.high),
        min_length=max(a.min_length, b.min_length),
        max_length=min(a.max_length, b.max_length),
        patterns=tuple(dict.fromkeys(a.patterns + b.patterns)),
        min_items=max(a.min_items, b.min_items),
        max_items=min(a.max_items, b.max_items),
        prefix_items=tuple(_both(a.item(index), b.item(index)) for index in prefix),
        items=_both(a.items, b.items),
        properties={name: _both(a.member(name), b.member(name)) for name in {**a.properties, **b.properties}},
        required=tuple(dict.fromkeys(a.required + b.required)),
        other_properties=_both(a.other_properties, b.other_properties),
    )


def _pruned(shape: Shape) -> Shape:
    """Without the types and the values that its other fields rule out."""
    least, most = integer_bounds(shape.low, shape.high)
    needed_items = range(min(shape.min_items, len(shape.prefix_items) + 1))
    impossible = {
        "integer": least > most,
        "number": shape.low > shape.high,
        "string": shape.min_length > shape.max_length,
        "array": shape.min_items > shape.max_items or any(shape.item(index) == () for index in needed_items),
        "object": any(shape.member(name) == () for name in shape.required),
    }
    values = shape.values and {key: value for key, value in shape.values.items() if _passes(shape, value)}
    return dataclasses.replace(shape, types=frozenset(t for t in shape.types if not impossible.get(t)), values=values)


def _allows(shapes: Shapes | None, value: Any) -> bool:
    return shapes is None or any(
        _passes(s, value) and (s.values is None or identity(value) in s.values) for s in shapes
    )


def _passes(shape: Shape, value: Any) -> bool:
    """Whether a value passes every field but `values`."""
    if (kind := _type_of(value)) not in shape.types:
        return False
    match kind:
        case "integer" | "number":
            return shape.low <= (value, 0) <= shape.high
        case "string":
            fits = shape.min_length <= len(value) <= shape.max_length
            return fits and all(re.search(pattern, value) for pattern in shape.patterns)
        case "array":
            fits = shape.min_items <= len(value) <= shape.max_items
            return fits and all(_allows(shape.item(index), item) for index, item in enumerate(value))
        case "object":
            complete = value.keys() >= set(shape.required)
            return complete and all(_allows(shape.member(name), member) for name, member in value.items())
    return True


def _type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}[
        type(value)
    ]
