"""Reads a JSON schema. Each keyword is either enforced, or an annotation, or an error."""

import collections
import difflib
import functools
import itertools
import json
import urllib.parse
from collections.abc import Mapping
from typing import Any

from jaxgen.constraints._formats import FORMATS
from jaxgen.constraints._shape import TYPES, Shape, Shapes, identity, intersect
from jaxgen.constraints._translate import parse

_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$comment", "$defs", "definitions"),
}
_ENFORCED = {
    *("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "discriminator"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "prefixItems", "items"),
    *("properties", "required", "additionalProperties"),
}
_BOUNDS = {
    "minimum": ("low", 0),
    "exclusiveMinimum": ("low", 1),
    "maximum": ("high", 0),
    "exclusiveMaximum": ("high", -1),
}
_COUNTS = {
    "minLength": ("string", "min_length"),
    "maxLength": ("string", "max_length"),
    "minItems": ("array", "min_items"),
    "maxItems": ("array", "max_items"),
}
_NUMBERS = frozenset({"integer", "number"})


def read_schema(schema: Any) -> Shapes:
    document = _as_json(schema)
    if not isinstance(document, dict):
        raise ValueError(f"schema must be a JSON object, got {document!r}")
    return _Reader(document).read(document, "#")


def _as_json(schema: Any) -> Any:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping | str):
        raise TypeError(f"schema must be a dict, JSON text or a pydantic model class, got {schema!r}")
    try:
        if isinstance(schema, str):
            schema = json.loads(schema.removeprefix("\ufeff"), object_pairs_hook=_without_repeats)
        return json.loads(json.dumps(dict(schema) if isinstance(schema, Mapping) else schema, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"schema is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in collections.Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {name!r} occurs twice in one object")
    return dict(pairs)


class _Reader:
    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document
        self._referenced: dict[str, Shapes | None] = {"#": None}  # `None` while it is being read.

    def read(self, schema: Any, path: str) -> Shapes:
        if isinstance(schema, bool):
            return (Shape(path),) if schema else ()
        if not isinstance(schema, dict):
            raise ValueError(f"the schema at {path} must be an object or a boolean, got {schema!r}")
        parts = [self._keyword(schema, keyword, path) for keyword in schema if _asserts(schema, keyword, path)]
        shapes = functools.reduce(intersect, [(Shape(path),), *parts])
        if all(shape.mentioned and not shape.mentioned & shape.types and not shape.values for shape in shapes):
            raise ValueError(f"no value is valid under the schema at {path}: its keywords contradict each other")
        return shapes

    def _subschema(self, schema: Any, path: str) -> Shapes | None:
        shapes = self.read(schema, path)
        return None if shapes == (Shape(path),) else shapes

    def _keyword(self, schema: dict[str, Any], keyword: str, path: str) -> Shapes:
        """What one keyword allows."""
        value, here = schema[keyword], f"{path}/{keyword}"

        def expect(condition: Any, what: str) -> None:
            if not condition:
                raise ValueError(f"{keyword!r} at {path} must be {what}, got {value!r}")

        def about(*mentioned: str, **fields: Any) -> Shapes:
            return (Shape(path, mentioned=frozenset(mentioned), **fields),)

        if keyword in _BOUNDS:
            expect(type(value) in (int, float), "a number")
            field, side = _BOUNDS[keyword]
            return about(*_NUMBERS, **{field: (value, side)})
        if keyword in _COUNTS:
            expect(type(value) in (int, float) and value >= 0 and value == int(value), "a whole number")
            kind, field = _COUNTS[keyword]
            return about(kind, **{field: int(value)})
        if keyword in ("enum", "allOf", "anyOf", "oneOf", "prefixItems"):
            expect(isinstance(value, list) and value, "a list that is not empty")
        match keyword:
            case "type":
                names = value if isinstance(value, list) else [value]
                expect(all(name in TYPES for name in names), f"one or several of {', '.join(TYPES)}")
                types = frozenset(names) | (_NUMBERS if "number" in names else frozenset())
                return about(*types, types=types)
            case "enum" | "const":
                return about(values={identity(one): one for one in (value if keyword == "enum" else [value])})
            case "$ref":
                expect(isinstance(value, str) and value.partition("/")[0] == "#", "a local pointer, as '#/$defs/Name'")
                return self._reference(value, path)
            case "allOf":
                return functools.reduce(intersect, self._each(value, here))
            case "anyOf":
                return tuple(itertools.chain(*self._each(value, here)))
            case "oneOf":
                # Two alternatives need only exclude each other among the values that the other keywords allow.
                siblings = self.read({name: schema[name] for name in schema if name != keyword}, path)
                alternatives = self._each(value, here)
                _require_exclusive([intersect(siblings, shapes) for shapes in alternatives], path)
                return tuple(itertools.chain(*alternatives))
            case "discriminator":  # From OpenAPI and pydantic, which refuse an object without that property.
                expect(isinstance(value, dict) and isinstance(value.get("propertyName"), str), "{'propertyName': name}")
                return about(required=(value["propertyName"],))
            case "pattern":
                expect(isinstance(value, str), "a string")
                parse(value, f"'pattern' at {path}")
                return about("string", patterns=(value,))
            case "format":
                expect(isinstance(value, str) and value in FORMATS, f"one that can be enforced ({', '.join(FORMATS)})")
                return about("string", patterns=(FORMATS[value],))
            case "prefixItems":
                return about(
                    "array", prefix_items=tuple(self._subschema(s, f"{here}/{i}") for i, s in enumerate(value))
                )
            case "items":
                expect(not isinstance(value, list), "one schema (a list goes under 'prefixItems')")
                prefix = schema.get("prefixItems")
                exempt = (None,) * len(prefix) if isinstance(prefix, list) else ()
                return about("array", prefix_items=exempt, items=self._subschema(value, here))
            case "properties":
                expect(isinstance(value, dict), "an object")
                return about("object", properties={n: self._subschema(s, f"{here}/{n}") for n, s in value.items()})
            case "required":
                expect(isinstance(value, list) and all(isinstance(name, str) for name in value), "a list of names")
                return about("object", required=tuple(value))
        assert keyword == "additionalProperties"
        listed = dict.fromkeys(schema["properties"]) if isinstance(schema.get("properties"), dict) else {}
        return about("object", properties=listed, other_properties=self._subschema(value, here))

    def _each(self, schemas: list[Any], path: str) -> list[Shapes]:
        return [self.read(schema, f"{path}/{index}") for index, schema in enumerate(schemas)]

    def _reference(self, pointer: str, path: str) -> Shapes:
        if pointer not in self._referenced:
            self._referenced[pointer] = None
            self._referenced[pointer] = self.read(self._look_up(pointer, path), pointer)
        if (shapes := self._referenced[pointer]) is None:
            raise ValueError(
                f"'$ref' at {path} makes {pointer} recursive, and a finite automaton cannot follow nesting of any "
                "depth: write out the levels that you need"
            )
        return shapes

    def _look_up(self, pointer: str, path: str) -> Any:
        found: Any = self._document
        for step in urllib.parse.unquote(pointer).split("/")[1:]:
            try:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                raise ValueError(f"'$ref' at {path} points to {pointer}, which is not in the schema") from None
        return found


def _asserts(schema: dict[str, Any], keyword: str, path: str) -> bool:
    """Whether a keyword rules any value out. Raises if it might, and would not be enforced."""
    if keyword in _ENFORCED:
        return True
    if keyword in _ANNOTATIONS or (keyword, path) == ("$id", "#"):
        return False
    if keyword == "uniqueItems" and schema[keyword] is False:
        return False
    close = difflib.get_close_matches(keyword, sorted(_ENFORCED | _ANNOTATIONS), n=1, cutoff=0.88)
    advice = f"did you mean {close[0]!r}?" if close else "remove it, and check the output for it yourself"
    raise ValueError(f"{keyword!r} at {path} is not a keyword that a constraint can enforce; {advice}")


def _require_exclusive(alternatives: list[Shapes], path: str) -> None:
    for (first, some), (second, others) in itertools.combinations(enumerate(alternatives), 2):
        if intersect(some, others):
            raise ValueError(
                f"'oneOf' at {path} cannot be enforced, because a value might be valid under both its alternatives "
                f"{first} and {second}: use 'anyOf', or give each its own type or a required 'const' property"
            )
