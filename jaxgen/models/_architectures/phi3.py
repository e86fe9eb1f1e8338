"""Phi-3: Llama with projections that the checkpoint fuses, partial rotation, and perhaps a sliding window."""

from jaxgen.models._architectures import llama
from jaxgen.models._layers.basic import FeedForward
from jaxgen.models._layers.rotary import Rotary, rotary_of


class Phi3(llama.Llama):
    def qkv(self, at: str) -> list[tuple[str, int]]:
        return [(f"{at}.qkv_proj", width) for _, width in super().qkv(at)]

    def feed_forward(self, at: str, index: int) -> FeedForward:
        return self.gated(at, self.config["intermediate_size"], ("gate_up_proj", "gate_up_proj", "down_proj"))

    def rotary(self, index: int) -> Rotary:
        rope = self.config["rope_scaling"] or self.config["rope_parameters"]
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # What its first checkpoints call LongRoPE.
            rope = {**rope, "rope_type": "longrope"}
        return rotary_of({**self.config, "rope_scaling": rope}, self.head_size, partial=True)

    def window(self, index: int) -> int | None:
        return self.config["sliding_window"]


ARCHITECTURE = llama.ARCHITECTURE.descendant(
    Phi3.build,
    {
        "eos_token_id": 32000,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "pad_token_id": 32000,
        "partial_rotary_factor": 1.0,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
)
