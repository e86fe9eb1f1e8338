"""Qwen2: Llama with biases on queries, keys and values, and an optional sliding window in the upper layers."""

import dataclasses
from typing import Any

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import FULL, SLIDING, Config, layer_types
from jaxgen.models._transformer import Transformer


def windows(config: Config) -> list[int | None]:
    window = config["sliding_window"] if config["use_sliding_window"] else None
    kinds = layer_types(config, lambda index: SLIDING if index >= config["max_window_layers"] else FULL)
    return [window if kind == SLIDING else None for kind in kinds]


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
