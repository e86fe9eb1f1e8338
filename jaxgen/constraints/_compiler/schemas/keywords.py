"""Which keywords of JSON Schema assert something, in which drafts, and what their values must look like."""

import difflib
import functools
from collections.abc import Callable
from typing import Any

from jaxgen._core.json import Json
from jaxgen.constraints._compiler.limits import check_time

LATEST = 2020
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

SIZES = {
    "minLength": "string",
    "maxLength": "string",
    "minItems": "array",
    "maxItems": "array",
    "minProperties": "object",
    "maxProperties": "object",
}
LOWER_BOUNDS, UPPER_BOUNDS = {"minimum": 0, "exclusiveMinimum": 1}, {"maximum": 0, "exclusiveMaximum": -1}
DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")

ABOUT = {
    **SIZES,
    **dict.fromkeys([*LOWER_BOUNDS, *UPPER_BOUNDS, "multipleOf"], "number"),
    "pattern": "string",
    **dict.fromkeys(["prefixItems", "items", "unevaluatedItems", "contains", "uniqueItems"], "array"),
    **dict.fromkeys(["properties", "patternProperties", "additionalProperties", "unevaluatedProperties"], "object"),
    **dict.fromkeys(["required", "propertyNames", "discriminator", *DEPENDENCIES], "object"),
}
"""The type that a keyword is about. Values of other types pass it."""


def _is_number(value: Json) -> bool:
    return type(value) in (int, float)


def is_names(value: Json) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_a(*types: type) -> Callable[[Json], bool]:
    return lambda value: isinstance(value, types)


_FORMS: list[tuple[tuple[str, ...], str, Callable[[Any], bool]]] = [
    (("type",), f"one or several of {', '.join(TYPES)}", lambda v: v in TYPES or (is_names(v) and {*v} <= {*TYPES})),
    (("minimum", "maximum"), "a number", _is_number),
    (("exclusiveMinimum", "exclusiveMaximum"), "a number", _is_a(int, float)),
    (("multipleOf",), "a number above 0", lambda v: _is_number(v) and v > 0),
    ((*SIZES, "minContains", "maxContains"), "a whole number", lambda v: _is_number(v) and v >= 0 and v == int(v)),
    (("pattern", "format", "$ref"), "a string", _is_a(str)),
    (
        ("enum", "allOf", "anyOf", "oneOf", "prefixItems"),
        "a list that is not empty",
        lambda v: type(v) is list and v != [],
    ),
    (("required",), "a list of names", is_names),
    (("uniqueItems",), "true or false", _is_a(bool)),
    (("properties", "patternProperties", *DEPENDENCIES), "an object", _is_a(dict)),
    (("items",), "a schema or a list of schemas", _is_a(dict, bool, list)),
    (("not", "if", "then", "else", "contains", "propertyNames"), "a schema", _is_a(dict, bool)),
    (("additionalItems", "unevaluatedItems"), "a schema", _is_a(dict, bool)),
    (("additionalProperties", "unevaluatedProperties"), "a schema", _is_a(dict, bool)),
    (("const", "discriminator"), "any value", _is_a(object)),
]
_FORM_OF = {keyword: (what, fits) for keywords, what, fits in _FORMS for keyword in keywords}
_TYPICAL_KEYWORDS = ("type", "properties", "enum", "$ref", "anyOf", "oneOf", "allOf")
_UNENFORCED = {"$dynamicRef", "$recursiveRef"}
_UNENFORCED_IN_DRAFT_3 = {"extends", "disallow", "divisibleBy"}

KEYWORDS = frozenset({*_FORM_OF, *_UNENFORCED})
ANNOTATIONS = frozenset(
    {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$comment", "$defs"}
    | {"definitions", "title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"contentEncoding", "contentMediaType", "contentSchema", "format", "nullable", "externalDocs", "xml"}
)
"""The keys of JSON Schema and OpenAPI that may stand in a schema that is meant to allow any value."""

_SINCE = {
    **dict.fromkeys(["const", "contains", "propertyNames"], 6),
    "if": 7,
    **dict.fromkeys(["dependentRequired", "dependentSchemas"], 2019),
    "prefixItems": 2020,
}


def draft_of(schema: dict[str, Json], inherited: int) -> int:
    names = {"draft-03": 3, "draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019, "2020-12": 2020}
    return next((draft for name, draft in names.items() if name in str(schema.get("$schema"))), inherited)


def is_binding(keyword: str, schema: dict[str, Json], draft: int) -> bool:
    """Whether every validator of that draft rejects a value that breaks the keyword."""
    if draft <= 7 and "$ref" in schema:
        return keyword == "$ref"
    if keyword == "dependencies":
        return draft <= 7
    return keyword not in ("format", "discriminator") and draft >= _SINCE.get(keyword, 4)


def asserts(keyword: str, value: Json, path: str, draft: int) -> bool:
    """Whether a keyword can rule a value out. Raises if it is malformed, seems misspelt, or would not be enforced."""
    check_time()
    if keyword in _FORM_OF:
        what, fits = _FORM_OF[keyword]
        if not fits(value):
            raise ValueError(f"{keyword!r} at {path} must be {what}, got {value!r}")
        return True
    if keyword in _UNENFORCED or (draft == 3 and keyword in _UNENFORCED_IN_DRAFT_3):
        advice = "remove it, and check the output for it yourself"
    elif len(keyword) <= 64 and not _is_private(keyword) and (meant := _near_miss(keyword)):
        advice = f"did you mean {meant!r}?"
    else:
        return False
    raise ValueError(f"{keyword!r} at {path} is not a keyword that a constraint can enforce; {advice}")


def stray_keys(schema: dict[str, Json]) -> list[str]:
    """The keys that are not annotations, and have no prefix that marks an extension (`x-` or `_`)."""
    return [key for key in schema if key not in ANNOTATIONS and not _is_private(key)]


def looks_like_a_schema(value: Json) -> bool:
    return isinstance(value, dict) and any(key in value and _FORM_OF[key][1](value[key]) for key in _TYPICAL_KEYWORDS)


def _is_private(key: str) -> bool:
    return key.startswith(("_", "x-"))


@functools.lru_cache(maxsize=1024)
def _near_miss(keyword: str) -> str | None:
    known = {name.lower(): name for name in _FORM_OF}
    close = difflib.get_close_matches(keyword.lower(), known, n=1, cutoff=0.87)
    return known[close[0]] if close else None
