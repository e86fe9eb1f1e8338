"""OLMo 3: OLMo 2 with a sliding window in three of four layers, and one RoPE for each kind of layer."""

from jaxgen.models._architectures import olmo2
from jaxgen.models._architectures.architecture import FULL, SLIDING, layer_type
from jaxgen.models._layers.rotary import Rotary, rotary_of_kind

_THETA = 500000.0


class Olmo3(olmo2.Olmo2):
    def kind(self, index: int) -> str:
        return layer_type(self.config, index, SLIDING if (index + 1) % 4 else FULL)

    def window(self, index: int) -> int | None:
        return self.config["sliding_window"] if self.kind(index) == SLIDING else None

    def rotary(self, index: int) -> Rotary:
        # transformers gives the older fields to the layers with no window alone.
        older = {FULL: (self.config["rope_theta"], self.config["rope_scaling"]), SLIDING: (_THETA, {})}
        return rotary_of_kind(self.config, self.head_size, self.kind(index), older)


ARCHITECTURE = olmo2.ARCHITECTURE.descendant(
    Olmo3.build, {"layer_types": [], "rope_theta": _THETA, "sliding_window": 4096}
)
