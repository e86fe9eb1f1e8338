"""The tools that a chat offers, and the calls that an answer makes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jaxgen.text._messages.arguments import as_json, strict_json, swallows_argument, tagged_texts, typed
from jaxgen.text._messages.template import CALLS, ResponseTemplate

Schemas: TypeAlias = dict[str, dict[str, Any]]
"""The JSON schema of each tool's arguments, by the tool's name."""


def functions_of(tools: Sequence[Any] | None) -> list[Mapping[str, Any]]:
    """Takes the `tools` of a chat template. One with no name is left out, since no call could name it."""
    from transformers.utils.chat_template_utils import get_json_schema

    described = (tool if isinstance(tool, Mapping) else get_json_schema(tool) for tool in tools or ())
    functions = (tool.get("function", tool) for tool in described)
    return [one for one in functions if isinstance(one, Mapping) and isinstance(one.get("name"), str)]


def schemas_of(functions: Sequence[Mapping[str, Any]]) -> Schemas:
    return {one["name"]: one.get("parameters") or one.get("input_schema") or {} for one in functions}


def parse_calls(template: ResponseTemplate, schemas: Schemas | None, opening: str, body: str) -> list[Any] | None:
    """The calls between two delimiters; `None` if they are malformed. With `schemas`, each must name one of those."""
    field, arguments = template.fields[CALLS], None
    options = field.get("content_args", {})
    try:
        if field.get("content") == "json":
            strict_json(body := as_json(body, options))
        elif field.get("content") == "xml-inline" and not options.get("merge_duplicates"):
            arguments = tagged_texts(body, options["tag_pattern"])
    except (ValueError, RecursionError):
        return None
    calls: list[Any] = list(map(_call, _flat(template.parse(CALLS, opening + body))))
    if not calls or not all(call and (schemas is None or call["function"]["name"] in schemas) for call in calls):
        return None
    if arguments is not None:
        function = calls[0]["function"]
        schema = (schemas or {}).get(function["name"])
        for text in arguments.values():
            if template.call_opening.search(text) or swallows_argument(text, options["tag_pattern"], schema):
                return None
        if has_bare_values(options):
            function["arguments"] = {key: typed(text, key, schema) for key, text in arguments.items()}
    match = template.call_opening.search(opening)
    if id := match and match.groupdict().get("id"):
        calls[0]["id"] = id
    return calls if all(map(_call, calls)) else None


def has_bare_values(options: Mapping[str, Any]) -> bool:
    """Whether the text between a template's tags leaves its type open."""
    parser = options.get("value_parser") or {"name": "text"}
    is_open = parser.get("name", "text") == "text" or parser.get("args", {}).get("allow_non_json")
    return bool(is_open) and "value_parser_by" not in options


def _flat(value: object) -> list[Any]:
    return [item for part in value for item in _flat(part)] if isinstance(value, list) else [value]


def _call(value: object) -> dict[str, Any] | None:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        return None
    arguments = function.get("arguments", function.get("parameters", {} if function.keys() == {"name"} else None))
    try:
        arguments = strict_json(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # It must go into the next prompt.
    except (ValueError, RecursionError):
        return None
    extras = {key: item for key, item in value.items() if key == "id"} if isinstance(value, dict) else {}
    call = {"type": "function", **extras, "function": {"name": name, "arguments": arguments}}
    return call if isinstance(arguments, dict) else None
