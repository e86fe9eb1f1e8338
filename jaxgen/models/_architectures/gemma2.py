"""Gemma 2: Llama with norms on each layer's result too, soft caps, and a sliding window in every other layer."""

from typing import Any

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import FULL, SLIDING, Config, layer_type
from jaxgen.models._layers.basic import Norm
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.transformer import Transformer


class Gemma2(llama.Llama):
    @classmethod
    def build(cls, config: Config, optional: frozenset[str]) -> Transformer:
        builder = cls({**config, "hidden_act": config["hidden_activation"]})
        return builder.model(optional, builder.width**0.5, soft_cap=config["final_logit_softcapping"] or None)

    def block(self, at: str, index: int, **options: Any) -> Block:
        scale = self.config["query_pre_attn_scalar"] ** -0.5
        attention = self.attention(f"{at}.self_attn", index, scale=scale, soft_cap=self.attention_cap())
        return Block(
            (self.norm(f"{at}.input_layernorm"), attention),
            (self.norm(f"{at}.pre_feedforward_layernorm"), self.feed_forward(f"{at}.mlp", index)),
            update_norms=(self.norm(f"{at}.post_attention_layernorm"), self.norm(f"{at}.post_feedforward_layernorm")),
            **options,
        )

    def attention_cap(self) -> float | None:
        return self.config["attn_logit_softcapping"] or None

    def window(self, index: int) -> int | None:
        return self.config["sliding_window"] if self.kind(index) == SLIDING else None

    def kind(self, index: int) -> str:
        return layer_type(self.config, index, FULL if index % 2 else SLIDING)

    def norm(self, at: str, width: int | None = None) -> Norm:
        return Norm(at, width or self.width, self.config["rms_norm_eps"], rms=True, from_one=True)


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    Gemma2.build,
    {
        "attn_logit_softcapping": 50.0,
        "eos_token_id": 1,
        "final_logit_softcapping": 30.0,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": [],
        "max_position_embeddings": 8192,
        "num_key_value_heads": 4,
        "pad_token_id": 0,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    refused=("use_bidirectional_attention",),
)
