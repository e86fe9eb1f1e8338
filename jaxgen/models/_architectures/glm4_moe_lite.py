"""GLM-4.7-Flash: DeepSeek-V3 with other sizes, and a list of the layers that have experts."""

from jaxgen.models._architectures import deepseek_v3
from jaxgen.models._architectures.architecture import layer_type


class Glm4MoeLite(deepseek_v3.DeepseekV3):
    def has_experts(self, index: int) -> bool:
        usual = "sparse" if index else "dense"
        return layer_type(self.config, index, usual, ("dense", "sparse"), "mlp_layer_types") == "sparse"


ARCHITECTURE = deepseek_v3.ARCHITECTURE.descendant(
    Glm4MoeLite.build,
    {
        "max_position_embeddings": 202752,
        "mlp_layer_types": [],
        "moe_intermediate_size": 1536,
        "n_group": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.8,
        "topk_group": 1,
        "v_head_dim": 256,
    },
    aliases={"num_local_experts": "n_routed_experts", "head_dim": "qk_rope_head_dim"},
)
