"""Qwen2: Llama with biases on queries, keys and values, and an optional sliding window in the upper layers."""

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import FULL, SLIDING, Config, layer_type


class Qwen2(llama.Llama):
    def __init__(self, config: Config) -> None:
        super().__init__({**config, "attention_bias": False})

    def has_qkv_bias(self) -> bool:
        return True

    def window(self, index: int) -> int | None:
        return upper_window(self.config, index)


def upper_window(config: Config, index: int) -> int | None:
    kind = layer_type(config, index, SLIDING if index >= config["max_window_layers"] else FULL)
    return config["sliding_window"] if kind == SLIDING and config["use_sliding_window"] else None


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    Qwen2.build,
    {
        "eos_token_id": None,
        "layer_types": [],
        "max_position_embeddings": 32768,
        "max_window_layers": 28,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "use_sliding_window": False,
    },
)
