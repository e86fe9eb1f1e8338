"""Mistral: Llama with a sliding window in every layer or, for Ministral, in those that `layer_types` names."""

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import (
    LLAVA_IGNORED,
    LLAVA_RENAMES,
    SLIDING,
    Config,
    layer_type,
    text_config,
)


class Mistral(llama.Llama):
    def window(self, index: int) -> int | None:
        return self.config["sliding_window"] if layer_type(self.config, index, SLIDING) == SLIDING else None


def from_multimodal(config: Config) -> Config:
    """Mistral 3 names the kind of its text model."""
    text = text_config(config, "mistral", tied=True)
    return {**text, "model_type": config["text_config"].get("model_type", "mistral")}


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    Mistral.build,
    {"layer_types": [], "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    renames=LLAVA_RENAMES,
    ignored=f"{llama.ARCHITECTURE.ignored}|{LLAVA_IGNORED}",
)
