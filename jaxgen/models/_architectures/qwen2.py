"""Qwen2: Llama with biases on queries, keys and values, and an optional sliding window in the upper layers."""

import dataclasses
from typing import Any

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import Config
from jaxgen.models._transformer import Transformer


def windows(config: Config) -> list[int | None]:
    window = config["sliding_window"] if config["use_sliding_window"] else None
    kinds, layers = config["layer_types"], config["num_hidden_layers"]
    if not kinds:
        return [window if index >= config["max_window_layers"] else None for index in range(layers)]
    if kinds.count("full_attention") + kinds.count("sliding_attention") != len(kinds) or len(kinds) != layers:
        raise ValueError(f"layer_types must be full_attention or sliding_attention for {layers} layers, got {kinds}")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    return llama.build({**config, "attention_bias": False}, optional, qkv_bias=True, windows=windows(config))


_DEFAULTS: dict[str, Any] = {
    "eos_token_id": None,
    "layer_types": [],
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
}

ARCHITECTURE = dataclasses.replace(
    llama.ARCHITECTURE, build=_build, defaults={**llama.ARCHITECTURE.defaults, **_DEFAULTS}
)
