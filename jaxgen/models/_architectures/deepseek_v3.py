"""DeepSeek-V3: Llama with latent attention and, after its first layers, experts that are chosen by groups."""

import math

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import STACKED_EXPERTS, Config
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Embedding, FeedForward, Linear, Norm
from jaxgen.models._layers.block import Mixer
from jaxgen.models._layers.experts import Experts
from jaxgen.models._layers.latent_attention import LatentAttention
from jaxgen.models._layers.rotary import Rotary, independent_of_length, rotary_of
from jaxgen.models._layers.routers import GroupedRouter

_LATENT_EPSILON = 1e-6  # Whatever `rms_norm_eps` says.


class DeepseekV3(llama.Llama):
    def __init__(self, config: Config) -> None:
        super().__init__({**config, "num_key_value_heads": None, "mlp_bias": False})

    def mixer(self, at: str, index: int) -> Mixer:
        config, at, bias = self.config, f"{at}.self_attn", self.config["attention_bias"]
        latent, rank, rotated = config["kv_lora_rank"], config["q_lora_rank"], config["qk_rope_head_dim"]
        key, value = config["qk_nope_head_dim"], config["v_head_dim"]
        queries, query_up = self.heads * (key + rotated), None
        if rank is not None:
            norm = Norm(f"{at}.q_a_layernorm", rank, _LATENT_EPSILON, rms=True)
            query_up = norm, Linear([(f"{at}.q_b_proj", queries)], rank, bias=False)
        first = (f"{at}.q_proj", queries) if rank is None else (f"{at}.q_a_proj", rank)
        parts, biases = [first, (f"{at}.kv_a_proj_with_mqa", latent + rotated)], (bias and rank is not None, bias)
        return LatentAttention(
            Linear(parts, self.width, bias=biases),
            query_up,
            Norm(f"{at}.kv_a_layernorm", latent, _LATENT_EPSILON, rms=True),
            Linear([(f"{at}.kv_b_proj", self.heads * (key + value))], latent, bias=False),
            Linear([(f"{at}.o_proj", self.width)], self.heads * value, bias=bias),
            self.heads,
            rotary=self.rotary(index),
            interleaved=bool(config["rope_interleave"]),
            scale=(key + rotated) ** -0.5 * self.yarn_gain() ** 2,
        )

    def rotary(self, index: int) -> Rotary:
        return independent_of_length(rotary_of(self.config, self.config["qk_rope_head_dim"]))

    def yarn_gain(self) -> float:
        rope = self.config["rope_scaling"] or self.config["rope_parameters"]
        if rope.get("rope_type", rope.get("type", "default")) == "default" or not rope.get("mscale_all_dim"):
            return 1.0
        return 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))

    def feed_forward(self, at: str, index: int) -> FeedForward | Experts:
        if not self.has_experts(index):
            return super().feed_forward(at, index)
        inner = self.config["moe_intermediate_size"]
        return Experts(
            grouped_router(self.config, f"{at}.gate"),
            self.gated(f"{at}.experts.{{}}", inner),
            shared=self.gated(f"{at}.shared_experts", inner * self.config["n_shared_experts"]),
        )

    def has_experts(self, index: int) -> bool:
        return index >= self.config["first_k_dense_replace"]


def grouped_router(config: Config, at: str) -> GroupedRouter:
    count = config["n_routed_experts"]
    return GroupedRouter(
        Embedding(at, count, config["hidden_size"], is_precise=True),
        config["num_experts_per_tok"],
        normalize=bool(config["norm_topk_prob"]),
        bias=Stored.tensor(f"{at}.e_score_correction_bias", count, is_precise=True),
        groups=config["n_group"],
        chosen_groups=config["topk_group"],
        scale=config["routed_scaling_factor"],
    )


def _drafting_layers(config: Config) -> list[str]:
    """The extra layers of the published checkpoints, which follow the model's own and predict further tokens."""
    return [f"model.layers.{config['num_hidden_layers'] + i}." for i in range(config["num_nextn_predict_layers"])]


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    DeepseekV3.build,
    {
        "eos_token_id": 1,
        "first_k_dense_replace": 3,
        "kv_lora_rank": 512,
        "max_position_embeddings": 4096,
        "moe_intermediate_size": 2048,
        "n_group": 8,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
        "num_nextn_predict_layers": 1,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "rope_interleave": True,
        "routed_scaling_factor": 2.5,
        "topk_group": 4,
        "v_head_dim": 128,
    },
    spare=_drafting_layers,
    stacked_experts=STACKED_EXPERTS,
    aliases={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
)
