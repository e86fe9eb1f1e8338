"""Which setting wins. Pipelines, the server and batch files all ask here.

From the strongest: a prompt's own settings, a call's keywords, its generation config or else the pipeline's, and the
checkpoint's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxgen._core.arguments import token_ids
from jaxgen._protocols.model import Model
from jaxgen.config._fields import KNOWN, RIVALS
from jaxgen.config._read import overlay, read_config

_REPLACED_TOGETHER = ({"choices", "regex", "json_schema", "grammar"}, {"stop", "stop_strings"}, *map(set, RIVALS))


def overridden(arguments: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments under a prompt's own settings, each of which replaces all others for the same thing."""
    replaced = set().union(*(names for names in _REPLACED_TOGETHER if names & settings.keys()))
    return {name: value for name, value in arguments.items() if name not in replaced} | settings


def given_config(model: Model, config: object, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a generation config that a call's caller has set. `config` is the pipeline's."""
    if (own := arguments.get("generation_config")) is not None:
        config = own
    keywords = read_config({name: value for name, value in arguments.items() if name in KNOWN})
    return overlay(keywords, read_config({} if config is None else config, excused=model.generation_config))


def whole_config(model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    """The given fields over the checkpoint's."""
    return overlay(given, {name: value for name, value in model.generation_config.items() if value is not None})


def end_ids(model: Model, given: Mapping[str, Any], turn_end: int | None = None) -> Sequence[int]:
    """The ids that end a result. A chat's turn also ends with the tokenizer's, which a tuned config often omits."""
    if given.get("eos_token_id") is not None:
        return token_ids("eos_token_id", given["eos_token_id"])
    ends = token_ids("eos_token_id", model.eos_token_id)
    return ends if turn_end is None or turn_end in ends or turn_end >= model.vocab_size else (*ends, turn_end)
