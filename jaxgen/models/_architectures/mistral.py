"""Mistral: Llama with a sliding window in every layer or, for Ministral, in those that `layer_types` names."""

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import SLIDING, layer_type


class Mistral(llama.Llama):
    def window(self, index: int) -> int | None:
        return self.config["sliding_window"] if layer_type(self.config, index, SLIDING) == SLIDING else None


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    Mistral.build,
    {"layer_types": [], "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
