"""Granite: Llama with a multiplier on its embeddings, scores, updates and logits."""

from typing import Any

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import Config
from jaxgen.models._layers.block import Block, Mixer
from jaxgen.models._layers.transformer import Transformer


class Granite(llama.Llama):
    @classmethod
    def build(cls, config: Config, optional: frozenset[str]) -> Transformer:
        if not config["logits_scaling"]:
            raise ValueError("logits_scaling in config.json must be a number above 0")
        return cls(config).model(optional, config["embedding_multiplier"], output_scale=1 / config["logits_scaling"])

    def block(self, at: str, index: int, **options: Any) -> Block:
        return super().block(at, index, update_scale=self.config["residual_multiplier"], **options)

    def mixer(self, at: str, index: int) -> Mixer:
        return self.attention(f"{at}.self_attn", index, scale=self.config["attention_multiplier"])


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    Granite.build,
    {"attention_multiplier": 1.0, "embedding_multiplier": 1.0, "logits_scaling": 1.0, "residual_multiplier": 1.0},
)
