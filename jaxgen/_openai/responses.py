"""A request of OpenAI's Responses API, as the request for a chat's answer that means the same."""

from jaxgen._core.json import Json
from jaxgen._openai.values import RequestError, list_of, mapping, refuse, string, whole

_NO_STATE = "this server stores nothing, so send the whole conversation in input"
_REFUSED = {
    "previous_response_id": _NO_STATE,
    "conversation": _NO_STATE,
    "prompt": _NO_STATE,
    "background": "this server stores nothing, so wait for the response",
    "context_management": "this server changes no input",
    **dict.fromkeys(
        ("messages", "n", "response_format", "max_tokens", "max_completion_tokens"), "it is a chat's field"
    ),
}
_LOGPROBS = "message.output_text.logprobs"

FIELDS = {"input", "instructions", "max_output_tokens", "max_tool_calls", "text", "reasoning", "include", "truncation"}
"""The fields that a request for a response has, and one for a chat completion does not."""

NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
"""For errors: this API's names for some fields of a chat's request."""


def as_chat_request(body: Json) -> dict[str, Json]:
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    body = {name: value for name, value in body.items() if value is not None}
    for name, reason in _REFUSED.items():
        if body.pop(name, None):
            raise RequestError(f"{name} is not supported: {reason}", name, code="unsupported_parameter")
    if "input" not in body:
        raise RequestError("input is required", "input", code="missing_required_parameter")
    if body.get("truncation", "disabled") != "disabled":
        refuse("truncation", '"disabled", since this server changes no input', body["truncation"])

    chat = {name: value for name, value in body.items() if name not in FIELDS}
    system = (
        [{"role": "system", "content": string("instructions", body["instructions"])}]
        if body.get("instructions")
        else []
    )
    chat["messages"] = system + _messages(body["input"])
    if "max_output_tokens" in body:
        chat["max_tokens"] = whole(0)("max_output_tokens", body["max_output_tokens"])
    if "tools" in body:
        chat["tools"] = list_of(_tool)("tools", body["tools"])
    if isinstance(choice := body.get("tool_choice"), dict):
        chat["tool_choice"] = _tool("tool_choice", choice)
    text, reasoning = (mapping(name, body.get(name, {})) for name in ("text", "reasoning"))
    if (form := text.get("format")) is not None:
        is_schema = mapping("text.format", form).get("type") == "json_schema"
        chat["response_format"] = {"type": "json_schema", "json_schema": form} if is_schema else form
    # A summary is only ever optional, and the whole thought is returned in its place.
    chat |= {"verbosity": text.get("verbosity"), "reasoning_effort": reasoning.get("effort")}
    for name in list_of(string)("include", body.get("include", [])):
        if name not in (_LOGPROBS, "reasoning.encrypted_content"):  # The thought is returned as plain text.
            refuse("include", f"{_LOGPROBS} or reasoning.encrypted_content", name)
    if _LOGPROBS in body.get("include", ()) or body.get("top_logprobs"):
        chat["logprobs"] = True
    return chat


def _tool(name: str, value: Json) -> dict[str, Json]:
    if (kind := mapping(name, value).get("type")) != "function":
        message = f"{name} has the type {kind!r:.60}: this server runs no tool itself, and supports only functions"
        raise RequestError(message, f"{name}.type", code="unsupported_parameter")
    return {"type": "function", "function": {key: x for key, x in value.items() if key != "type" and x is not None}}


def _messages(items: Json) -> list[dict[str, Json]]:
    """A thought, a text and calls that follow each other are one message of the assistant's."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[dict[str, Json]] = []
    for part in list_of(_item)("input", items):
        last = messages[-1] if messages else {}
        is_later = "tool_calls" in part or ("content" in part and last.keys() == {"role", "reasoning_content"})
        if not (part["role"] == last.get("role") == "assistant" and is_later):
            messages.append(part)
        elif "tool_calls" in part:
            last.setdefault("tool_calls", []).extend(part["tool_calls"])
        else:
            last |= part
    return messages


def _item(name: str, item: Json) -> dict[str, Json]:
    match kind := mapping(name, item).get("type") or "message":
        case "message":
            return {"role": item.get("role"), "content": _content(f"{name}.content", item.get("content"))}
        case "reasoning":
            parts = list_of(mapping)(f"{name}.content", item.get("content") or item.get("summary") or [])
            thought = "".join(string(f"{name}.content.text", part.get("text")) for part in parts)
            return {"role": "assistant", "reasoning_content": thought}
        case "function_call":
            function = {"name": string(f"{name}.name", item.get("name")), "arguments": item.get("arguments")}
            call = {"type": "function", "id": string(f"{name}.call_id", item.get("call_id")), "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            id, output = string(f"{name}.call_id", item.get("call_id")), _content(f"{name}.output", item.get("output"))
            return {"role": "tool", "tool_call_id": id, "content": output}
        case "item_reference":
            raise RequestError(f"{name} refers to an earlier item: {_NO_STATE}", name, code="unsupported_parameter")
    refuse(f"{name}.type", "message, reasoning, function_call or function_call_output", kind)


def _content(name: str, value: Json) -> Json:
    """Text alone becomes one string, which every template takes."""
    if not isinstance(value, list):
        return string(name, value)
    parts = list_of(_part)(name, value)
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _part(name: str, part: Json) -> dict[str, Json]:
    if (kind := mapping(name, part).get("type")) in ("input_text", "output_text"):
        return {"type": "text", "text": string(f"{name}.text", part.get("text"))}
    if kind != "input_image":
        refuse(f"{name}.type", "input_text, output_text or input_image", kind)
    if not (isinstance(url := part.get("image_url"), str) and url.startswith("data:")):
        refuse(f"{name}.image_url", "a data: URL, since the server fetches nothing", url)
    return {"type": "image_url", "image_url": {"url": url}}
