"""Turns what a caller passes as a schema into plain JSON: parsed, of bounded size, and out of any API's envelope."""

import collections
import contextlib
import json
from collections.abc import Iterator, Mapping

from jaxgen._core.json import Json
from jaxgen.constraints._compiler.limits import MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_VALUES, too_large
from jaxgen.constraints._compiler.schemas.keywords import ANNOTATIONS, KEYWORDS, TYPES, looks_like_a_schema

# Where the response formats and the tool definitions of model APIs keep a schema.
_ENVELOPE_KEYS = (
    *("schema", "json_schema", "response_format", "function", "parameters"),
    *("inputSchema", "input_schema", "outputSchema", "output_schema"),
)


def as_json(schema: Mapping[str, Json] | str | bool) -> dict[str, Json] | bool:
    """A copy that holds only JSON's types, and in which no part occurs in two places."""
    parsed: Json = dict(schema) if isinstance(schema, Mapping) else schema
    if isinstance(schema, str):
        _check_size(schema.count("{") + schema.count("["), len(schema))
        with _naming_bad_json():
            parsed = json.loads(schema.removeprefix("\ufeff"), object_pairs_hook=_without_repeats)
    _measure(parsed, {})
    with _naming_bad_json():
        parsed = json.loads(json.dumps(parsed, allow_nan=False))
    if not isinstance(parsed, dict | bool):
        raise ValueError(f"schema must be a JSON object, got {parsed!r}")
    return parsed


def unwrapped(schema: dict[str, Json] | bool) -> dict[str, Json] | bool:
    """The schema inside an envelope such as `{"name": ..., "schema": ...}`. Any other schema stays as it is."""
    if isinstance(schema, bool) or (schema.keys() - {"type"}) & KEYWORDS:
        return schema
    if "type" in schema and (not isinstance(schema["type"], str) or schema["type"] in TYPES):
        return schema
    keys = [key for key in _ENVELOPE_KEYS if isinstance(schema.get(key), dict)]
    # Beside other schemas, a key such as "parameters" is more likely the name of a property.
    if not keys or any(looks_like_a_schema(schema[key]) for key in schema.keys() - {*keys} - ANNOTATIONS):
        return schema
    if len(keys) > 1:
        raise ValueError(f"schema holds one schema under {keys[0]!r} and one under {keys[1]!r}: pass the one you mean")
    return unwrapped(schema[keys[0]])


def _measure(value: object, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """The numbers of values and of characters once every shared part is written out, without writing any out."""
    if not isinstance(value, dict | list | tuple):
        return 1, len(value) if isinstance(value, str) else value.bit_length() // 3 if isinstance(value, int) else 0
    if id(value) not in known:
        known[id(value)] = 0, 0  # A part that holds itself is left for `json` to report.
        values, characters = 1, sum(len(str(key)) for key in value) if isinstance(value, dict) else 0
        for part in value.values() if isinstance(value, dict) else value:
            more = _measure(part, known)
            _check_size(values := values + more[0], characters := characters + more[1])
        known[id(value)] = values, characters
    return known[id(value)]


def _check_size(values: int, characters: int) -> None:
    if values > MAX_SCHEMA_VALUES or characters > MAX_SCHEMA_CHARACTERS:
        raise too_large(
            f"as JSON, the schema has more than {MAX_SCHEMA_VALUES:,} values or {MAX_SCHEMA_CHARACTERS:,} characters",
            "Put the parts that repeat under '$defs', and use '$ref'",
        )


@contextlib.contextmanager
def _naming_bad_json() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"schema is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    if len(result := dict(pairs)) < len(pairs):
        ((name, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {name!r} occurs twice in one object")
    return result
