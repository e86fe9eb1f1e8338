"""The tools that a chat offers, and the calls that an answer makes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jaxgen.text._messages.template import CALLS, ResponseTemplate

Schemas: TypeAlias = dict[str, dict[str, Any]]
"""The JSON schema of each tool's arguments, by the tool's name."""

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_CLOSING_TAG = re.compile(r"</[^<>]*>")


def schemas_of(tools: Sequence[Any] | None) -> Schemas:
    """Takes the `tools` of a chat template. One with no name is left out, since no call could name it."""
    from transformers.utils.chat_template_utils import get_json_schema

    described = (tool if isinstance(tool, Mapping) else get_json_schema(tool) for tool in tools or ())
    functions = (tool.get("function", tool) for tool in described)
    return {
        function["name"]: function.get("parameters") or function.get("input_schema") or {}
        for function in functions
        if isinstance(function, Mapping) and isinstance(function.get("name"), str)
    }


def parse_calls(
    template: ResponseTemplate, schemas: Schemas, opening: str, body: str, closing: str
) -> list[dict[str, Any]] | None:
    """The calls in one region of an answer; `None` if it is malformed."""
    field = template.fields[CALLS]
    if field.get("content") == "xml-inline":
        # Its parser passes over what it cannot read, so half a call would look like a call with fewer arguments.
        import regex

        unread = regex.sub(field.get("content_args", {}).get("tag_pattern", ""), "", body, flags=regex.DOTALL)
        if _CLOSING_TAG.sub("", unread).strip() or not (closing or unread.strip()):
            return None
    tools = [{"name": name, "parameters": _with_types(schema)} for name, schema in schemas.items()]
    calls = list(map(_call, _flat(template.parse(CALLS, opening + body + closing, tools))))
    return [call for call in calls if call] if calls and all(calls) else None


def _flat(value: object) -> list[Any]:
    return [item for part in value for item in _flat(part)] if isinstance(value, list) else [value]


def _call(value: object) -> dict[str, Any] | None:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        return None
    arguments = function.get("arguments", function.get("parameters", {} if function.keys() == {"name"} else None))
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # It must go into the next prompt.
    except (ValueError, RecursionError):
        return None
    extras = {key: item for key, item in value.items() if key == "id"} if isinstance(value, dict) else {}
    call = {"type": "function", **extras, "function": {"name": name, "arguments": arguments}}
    return call if isinstance(arguments, dict) else None


def _with_types(schema: Any) -> dict[str, Any]:
    """The type of each argument, which the parser casts text to. It would not look for one behind a `$ref`."""

    def types(part: Any, depth: int) -> list[str]:
        if not isinstance(part, Mapping) or not depth:
            return []
        if "type" in part:
            own = list(part["type"]) if isinstance(part["type"], list) else [part["type"]]
            return own + ["null"] * bool(part.get("nullable"))
        inner = [*part.get("anyOf", ()), *part.get("oneOf", ()), *part.get("allOf", ())]
        if isinstance(reference := part.get("$ref"), str):
            target = schema
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            inner.append(target)
        values = [part["const"]] if "const" in part else part.get("enum", ())
        return [_TYPES.get(type(value), "null") for value in values] + [
            kind for one in inner for kind in types(one, depth - 1)
        ]

    try:
        return {"properties": {name: {"type": types(part, 4)} for name, part in schema["properties"].items()}}
    except (AttributeError, KeyError, TypeError):  # Only `tool_choice` needs a valid schema.
        return {}
