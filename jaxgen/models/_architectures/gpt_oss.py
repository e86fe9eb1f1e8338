"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and clamps."""

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import FULL, SLIDING, layer_type
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import ClampedFeedForward, Embedding
from jaxgen.models._layers.block import Mixer
from jaxgen.models._layers.experts import Experts
from jaxgen.models._layers.routers import Router


class GptOss(llama.Llama):
    def mixer(self, at: str, index: int) -> Mixer:
        return self.attention(f"{at}.self_attn", index, sinks=Stored.tensor(f"{at}.self_attn.sinks", self.heads))

    def window(self, index: int) -> int | None:
        kind = layer_type(self.config, index, FULL if index % 2 else SLIDING)
        return self.config["sliding_window"] if kind == SLIDING else None

    def feed_forward(self, at: str, index: int) -> Experts:
        config, count = self.config, self.config["num_local_experts"]
        table, bias = Embedding(f"{at}.router", count, self.width), Stored.tensor(f"{at}.router.bias", count)
        expert = ClampedFeedForward(
            f"{at}.experts.{{}}.gate_up_proj",
            f"{at}.experts.{{}}.down_proj",
            self.width,
            config["intermediate_size"],
            limit=config["swiglu_limit"],
            sharpness=config["swiglu_alpha"],
        )
        return Experts(Router(table, config["num_experts_per_tok"], normalize=True, bias=bias), expert)


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    GptOss.build,
    {
        "attention_bias": True,
        "eos_token_id": None,
        "head_dim": 64,
        "layer_types": [],
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    stacked_experts={
        module if tensor == "weight" else f"{module}_{tensor}": (f"{module}.{tensor}",)
        for module in ("gate_up_proj", "down_proj")
        for tensor in ("weight", "bias", "blocks", "scales")
    },
    saves_stacked=True,
    aliases={"num_experts": "num_local_experts"},
)
