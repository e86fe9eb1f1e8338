"""Ministral 3: Mistral with YaRN, and queries that grow once a text passes its original length."""

from jaxgen.models._architectures import mistral
from jaxgen.models._layers.block import Mixer


class Ministral3(mistral.Mistral):
    def mixer(self, at: str, index: int) -> Mixer:
        rope = self.config["rope_scaling"] or self.config["rope_parameters"]
        names = "llama_4_scaling_beta", "original_max_position_embeddings"
        if not all(isinstance(rope.get(name), int | float) for name in names):
            raise ValueError(
                f"rope_parameters or rope_scaling in config.json must have the numbers {' and '.join(names)}"
            )
        return self.attention(f"{at}.self_attn", index, query_growth=(rope[names[0]], rope[names[1]]))

    def window(self, index: int) -> int | None:
        return self.config["sliding_window"]


ARCHITECTURE = mistral.ARCHITECTURE.descendant(
    Ministral3.build,
    {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "pad_token_id": 11,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
        "sliding_window": None,
    },
)
