"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from jaxgen.models._architectures import llama, qwen2
from jaxgen.models._layers.basic import Norm


class Qwen3(llama.Llama):
    def head_norms(self, at: str) -> tuple[Norm, Norm]:
        return self.norm(f"{at}.q_norm", self.head_size), self.norm(f"{at}.k_norm", self.head_size)

    def window(self, index: int) -> int | None:
        return qwen2.upper_window(self.config, index)


ARCHITECTURE = qwen2.ARCHITECTURE.descendant(Qwen3.build, {"head_dim": 128})
