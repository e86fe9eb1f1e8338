"""The flags whose value is JSON: the text itself, or the name of a file that holds it."""

import argparse
from pathlib import Path
from typing import Any

from jaxgen._core.json import Json, parse_json


def json_schema(value: str) -> dict[str, Json]:
    return _object("--json-schema", value)


def template_arguments(args: argparse.Namespace) -> dict[str, Json]:
    """The pipeline's arguments for a chat template."""
    arguments: dict[str, Any] = {}
    if args.tools is not None:
        arguments["tools"] = _tools(args.tools)
    if args.chat_template_kwargs is not None:
        arguments["chat_template_kwargs"] = _object("--chat-template-kwargs", args.chat_template_kwargs)
    return arguments


def _tools(value: str) -> list[dict[str, Json]]:
    """Accepts a list of tools, a single tool, or a request's body with the list under `tools`."""
    tools = _read("--tools", value)
    if isinstance(tools, dict):
        tools = tools.get("tools", [tools])
    if not isinstance(tools, list):
        raise ValueError(f"--tools must be a list of JSON objects, got {tools!r:.60}")
    for number, tool in enumerate(tools, 1):
        if not (isinstance(tool, dict) and tool.keys() & {"name", "function", "type"}):
            raise ValueError(
                f'--tools: item {number} must be an object with a "name" or a "function", got {tool!r:.60}'
            )
    return tools


def _object(flag: str, value: str) -> dict[str, Json]:
    if not isinstance(content := _read(flag, value), dict):
        raise ValueError(f"{flag} must be a JSON object, got {content!r:.60}")
    return content


def _read(flag: str, value: str) -> Json:
    if value.lstrip().startswith(("{", "[")):
        return parse_json(value, flag)
    try:
        return parse_json(Path(value).expanduser().read_bytes(), value)
    except (FileNotFoundError, IsADirectoryError):
        raise ValueError(f"{flag} must be JSON or a file that holds it; there is no file {value}") from None
