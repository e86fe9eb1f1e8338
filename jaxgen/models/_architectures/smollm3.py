"""SmolLM3: Llama with layers that have no rotation, and may have a sliding window instead."""

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import FULL, SLIDING, layer_type
from jaxgen.models._layers.rotary import Rotary


class SmolLM3(llama.Llama):
    def rotary(self, index: int) -> Rotary | None:
        marks = self.config["no_rope_layers"]  # Despite its name, 1 marks a layer that rotates.
        if marks and (len(marks) <= index or marks[index] not in (0, 1)):
            raise ValueError(f"no_rope_layers in config.json must have a 0 or a 1 for each layer, got {marks}")
        rotates = marks[index] if marks else (index + 1) % self.config["no_rope_layer_interval"]
        return super().rotary(index) if rotates else None

    def window(self, index: int) -> int | None:
        usual = SLIDING if self.config["use_sliding_window"] and self.rotary(index) is None else FULL
        return self.config["sliding_window"] if layer_type(self.config, index, usual) == SLIDING else None


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    SmolLM3.build,
    {
        "eos_token_id": 128001,
        "layer_types": [],
        "max_position_embeddings": 32768,
        "no_rope_layer_interval": 4,
        "no_rope_layers": [],
        "num_key_value_heads": 4,
        "pad_token_id": 128004,
        "rope_theta": 2e6,
        "sliding_window": None,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
    },
)
