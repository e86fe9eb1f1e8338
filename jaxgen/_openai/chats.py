"""OpenAI's messages and tools, in the form that transformers' chat templates take."""

import contextlib
import json

from jaxgen._core.json import Json
from jaxgen._openai.values import RequestError, list_of, mapping, refuse, string

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
TOOL_MODES = ("auto", "none", "required")
_MOST_MESSAGES, _MOST_PARTS, _MOST_IMAGES = 4096, 1024, 16


def messages(name: str, value: Json) -> list[dict[str, Json]]:
    chat = list_of(_message, _MOST_MESSAGES)(name, value) or refuse(name, "a list of one or more messages", value)
    if (count := count_images(chat)) > _MOST_IMAGES:
        raise RequestError(f"{name} has {count:,} images, and the limit is {_MOST_IMAGES}", name)
    return chat


def count_images(chat: list[dict[str, Json]]) -> int:
    parts = (part for message in chat if isinstance(message["content"], list) for part in message["content"])
    return sum(part["type"] == "image_url" for part in parts)


def tool(name: str, value: Json) -> dict[str, Json]:
    _function(name, value)
    return value


def tool_choice(name: str, value: Json) -> str:
    """A mode or a tool's name, as the pipeline takes it."""
    if not isinstance(value, dict):
        return value if value in TOOL_MODES else refuse(name, "auto, none, required or a function", value)
    if (chosen := _function(name, value)["name"]) in TOOL_MODES:
        refuse(f"{name}.function.name", "a name other than auto, none and required", chosen)
    return chosen


def template_variables(name: str, value: Json) -> dict[str, Json]:
    # A template is a program, and the second decides whether a user's text can pass for a turn marker.
    for reserved in ("chat_template", "sanitize_control_tokens"):
        if reserved in mapping(name, value):
            raise RequestError(f"{name} cannot set {reserved}, which is no variable of the template", name)
    return value


def _message(name: str, value: Json) -> dict[str, Json]:
    # Clients send back a response's message whole, with its nulls and empty lists, which a template takes for values.
    message = {key: item for key, item in mapping(name, value).items() if item not in (None, [])}
    if (role := string(f"{name}.role", message.get("role"))) not in _ROLES:
        refuse(f"{name}.role", f"one of {', '.join(_ROLES)}", role)
    for key in ("audio", "function_call", "refusal"):
        if key in message:
            raise RequestError(f"{name}.{key} is not supported", f"{name}.{key}")
    content = message.get("content", "" if role == "assistant" else None)
    read = list_of(_part, _MOST_PARTS) if isinstance(content, list) else string
    message |= {"role": _ROLES[role], "content": read(f"{name}.content", content)}
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if "tool_calls" in message:
        message["tool_calls"] = list_of(_call, _MOST_PARTS)(f"{name}.tool_calls", message["tool_calls"])
    return message


def _part(name: str, value: Json) -> dict[str, Json]:
    """Only the keys that have been checked are kept, so that none can name a file."""
    if (kind := mapping(name, value).get("type")) == "image_url":
        url = string(f"{name}.image_url.url", mapping(f"{name}.image_url", value.get("image_url")).get("url"))
        if not url.startswith("data:"):
            refuse(f"{name}.image_url.url", "a data: URL, since the server fetches nothing", url)
        return {"type": "image_url", "image_url": {"url": url}}
    if kind != "text":
        refuse(f"{name}.type", '"text" or "image_url"', kind)
    return {"type": "text", "text": string(f"{name}.text", value.get("text"))}


def _call(name: str, value: Json) -> dict[str, Json]:
    """On the wire, arguments are JSON text. Templates take an object."""
    function = _function(name, value)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):  # Another model may have written broken JSON; it stays as it was.
            arguments = json.loads(arguments)
    return {**value, "function": {"name": function["name"], "arguments": arguments}}


def _function(name: str, value: Json) -> dict[str, Json]:
    if (kind := mapping(name, value).get("type", "function")) != "function":
        refuse(f"{name}.type", '"function"', kind)
    function = mapping(f"{name}.function", value.get("function"))
    string(f"{name}.function.name", function.get("name"))
    return function
