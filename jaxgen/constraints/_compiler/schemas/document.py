"""Parses a JSON schema of any draft into one form. Each subschema is parsed when it is first needed."""

import functools
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import referencing
import referencing.exceptions
import referencing.jsonschema

from jaxgen._core.json import Json
from jaxgen.constraints._compiler.limits import check_time, reserve
from jaxgen.constraints._compiler.patterns.ecma import SchemaPattern
from jaxgen.constraints._compiler.patterns.formats import ANNOTATION_FORMATS, INTEGER_FORMATS, STRING_FORMATS
from jaxgen.constraints._compiler.schemas import keywords
from jaxgen.constraints._compiler.schemas.keywords import (
    DEPENDENCIES,
    KEYWORDS,
    LATEST,
    LOWER_BOUNDS,
    SIZES,
    UPPER_BOUNDS,
    looks_like_a_schema,
)
from jaxgen.constraints._compiler.schemas.source import as_json, unwrapped

_SPECIFICATIONS = {
    3: referencing.jsonschema.DRAFT3,
    4: referencing.jsonschema.DRAFT4,
    6: referencing.jsonschema.DRAFT6,
    7: referencing.jsonschema.DRAFT7,
    2019: referencing.jsonschema.DRAFT201909,
    2020: referencing.jsonschema.DRAFT202012,
}

Terms: TypeAlias = tuple[tuple["Schema", bool], ...]
"""The values that are valid under each schema marked true, and invalid under each marked false."""


class Assertion(NamedTuple):
    """A keyword and its parsed value. `is_binding` says that every validator rejects a value that breaks it."""

    keyword: str
    value: Json
    is_binding: bool


class Others(NamedTuple):
    """A schema for the properties that have none of these names and match none of these patterns."""

    names: frozenset[str]
    patterns: tuple[SchemaPattern, ...]
    schema: "Schema"


class Contains(NamedTuple):
    """From `least` to `most` items must be valid under the schema; or invalid, if `holds` is false."""

    schema: "Schema"
    least: int = 1
    most: float = math.inf
    holds: bool = True


class Document:
    """A whole schema.

    Attributes:
        root: The schema at `#`.
        warnings: What is not enforced as the caller might expect.
    """

    def __init__(self, parsed: dict[str, Json] | bool, warnings: Iterable[str] = ()) -> None:
        self.schemas: dict[Any, Schema] = {}
        self.warnings = list(warnings)
        draft = keywords.draft_of(parsed, LATEST) if isinstance(parsed, dict) else LATEST
        resource = _SPECIFICATIONS[draft].create_resource(parsed)
        uri = _own_id(parsed, draft) or ""
        resolver = referencing.Registry().with_resource(uri, resource).resolver(uri)
        self.root = self.schema(parsed, "#", draft, resolver)

    @classmethod
    def of(cls, source: Mapping[str, Json] | str | bool) -> "Document":
        """The document of a schema as a caller gave it."""
        parsed = unwrapped(as_json(source))
        document = cls(parsed)
        if isinstance(parsed, dict) and parsed and not list(document.root.with_parts()) and not document.warnings:
            document.warnings.append(_asserts_nothing("#", list(parsed)))
        return document

    def schema(self, contents: Json, path: str, draft: int, resolver: Any) -> "Schema":
        """Equal subschemas are one object, so that what is worked out for one serves them all."""
        if not isinstance(contents, dict | bool):
            raise ValueError(f"the schema at {path} must be an object or a boolean, got {contents!r}")
        check_time()
        text = json.dumps(contents)
        # What a `$ref` means depends on where it stands, so a subschema with one is not shared. The others are kept
        # under a hash, since keeping the text of every level would take quadratic memory.
        key = id(contents) if '"$ref"' in text else hashlib.sha256(text.encode()).digest(), draft
        if key not in self.schemas:
            reserve(1024 + len(path))
            self.schemas[key] = Schema(self, contents, path, draft, resolver)
        return self.schemas[key]


