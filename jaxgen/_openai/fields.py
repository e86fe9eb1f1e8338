"""Every field of a request, and what becomes of it."""

from jaxgen._core.json import Json
from jaxgen._openai import chats
from jaxgen._openai.values import Check, RequestError, flag, list_of, mapping, number, refuse, string, whole
from jaxgen.config._read import suggestion

MOST_RESULTS = 128
_MOST_LOGPROBS = 20
_MOST_IDS = 1024
_MOST_PROMPTS, _MOST_TOOLS = 2**16, 512
_MOST_STOPS, _LONGEST_STOP = 64, 256  # Stop strings are searched for in the thread that all requests share.


def response_format(name: str, value: Json) -> dict[str, Json] | None:
    """The JSON schema that it asks for, if any. A strict one keeps an envelope that says so."""
    match kind := mapping(name, value).get("type"):
        case "text":
            return None
        case "json_object":
            # llama.cpp's clients put a schema here.
            return mapping(f"{name}.schema", value.get("schema", {"type": "object"}))
        case "json_schema":
            envelope = mapping(f"{name}.json_schema", value.get("json_schema"))
            schema = mapping(f"{name}.json_schema.schema", envelope.get("schema"))
            return {"strict": True, "schema": schema} if envelope.get("strict") else schema
    refuse(f"{name}.type", "text, json_object or json_schema", kind)


def _prompts(name: str, value: Json) -> list[str | list[int]]:
    def one(name: str, value: Json) -> str | list[int]:
        if isinstance(value, str) or (isinstance(value, list) and value and all(type(id) is int for id in value)):
            return value
        refuse(name, "a string, a list of token ids, or a list of either", value)

    is_many = isinstance(value, list) and value and isinstance(value[0], str | list)
    return list_of(one, _MOST_PROMPTS)(name, value) if is_many else [one(name, value)]


def _stops(name: str, value: Json) -> list[str]:
    def one(name: str, value: Json) -> str:
        fits = 0 < len(string(name, value)) <= _LONGEST_STOP
        return value if fits else refuse(name, f"a string of 1 to {_LONGEST_STOP} characters", value)

    return list_of(one, _MOST_STOPS)(name, value) if isinstance(value, list) else [one(name, value)]


def _biases(name: str, value: Json) -> dict[tuple[int, ...], float]:
    if len(mapping(name, value)) > _MOST_IDS:
        raise RequestError(f"{name} has {len(value):,} tokens, and the limit is {_MOST_IDS:,}", name)
    if others := [key for key in value if not (key.isdecimal() and len(key) < 10)]:
        raise RequestError(f"the keys of {name} must be token ids, got {others[0]!r:.60}", name)
    return {(int(key),): number(-100, 100)(name, bias) for key, bias in value.items()}


def _stream_options(name: str, value: Json) -> bool:
    """Whether the stream ends with its usage."""
    for key, item in mapping(name, value).items():
        if item and key not in ("include_usage", "include_obfuscation"):
            raise RequestError(f"{name}.{key} is not supported", f"{name}.{key}")
    return flag(f"{name}.include_usage", value.get("include_usage") or False)


_SHARED: dict[str, Check] = {
    "model": string,
    "max_tokens": whole(0),
    "n": whole(1, MOST_RESULTS),
    "seed": whole(-(2**63), 2**63 - 1),
    "stop": _stops,
    "stream": flag,
    "stream_options": _stream_options,
    "temperature": number(0),
    "top_p": number(0, 1),
    "logit_bias": _biases,
    "presence_penalty": number(-2, 2),
    "frequency_penalty": number(-2, 2),
    "response_format": response_format,
    # The rest are vLLM's.
    "top_k": whole(-1),
    "min_p": number(0, 1),
    "repetition_penalty": number(0),
    "stop_token_ids": list_of(whole(0), _MOST_IDS),
    "return_token_ids": flag,
    "skip_special_tokens": flag,
    "prompt_logprobs": whole(0, _MOST_LOGPROBS),
}
COMPLETION: dict[str, Check] = {**_SHARED, "prompt": _prompts, "echo": flag, "logprobs": whole(0, _MOST_LOGPROBS)}
CHAT: dict[str, Check] = {
    **_SHARED,
    "messages": chats.messages,
    "max_completion_tokens": whole(0),
    "logprobs": flag,
    "top_logprobs": whole(0, _MOST_LOGPROBS),
    "tools": list_of(chats.tool, _MOST_TOOLS),
    "tool_choice": chats.tool_choice,
    "parallel_tool_calls": flag,
    "add_generation_prompt": flag,
    "continue_final_message": flag,
    "reasoning_effort": string,
    "thinking_token_budget": whole(0),
    "chat_template_kwargs": chats.template_variables,
}

_IGNORED = frozenset(
    {"metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    | {"safety_identifier", "service_tier", "store", "user"}
)
"""They are about accounts, storage or speed, and change no result."""

_NEUTRAL: dict[str, Json] = {
    "add_generation_prompt": True,
    "best_of": 1,
    "continue_final_message": False,
    "echo": False,
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "min_tokens": 0,
    "modalities": ["text"],
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}
"""Features that are not served, each with the value that leaves it off."""


def checked_fields(body: Json, checks: dict[str, Check]) -> dict[str, Json]:
    """The fields that are set and that matter, parsed. As in OpenAI's API, a null leaves a field unset."""
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    fields = {}
    for name, value in body.items():
        if value is None or name in _IGNORED:
            continue
        if name in checks:
            fields[name] = checks[name](name, value)
        elif value != _NEUTRAL.get(name):
            advice = "" if name in _NEUTRAL else suggestion(name[:60], checks)
            raise RequestError(f"{name:.60} is not supported{advice}", name[:60], code="unsupported_parameter")
    return fields
