"""Turns a generation config, in any of its forms, into a checked dict."""

import difflib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxgen._json import read_json
from jaxgen.config._fields import IGNORED, KNOWN, LENGTHS, REFUSED, SUPPORTED


def read_config(config: Any, *, of_checkpoint: bool = False) -> dict[str, Any]:
    """The fields that are set and that matter, parsed. Reading the result again gives the same result.

    An unknown field is an error, since it is likely a typo. In a checkpoint's config, which the caller did not write
    and which may hold fields for other engines, it is a warning.
    """
    origin = "the checkpoint's generation config" if of_checkpoint else "the generation config"
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        path = path / "generation_config.json" if path.is_dir() else path
        if not path.is_file():
            raise ValueError(f"generation_config must be a JSON file or a folder that holds one; there is no {path}")
        config, origin = read_json(path), str(path)
    elif not isinstance(config, Mapping):
        if isinstance(config, type) or not hasattr(config, "to_dict"):
            raise TypeError(f"generation_config must be a GenerationConfig, a dict or a path, got {config!r}")
        config = config.to_dict()

    fields = {}
    for name, value in config.items():
        if name not in KNOWN and not of_checkpoint:
            nearest = "".join(f"; did you mean {match!r}?" for match in difflib.get_close_matches(str(name), KNOWN, 1))
            raise ValueError(f"{origin} has the unknown field {name!r}{nearest}")
        if value is None or name in IGNORED:
            continue
        if name not in KNOWN:
            warnings.warn(f"{origin} has the unknown field {name!r}, which is ignored", stacklevel=2)
            continue
        try:
            fields[name] = SUPPORTED[name][0](value) if name in SUPPORTED else value
        except TypeError as allowed:
            raise ValueError(f"{name} in {origin} must be {allowed}, got {value!r}") from None
    return fields


def overlay(top: Mapping[str, Any], bottom: Mapping[str, Any]) -> dict[str, Any]:
    """Each field from `top` if it is set there. Either length replaces both."""
    replaced = LENGTHS if top.keys() & LENGTHS else ()
    return {**{name: value for name, value in bottom.items() if name not in replaced}, **top}


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name, is_on in REFUSED.items():
        if name in fields and is_on(fields[name]):
            raise ValueError(f"the generation config sets {name}={fields[name]!r}, which jaxgen does not support")
