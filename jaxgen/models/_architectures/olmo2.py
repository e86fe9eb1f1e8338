"""OLMo 2: Llama with its norms on each layer's result, and on the queries and the keys of all heads together."""

from typing import Any

from jaxgen.models._architectures import llama
from jaxgen.models._layers.basic import Norm
from jaxgen.models._layers.block import Block


class Olmo2(llama.Llama):
    def block(self, at: str, index: int, **options: Any) -> Block:
        return Block(
            (None, self.mixer(at, index)),
            (None, self.feed_forward(f"{at}.mlp", index)),
            update_norms=(self.norm(f"{at}.post_attention_layernorm"), self.norm(f"{at}.post_feedforward_layernorm")),
            **options,
        )

    def head_norms(self, at: str) -> tuple[Norm, Norm]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return self.norm(f"{at}.q_norm", queries), self.norm(f"{at}.k_norm", keys)


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    Olmo2.build, {"eos_token_id": 50279, "pad_token_id": 1, "rms_norm_eps": 1e-5}
)
