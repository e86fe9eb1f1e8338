"""Mixtral: Llama with routed experts, and perhaps a sliding window."""

from jaxgen.models._architectures import llama
from jaxgen.models._layers.basic import Embedding
from jaxgen.models._layers.experts import Experts
from jaxgen.models._layers.routers import Router


class Mixtral(llama.Llama):
    def feed_forward(self, at: str, index: int) -> Experts:
        at = f"model.layers.{index}.block_sparse_moe"
        table = Embedding(f"{at}.gate", self.config["num_local_experts"], self.width)
        expert = self.gated(f"{at}.experts.{{}}", self.config["intermediate_size"], ("w1", "w3", "w2"))
        return Experts(Router(table, self.config["num_experts_per_tok"], normalize=True), expert)

    def window(self, index: int) -> int | None:
        return self.config["sliding_window"]


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    Mixtral.build,
    {
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
    },
    renames={r"((?:model\.)?layers\.\d+)\.mlp\.": r"\1.block_sparse_moe."},
    stacked_experts={"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
    aliases={"num_experts": "num_local_experts"},
)
