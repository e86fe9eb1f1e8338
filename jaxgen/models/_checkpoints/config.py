"""Checks the fields of a `config.json` that an architecture reads, and fills in those that are left out."""

import math
from typing import Any

from jaxgen.models._architectures.architecture import Architecture, Config

_NULL_IS_A_VALUE = ("attn_logit_softcapping", "final_logit_softcapping", "num_key_value_heads", "sliding_window")
_MAY_BE_ZERO = ("max_window_layers",)


def complete(config: Config, architecture: Architecture) -> Config:
    """A field has the type of its default. One with no default, or a default of `None`, is a size."""
    if config.get("is_causal") not in (None, True):
        raise ValueError("is_causal=false in config.json is not supported: a decoder must not see later tokens")
    for name in ("per_layer_config", *architecture.refused):
        if config.get(name):
            raise ValueError(f"{name}={config[name]!r} in config.json is not supported")
    config = {**config, **{ours: config[alias] for alias, ours in architecture.aliases.items() if config.get(alias)}}
    if missing := [name for name in architecture.sizes if config.get(name) is None]:
        raise ValueError(f"config.json lacks {', '.join(missing)}, which a {config['model_type']} model needs")
    fields = {**architecture.defaults, **config}
    for name, default in {**dict.fromkeys(architecture.sizes), **architecture.defaults}.items():
        if name.endswith("_token_id"):  # The generation config has a say in these, so they are checked with it.
            continue
        if fields[name] is not None:
            fields[name] = _checked(name, fields[name], int if default is None else type(default))
        elif name not in _NULL_IS_A_VALUE:
            fields[name] = default
    return fields


def _checked(name: str, value: Any, kind: type) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    least = 0 if name in _MAY_BE_ZERO else 1
    allowed, is_allowed = {
        bool: ("true or false", isinstance(value, bool)),
        dict: ("an object", isinstance(value, dict)),
        float: ("a number, 0 or more", is_number and value >= 0),
        int: (f"a whole number, {least} or more", is_number and value >= least and value == int(value)),
        list: ("a list", isinstance(value, list)),
        str: ("a string", isinstance(value, str)),
    }[kind]
    if not is_allowed:
        raise ValueError(f"{name} in config.json must be {allowed}, got {value!r}")
    return kind(value)
