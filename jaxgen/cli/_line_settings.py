"""The generation settings that one line of JSON Lines brings for itself."""

from jaxgen._core.json import Json
from jaxgen._openai.fields import response_format
from jaxgen._openai.request import PATHS, ApiRequest
from jaxgen._openai.values import refuse, whole
from jaxgen.config._fields import SUPPORTED

_OWN = ("seed", "stop", "bad_words", "regex", "json_schema", "grammar")
_OPENAI = {
    "max_tokens": ("max_new_tokens", whole(0)),
    "max_completion_tokens": ("max_new_tokens", whole(0)),
    "n": ("num_return_sequences", whole(1)),
    "response_format": ("json_schema", response_format),
}


def take_settings(record: dict[str, Json]) -> dict[str, Json]:
    """Takes the settings out of a line, and returns them under the pipeline's names. A null leaves one unset."""
    settings: dict[str, Json] = {}
    keys: dict[str, str] = {}
    for key in [key for key in record if key in SUPPORTED or key in _OWN or key in _OPENAI]:
        if (value := record.pop(key)) is None:
            continue
        name, check = _OPENAI.get(key, (key, _config_field))
        if settings.setdefault(name, value := check(key, value)) != value:
            raise ValueError(f"{keys[name]} and {key} are one setting, and they differ")
        keys[name] = key
    return settings


def is_batch_line(record: dict[str, Json]) -> bool:
    """Whether it is a line of one of OpenAI's batch files."""
    return "body" in record and bool(record.keys() & {"url", "custom_id"})


def batch_request(record: dict[str, Json]) -> ApiRequest:
    """Takes the request out of such a line."""
    body = record.pop("body")
    url = record.get("url")
    if url not in (*PATHS, None):
        refuse("url", " or ".join(PATHS), url)
    request = ApiRequest.parse(body, PATHS[url] if url else isinstance(body, dict) and "messages" in body)
    if request.prompt_top_logprobs is not None:
        raise ValueError("it asks for the prompt's log-probabilities (prompt_logprobs, or echo); use jaxgen score")
    return request


def _config_field(name: str, value: Json) -> Json:
    try:
        return SUPPORTED[name][0](value) if name in SUPPORTED else value
    except TypeError as allowed:
        refuse(name, str(allowed), value)
