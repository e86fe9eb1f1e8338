"""Qwen3-MoE: Qwen3 with routed experts in some or all of its layers."""

from jaxgen.models._architectures import qwen3
from jaxgen.models._architectures.architecture import STACKED_EXPERTS
from jaxgen.models._layers.basic import Embedding, FeedForward
from jaxgen.models._layers.experts import Experts
from jaxgen.models._layers.routers import Router


class Qwen3Moe(qwen3.Qwen3):
    def feed_forward(self, at: str, index: int) -> FeedForward | Experts:
        config = self.config
        if index in config["mlp_only_layers"] or (index + 1) % config["decoder_sparse_step"]:
            return super().feed_forward(at, index)
        table = Embedding(f"{at}.gate", config["num_experts"], self.width)
        expert = self.gated(f"{at}.experts.{{}}", config["moe_intermediate_size"])
        return Experts(Router(table, config["num_experts_per_tok"], normalize=config["norm_topk_prob"]), expert)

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
    stacked_experts=STACKED_EXPERTS,
    aliases={"num_local_experts": "num_experts"},
)
