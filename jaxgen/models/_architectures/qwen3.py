"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

import dataclasses

from jaxgen.models._architectures import llama, qwen2
from jaxgen.models._architectures.architecture import Config
from jaxgen.models._transformer import Transformer


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    return llama.build(config, optional, head_norms=True, windows=qwen2.windows(config))


ARCHITECTURE = dataclasses.replace(
    qwen2.ARCHITECTURE, build=_build, defaults={**qwen2.ARCHITECTURE.defaults, "head_dim": 128}
)
