"""Reads the arguments of a call in the syntaxes where transformers' parser would drop or retype some."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import regex

from jaxgen.text._messages.delimiters import SLOTS, spellings

_CONSTANTS = {"True": True, "False": False, "None": None}
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_DEEPEST = 6  # Levels of `$ref` and of alternatives. A schema may refer to itself.
_MOST_PARTS = 256


def strict_json(text: str) -> Any:
    """`json.loads`, but a key that comes twice is an error."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            raise ValueError("a key comes twice")
        return members

    return json.loads(text, object_pairs_hook=unique)


def as_json(text: str, options: Mapping[str, Any]) -> str:
    """Rewrites a dialect with quotes of its own or bare keys, as Gemma 4's. The options are a field's."""
    quotes = [map(regex.escape, pair) for pair in options.get("string_delims", ())]
    patterns = [f"{opening}(?P<string>.*?){closing}" for opening, closing in quotes]
    if options.get("unquoted_keys"):
        patterns += [r'(?<=[{,])\s*(?P<key>[^{}\[\],:"<]+?)\s*:', r"(?P<none>\bNone\b)"]

    def rewritten(match: Any) -> str:
        match match.lastgroup:
            case "string":
                return json.dumps(match["string"])
            case "key":
                return json.dumps(match["key"]) + ":"
        return "null" if match.lastgroup else match[0]

    return regex.sub("|".join([r'"(?:\\.|[^"\\])*"', *patterns]), rewritten, text, flags=regex.DOTALL)


def tagged_texts(body: str, tag_pattern: str) -> dict[str, str]:
    """The text of each argument between tags. A value ends only where the next tag begins, or the body ends.

    Raises:
        ValueError: Some of the body belongs to no argument, or an argument comes twice.
    """
    starts = {text.partition(SLOTS["key"])[0] for text in spellings(tag_pattern)} - {""}
    next_tag = "|".join(map(regex.escape, starts))
    texts, at = dict[str, str](), 0
    # Some templates leave a call's inner closing tag in its body.
    for end in (r"\Z", r"(?:</[^<>]*>\s*)+\Z"):
        pattern = regex.compile(rf"\s*(?:{tag_pattern})(?=\s*(?:{next_tag}|{end}))", regex.DOTALL)
        while (match := pattern.match(body, at)) and match["key"] not in texts:
            texts[match["key"]], at = match["value"], match.end()
    if not regex.fullmatch(r"\s*(?:</[^<>]*>\s*)*", body, pos=at):
        raise ValueError("the body is not a list of arguments")
    return texts


def swallows_argument(text: str, tag_pattern: str, schema: Any) -> bool:
    """Whether a value holds the start of an argument that the tool may have, as when a closing tag is missing."""
    head = regex.split(r"\(\?P?<value>", tag_pattern)[0]
    try:
        keys = [match["key"] for match in regex.finditer(head, text)]
    except (regex.error, IndexError):  # The pattern is not a key and then a value.
        return False
    listed = {key for part in _parts(schema, schema) for key in _mapping(part.get("properties"))}
    return any(key in listed or not listed for key in keys)


def typed(text: str, key: str, schema: Any) -> Any:
    """The value of an argument with no quotes: what its text spells in JSON if the schema takes that, or the text."""
    parts = list(_parts(schema, schema))
    own = [properties[key] for part in parts if key in (properties := _mapping(part.get("properties")))]
    own = own or [_mapping(part.get("additionalProperties")) for part in parts if part.get("additionalProperties")]

    def fits(value: Any) -> bool:
        return not own or any(_fits(value, one, schema) for one in own)

    with contextlib.suppress(ValueError, RecursionError):
        value = _CONSTANTS[text.strip()] if text.strip() in _CONSTANTS else strict_json(text)
        is_exact = type(value) not in (int, float) or repr(value) == text
        if not isinstance(value, str) and json.dumps(value, allow_nan=False) and fits(value):
            return value if is_exact or not fits(text) else text
    return text


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _listed(part: Mapping[str, Any], keyword: str) -> list[Any]:
    return list(value[:_MOST_PARTS]) if isinstance(value := part.get(keyword), list | tuple) else []


def _referred(part: Mapping[str, Any], root: Any) -> list[Any]:
    if not isinstance(reference := part.get("$ref"), str):
        return []
    for key in reference.split("/")[1:]:
        root = _mapping(root).get(key.replace("~1", "/").replace("~0", "~"))
    return [root]


def _parts(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    """A schema, and those that it refers to or combines."""
    seen, waiting = set[int](), [schema]
    while waiting and len(seen) < _MOST_PARTS:
        if isinstance(part := waiting.pop(), Mapping) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += [*_listed(part, "anyOf"), *_listed(part, "oneOf"), *_listed(part, "allOf")]
            waiting += _referred(part, root)


def _fits(value: Any, schema: Any, root: Any) -> bool:
    """Whether a value has a type and a size that the schema takes. Nothing inside it is checked.

    A full validator would run a client's patterns, and only `tool_choice` needs a valid schema.
    """
    verdicts: dict[int, bool] = {}

    def fits(part: Any, depth: int) -> bool:
        if isinstance(part, Mapping) and depth and id(part) not in verdicts:
            verdicts[id(part)] = (value is None and bool(part.get("nullable"))) or (
                _fits_itself(value, part)
                and all(fits(one, depth - 1) for one in (*_listed(part, "allOf"), *_referred(part, root)))
                and any(fits(one, depth - 1) for one in (*_listed(part, "anyOf"), *_listed(part, "oneOf")) or [True])
            )
        return verdicts.get(id(part), part is not False)

    return fits(schema, _DEEPEST)


def _fits_itself(value: Any, part: Mapping[str, Any]) -> bool:
    kinds = {_KINDS.get(type(value), "null")}
    if type(value) in (int, float):
        kinds |= {"number", "integer"} if value % 1 == 0 else {"number"}
        least, most = part.get("minimum", -math.inf), part.get("maximum", math.inf)
        if isinstance(least, int | float) and isinstance(most, int | float) and not least <= value <= most:
            return False
    named = [part["type"]] if isinstance(part.get("type"), str) else _listed(part, "type")
    # A name that JSON Schema lacks, such as "int", says nothing.
    named = [name for name in named if name in (*_KINDS.values(), "null")]
    options = [part["const"]] if "const" in part else part.get("enum")
    if isinstance(options, list | tuple):
        return any(one == value and isinstance(one, bool) == isinstance(value, bool) for one in options)
    return not named or not kinds.isdisjoint(named)
