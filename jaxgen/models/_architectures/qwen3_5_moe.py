"""Qwen3.5 with routed experts in every layer, and a shared one behind a gate."""

from jaxgen.models._architectures import qwen3_5
from jaxgen.models._architectures.architecture import STACKED_EXPERTS, Multimodal, text_config
from jaxgen.models._layers.basic import Embedding, Linear
from jaxgen.models._layers.experts import Experts
from jaxgen.models._layers.routers import Router


class Qwen35Moe(qwen3_5.Qwen35):
    def feed_forward(self, at: str, index: int, *, normalize: bool = True) -> Experts:
        config, table = self.config, Embedding(f"{at}.gate", self.config["num_experts"], self.width)
        return Experts(
            Router(table, config["num_experts_per_tok"], normalize=normalize),
            self.gated(f"{at}.experts.{{}}", config["moe_intermediate_size"]),
            shared=self.gated(f"{at}.shared_expert", config["shared_expert_intermediate_size"]),
            shared_gate=Linear([(f"{at}.shared_expert_gate", 1)], self.width, bias=False),
        )


MULTIMODAL = Multimodal(lambda config: text_config(config, "qwen3_5_moe_text", tied=False), qwen3_5.MULTIMODAL.vision)

ARCHITECTURE = qwen3_5.ARCHITECTURE.descendant(
    Qwen35Moe.build,
    {
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 512,
    },
    sizes=("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size"),
    stacked_experts=STACKED_EXPERTS,
)
