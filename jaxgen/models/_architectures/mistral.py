"""Mistral: Llama with a sliding window in every layer or, for Ministral, in those that `layer_types` names."""

import dataclasses

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import SLIDING, Config, layer_types
from jaxgen.models._transformer import Transformer


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    kinds = layer_types(config, lambda index: SLIDING)
    return llama.build(
        config, optional, windows=[config["sliding_window"] if kind == SLIDING else None for kind in kinds]
    )


_DEFAULTS = {"layer_types": [], "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

ARCHITECTURE = dataclasses.replace(
    llama.ARCHITECTURE, build=_build, defaults={**llama.ARCHITECTURE.defaults, **_DEFAULTS}
)