class Schema:
    """One subschema, at `path`."""

    def __init__(
        self, document: Document, contents: dict[str, Json] | bool, path: str, draft: int, resolver: Any
    ) -> None:
        self.path, self.is_false = path, contents is False or contents == {"not": {}}
        self._contents = contents if isinstance(contents, dict) else {}
        self._document, self._resolver = document, resolver
        self.draft = keywords.draft_of(self._contents, draft)

    @functools.cached_property
    def assertions(self) -> list[Assertion]:
        if self.is_false:
            return [Assertion("type", frozenset(), True)]
        contents = self._contents
        known = [
            keyword for keyword, value in contents.items() if keywords.asserts(keyword, value, self.path, self.draft)
        ]
        assertions = [
            Assertion(
                name,
                read,
                keywords.is_binding(keyword, contents, self.draft) and self._means_the_same_to_all(keyword),
            )
            for keyword in known
            for name, read in self._parse(keyword, contents[keyword])
        ]
        self._warn_of_stray_keys(assertions)
        return assertions

    def _warn_of_stray_keys(self, assertions: list[Assertion]) -> None:
        """Unknown keys are legal. But in a schema that says little else, they were most likely meant to constrain."""
        stray = keywords.stray_keys(self._contents)
        if stray and not assertions:
            self._document.warnings.append(_asserts_nothing(self.path, stray))
        elif {one.keyword for one in assertions} <= {"type", "required", "additionalProperties"}:
            misplaced = [key for key in stray if key not in KEYWORDS and looks_like_a_schema(self._contents[key])]
            if misplaced:
                self._document.warnings.append(
                    f"{misplaced[0]!r} at {self.path} holds a schema but is not a keyword, so it is not enforced; "
                    "properties belong under 'properties'"
                )

    def or_any_of(self, others: list["Schema"]) -> "Schema":
        """The schema of the values that are valid under this one or under any of the others."""
        if (key := ("anyOf", self, *others)) not in self._document.schemas:
            union = self._document.schemas[key] = Schema(self._document, True, self.path, self.draft, self._resolver)
            union.assertions = [Assertion("anyOf", [self, *others], True)]
        return self._document.schemas[key]

    def terms(self, holds: bool = True) -> Terms:
        """This schema as a term. A bare `$ref` is replaced by its target, so that the two compare equal."""
        schema = next(one for one in self._followed() if [a.keyword for a in one.assertions] != ["$ref"])
        allows_anything = not schema.assertions if holds else schema.is_false
        return () if allows_anything else ((schema, holds),)

    def with_parts(self) -> Iterator[tuple["Schema", Assertion]]:
        """The assertions, with those of `$ref` and `allOf` in their places. A part that repeats comes once."""
        is_finished: dict[Schema, bool] = {}

        def walk(schema: Schema) -> Iterator[tuple[Schema, Assertion]]:
            check_time()
            is_finished[schema] = False
            for assertion in schema.assertions:
                if assertion.keyword not in ("$ref", "allOf"):
                    yield schema, assertion
                    continue
                for part in assertion.value:
                    if part not in is_finished:
                        yield from walk(part)
                    elif not is_finished[part]:
                        raise part._circular()
            is_finished[schema] = True

        return walk(self)

    def _followed(self) -> Iterator["Schema"]:
        schema, seen = self, set()
        while schema not in seen:
            yield schema
            seen.add(schema)
            check_time()
            schema = schema.assertions[0].value[0]
        raise self._circular()

    def _circular(self) -> ValueError:
        return ValueError(f"the schema at {self.path} is defined as itself, with no array or object in between")

    def _means_the_same_to_all(self, keyword: str) -> bool:
        if keyword == "contains":
            return not self._contents.keys() & {"minContains", "maxContains"}
        return keyword != "items" or self.draft < 2020 or not isinstance(self._contents["items"], list)

    def _parse(self, keyword: str, value: Json) -> Iterator[tuple[str, Json]]:
        contents, here = self._contents, f"{self.path}/{keyword}"
        match keyword:
            case "type":
                yield keyword, frozenset([value] if isinstance(value, str) else value)
            case "enum" | "const":
                values = value if keyword == "enum" else [value]
                scalars = [one for one in values if not isinstance(one, list | dict)]
                yield "enum", (scalars, [self._constant(one, here) for one in values if isinstance(one, list | dict)])
            case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
                if value is True:  # Draft 4 marks the other keyword as exclusive.
                    value = contents.get(keyword.removeprefix("exclusive").lower(), False)
                if value is not False:
                    yield keyword, (value, (LOWER_BOUNDS | UPPER_BOUNDS)[keyword])
            case _ if keyword in SIZES:
                yield keyword, int(value)
            case "multipleOf" | "required":
                yield keyword, value
            case "uniqueItems" if value:
                yield keyword, value
            case "discriminator" if isinstance(value, dict) and isinstance(value.get("propertyName"), str):
                yield keyword, [value["propertyName"]]  # OpenAPI and pydantic refuse an object without it.
            case "pattern":
                yield keyword, SchemaPattern(value, f"'pattern' at {self.path}")
            case "format" if value in STRING_FORMATS or value in INTEGER_FORMATS:
                yield keyword, value
            case "format" if value not in ANNOTATION_FORMATS:
                self._document.warnings.append(f"the format {value!r} at {self.path} is unknown, and is not enforced")
            case "$ref":
                yield keyword, [self._referenced(value)]
            case "allOf" | "anyOf" | "oneOf" | "prefixItems":
                yield keyword, self._children(value, here)
            case "not" | "propertyNames":
                yield keyword, self._child(value, here)
            case "if" if "then" in contents or "else" in contents:
                yield keyword, [self._sibling(name) for name in ("if", "then", "else")]
            case "items" if isinstance(value, list):
                yield "prefixItems", self._children(value, here)
                if "additionalItems" in contents:
                    yield "items", (len(value), self._sibling("additionalItems"))
            case "items":
                exempt = len(contents.get("prefixItems", ())) if self.draft >= 2020 else 0
                yield keyword, (exempt, self._child(value, here))
            case "contains":
                least = int(contents.get("minContains", 1))
                least = least if self.draft >= 2019 else max(least, 1)
                yield keyword, Contains(self._child(value, here), least, contents.get("maxContains", math.inf))
            case "properties":
                yield keyword, {name: self._child(one, f"{here}/{name}") for name, one in value.items()}
            case "patternProperties":
                schemas = (self._child(one, f"{here}/{source}") for source, one in value.items())
                yield keyword, tuple(zip(self._name_patterns(), schemas, strict=True))
            case "additionalProperties":
                yield (
                    keyword,
                    Others(frozenset(contents.get("properties", ())), self._name_patterns(), self._child(value, here)),
                )
            case "unevaluatedItems" | "unevaluatedProperties":
                yield keyword, self._child(value, here)
            case _ if keyword in DEPENDENCIES:
                yield "dependencies", {name: self._dependent(one, f"{here}/{name}") for name, one in value.items()}

    def _name_patterns(self) -> tuple[SchemaPattern, ...]:
        sources = self._contents.get("patternProperties", ())
        return tuple(SchemaPattern(one, f"{one!r} of 'patternProperties' at {self.path}") for one in sources)

    def _dependent(self, value: Json, path: str) -> "Schema":
        return self._child({"required": value} if isinstance(value, list) else value, path)

    def _constant(self, value: list[Json] | dict[str, Json], path: str) -> "Schema":
        """The schema of exactly one array or object."""
        if isinstance(value, list):
            items = {"prefixItems": [{"const": item} for item in value]} if value else {}
            contents = {"type": "array", "minItems": len(value), "maxItems": len(value), **items}
        else:
            members = {name: {"const": member} for name, member in value.items()}
            contents = {"type": "object", "properties": members, "required": [*value], "additionalProperties": False}
        return self._document.schema(contents, path, LATEST, self._resolver)

    def _sibling(self, keyword: str) -> "Schema":
        return self._child(self._contents.get(keyword, True), f"{self.path}/{keyword}")

    def _children(self, schemas: list[Json], path: str) -> list["Schema"]:
        return [self._child(one, f"{path}/{index}") for index, one in enumerate(schemas)]

    def _child(self, contents: Json, path: str) -> "Schema":
        resolver = self._resolver
        if _own_id(contents, self.draft):
            resolver = resolver.in_subresource(_SPECIFICATIONS[self.draft].create_resource(contents))
        return self._document.schema(contents, path, self.draft, resolver)

    def _referenced(self, reference: str) -> "Schema":
        try:
            found = self._resolver.lookup(reference)
        # The last three come from a pointer that runs through something other than a schema.
        except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError):
            raise ValueError(
                f"'$ref' at {self.path} points to {reference}, which is not in the schema; no other file is read"
            ) from None
        return self._document.schema(found.contents, reference, self.draft, found.resolver)


def _asserts_nothing(path: str, keys: list[str]) -> str:
    listed = ", ".join(map(repr, keys[:5])) + ", ..." * (len(keys) > 5)
    return (
        f"the schema at {path} has keys ({listed}) but asserts nothing, so any JSON value may be written there. "
        "Describe the value with keywords such as 'type' and 'properties', or write {} to allow any"
    )


def _own_id(contents: Json, draft: int) -> str | None:
    if isinstance(contents, dict) and isinstance(contents.get("id" if draft <= 4 else "$id"), str):
        return _SPECIFICATIONS[draft].create_resource(contents).id()
    return None
