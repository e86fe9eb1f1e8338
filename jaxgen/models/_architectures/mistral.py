"""Mistral: Llama with a sliding window in every layer."""

import dataclasses

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import Config
from jaxgen.models._transformer import Transformer


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    return llama.build(config, optional, windows=[config["sliding_window"]] * config["num_hidden_layers"])


_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

ARCHITECTURE = dataclasses.replace(
    llama.ARCHITECTURE, build=_build, defaults={**llama.ARCHITECTURE.defaults, **_DEFAULTS}
)
