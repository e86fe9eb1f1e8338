"""Qwen3-MoE: Qwen3 with routed experts in some or all of its layers."""

from jaxgen.models._architectures import qwen3
from jaxgen.models._layers.basic import Embedding, FeedForward
from jaxgen.models._layers.experts import Experts


class Qwen3Moe(qwen3.Qwen3):
    def feed_forward(self, at: str, index: int) -> FeedForward | Experts:
        config = self.config
        if index in config["mlp_only_layers"] or (index + 1) % config["decoder_sparse_step"]:
            return super().feed_forward(at, index)
        router = Embedding(f"{at}.gate", config["num_experts"], self.width)
        expert = self.gated(f"{at}.experts.{{}}", config["moe_intermediate_size"])
        return Experts(router, expert, config["num_experts_per_tok"], normalize=config["norm_topk_prob"])

    def window(self, index: int) -> int | None:
        return self.config["sliding_window"] if self.config["use_sliding_window"] else None


ARCHITECTURE = qwen3.ARCHITECTURE.descendant(
    Qwen3Moe.build,
    {
        "decoder_sparse_step": 1,
        "head_dim": None,
        "mlp_only_layers": [],
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
    },
    stacked_experts={"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    aliases={"num_local_experts": "num_experts"},
)
