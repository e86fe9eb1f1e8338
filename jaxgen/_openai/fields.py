"""Every field of a request, and what becomes of it."""

import json
from collections.abc import Mapping

from jaxgen._core.json import Json
from jaxgen._openai import chats
from jaxgen._openai.values import Check, RequestError, flag, list_of, mapping, number, refuse, string, whole
from jaxgen.config._fields import SUPPORTED
from jaxgen.config._read import suggestion

MOST_RESULTS = 128
_MOST_LOGPROBS = 20
_MOST_IDS, _MOST_CHOICES, _MOST_NUMBERS, _LONGEST_SETTING = 1024, 4096, 4096, 4096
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


def _structured_outputs(name: str, value: Json) -> dict[str, Json]:
    """The pipeline's argument for the one constraint that it names."""
    asked = {key: item for key, item in mapping(name, value).items() if item not in (None, False)}
    if len(asked) != 1:
        refuse(name, "an object with one of regex, choice, json, json_object and grammar", value)
    ((key, item),) = asked.items()
    match key:
        case "regex" | "grammar":
            return {key: string(f"{name}.{key}", item)}
        case "choice":
            return {"choices": list_of(string, _MOST_CHOICES)(f"{name}.choice", item)}
        case "json":
            return {"json_schema": item if isinstance(item, str) else json.dumps(mapping(f"{name}.json", item))}
        case "json_object":
            return {"json_schema": '{"type": "object"}'}
    raise RequestError(f"{name}.{key:.60} is not supported", f"{name}.{key:.60}", code="unsupported_parameter")


def _config_field(name: str, value: Json) -> Json:
    """A sampler with several settings, which is written as in a generation config."""
    if len(json.dumps(value)) > _LONGEST_SETTING:
        raise RequestError(f"{name} is over the limit of {_LONGEST_SETTING:,} characters", name)
    try:
        return SUPPORTED[name][0](value)
    except TypeError as allowed:
        refuse(name, str(allowed), value)


def numbers(name: str, value: Json) -> Json:
    """The check of a server's own field: a number, or lists and objects of numbers."""
    waiting, count = [value], 0
    while waiting:
        if (count := count + 1) > _MOST_NUMBERS:
            raise RequestError(f"{name} has more than {_MOST_NUMBERS:,} values", name)
        if isinstance(item := waiting.pop(), list | dict):
            waiting += item.values() if isinstance(item, dict) else item
        elif type(item) not in (int, float) or not abs(item) <= (2**31 - 1 if type(item) is int else 1e38):
            refuse(name, "a number of 32 bits, or a list or an object of such numbers", item)
    return value


SAMPLERS: dict[str, Check] = {
    "temperature": number(0),
    "top_p": number(0, 1),
    "top_k": whole(-1),
    **dict.fromkeys(("min_p", "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff"), number(0, 1)),
    "top_n_sigma": number(0),
    "p_less": flag,
    "xtc": _config_field,
}
"""They have the pipeline's names, and act only when sampling."""

_SHARED: dict[str, Check] = {
    **SAMPLERS,
    "model": string,
    "max_tokens": whole(0),
    "n": whole(1, MOST_RESULTS),
    "seed": whole(-(2**63), 2**63 - 1),
    "stop": _stops,
    "stream": flag,
    "stream_options": _stream_options,
    "logit_bias": _biases,
    "presence_penalty": number(-2, 2),
    "frequency_penalty": number(-2, 2),
    "response_format": response_format,
    "dry": _config_field,
    "no_repeat_ngram_size": whole(0, 16),  # Each size is compiled.
    # The rest are vLLM's.
    "structured_outputs": _structured_outputs,
    "min_tokens": whole(0),
    "bad_words": _stops,
    "ignore_eos": flag,
    "use_beam_search": flag,
    "length_penalty": number(-100, 100),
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
    "include_stop_str_in_output": False,
    "modalities": ["text"],
    "suffix": "",
    "verbosity": "medium",
}
"""Features that are not served, each with the value that leaves it off."""


def is_taken(name: str) -> bool:
    """Whether a request's field of this name has a meaning already."""
    return name in {*CHAT, *COMPLETION, *_IGNORED, *_NEUTRAL}


def checked_fields(body: Json, checks: Mapping[str, Check]) -> dict[str, Json]:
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
