"""Gemma 3: Gemma 2 with norms on queries and keys in place of their cap, and one RoPE for each kind of layer."""

from jaxgen.models._architectures import gemma2
from jaxgen.models._architectures.architecture import (
    FULL,
    LLAVA_IGNORED,
    LLAVA_RENAMES,
    SLIDING,
    Config,
    layer_type,
    text_config,
)
from jaxgen.models._layers.basic import Norm
from jaxgen.models._layers.rotary import Rotary, rotary_of_kind


class Gemma3(gemma2.Gemma2):
    def attention_cap(self) -> None:
        return None

    def head_norms(self, at: str) -> tuple[Norm, Norm]:
        return self.norm(f"{at}.q_norm", self.head_size), self.norm(f"{at}.k_norm", self.head_size)

    def kind(self, index: int) -> str:
        return layer_type(self.config, index, SLIDING if (index + 1) % self.config["sliding_window_pattern"] else FULL)

    def rotary(self, index: int) -> Rotary:
        config = self.config
        older = {FULL: (config["rope_theta"], config["rope_scaling"]), SLIDING: (config["rope_local_base_freq"], {})}
        return rotary_of_kind(config, self.head_size, self.kind(index), older)


def from_multimodal(config: Config) -> Config:
    # transformers' multimodal class does not cap its logits.
    return {**text_config(config, "gemma3_text", tied=True), "final_logit_softcapping": None}


ARCHITECTURE = gemma2.ARCHITECTURE.descendant(
    Gemma3.build,
    {
        "final_logit_softcapping": 0.0,
        # The text config of a multimodal checkpoint leaves out even the sizes that have their default.
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "rope_local_base_freq": 10000.0,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
        "vocab_size": 262208,
    },
    sizes=(),
    renames=LLAVA_RENAMES,
    ignored=LLAVA_IGNORED,
)
