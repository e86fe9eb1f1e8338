"""Turns a generation config, in any of its forms, into a checked dict."""

import difflib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jaxgen._core.json import read_json
from jaxgen._core.warn import warn
from jaxgen.config._fields import IGNORED, KNOWN, OWN, REFUSED, RIVALS, SUPPORTED, WHISPER, WHISPER_PROMPT


def read_config(
    config: Any, *, of_checkpoint: bool = False, excused: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The fields that are set and that matter, parsed. Reading the result again gives the same result.

    An unknown field is an error, since it is likely a typo. In a checkpoint's config, which the caller did not write
    and which may hold fields for other engines, it is a warning. One that is copied from `excused` is left out.
    """
    origin = "the checkpoint's generation config" if of_checkpoint else "the generation config"
    if isinstance(config, str | os.PathLike):
        path = _config_file(config)
        config, origin = read_json(path), str(path)
    elif not isinstance(config, Mapping):
        if isinstance(config, type) or not hasattr(config, "to_dict"):
            raise TypeError(f"generation_config must be a GenerationConfig, a dict or a path, got {config!r}")
        config = config.to_dict()

    fields, ignored = {}, IGNORED
    if "no_timestamps_token_id" in config:
        ignored |= WHISPER | {"forced_decoder_ids"}
    for name, value in config.items():
        is_copied = excused is not None and name in excused and name not in KNOWN and value in (None, excused[name])
        if name in WHISPER_PROMPT and value and not (of_checkpoint or is_copied):
            raise ValueError(f"{origin} sets {name}={value!r}; put Whisper's token for that in decoder_input_ids")
        if name in ignored or str(name).startswith("_") or is_copied:
            continue
        if name not in KNOWN and not of_checkpoint:
            raise ValueError(f"{origin} has the unknown field {name!r}{suggestion(name)}")
        if value is None:
            continue
        if name in OWN and of_checkpoint:
            warn(f"{origin} sets {name}={value!r}, which is ignored as in transformers; to apply it, pass it yourself")
            continue
        if name not in KNOWN:
            warn(f"{origin} has the unknown field {name!r}, which is ignored{suggestion(name)}")
            continue
        try:
            fields[name] = SUPPORTED[name][0](value) if name in SUPPORTED else value
        except TypeError as allowed:
            raise ValueError(f"{name} in {origin} must be {allowed}, got {value!r}") from None
    return fields


def _config_file(given: str | os.PathLike[str]) -> Path:
    path = Path(given).expanduser()
    path = path / "generation_config.json" if os.path.isdir(path) else path
    if not os.path.exists(path):
        raise ValueError(f"generation_config must be a JSON file or a folder that holds one; there is no {path}")
    return path


_ELSEWHERE = {
    "n": "num_return_sequences",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "beam_width": "num_beams",
    "stop_token_ids": "eos_token_id",
    "logit_bias": "sequence_bias",
}
"""Our names for some of OpenAI's and vLLM's."""


def suggestion(name: object, known: Collection[str] = KNOWN) -> str:
    own = _ELSEWHERE.get(str(name))
    matches = [own] if own in known else difflib.get_close_matches(str(name).lower(), known, 1)
    return f"; did you mean {matches[0]!r}?" if matches else ""


def overlay(top: Mapping[str, Any], bottom: Mapping[str, Any]) -> dict[str, Any]:
    """Each field from `top` if it is set there. Either maximum length replaces both, and so does either minimum."""
    return {**showing_through(top, bottom), **top}


def showing_through(top: Mapping[str, Any], bottom: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `bottom` that `top` does not replace."""
    replaced = set(top).union(*(pair for pair in RIVALS if top.keys() & pair))
    return {name: value for name, value in bottom.items() if name not in replaced}


def refuse_unsupported(
    fields: Mapping[str, Any], cache_dtype: str | None, origin: str = "the generation config"
) -> None:
    """Raises for a feature that jaxgen lacks. `False` turns any of them off, since `None` only leaves a field unset."""
    for name, is_on in REFUSED.items():
        is_cache = name == "cache_implementation"
        if (value := fields.get(name, False)) is not False and is_on(value) and not (is_cache and cache_dtype):
            instead = " here: for a cache in 8 bits, load the model with cache_dtype='int8'" * is_cache
            raise ValueError(
                f"{origin} sets {name}={value!r}, which jaxgen does not support{instead}; "
                f"to go on without it, set {name} to false in your config"
            )
