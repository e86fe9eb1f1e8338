"""Qwen3.5's text model: Qwen3 with gated attention and partial rotation in some layers, and Gated DeltaNet in most."""

from jaxgen.models._architectures import qwen3, qwen3_vl
from jaxgen.models._architectures.architecture import FULL, LINEAR, Multimodal, layer_type, text_config
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Linear, Norm
from jaxgen.models._layers.block import Mixer
from jaxgen.models._layers.convolutions import CausalConvolution
from jaxgen.models._layers.delta_net import GatedDeltaNet
from jaxgen.models._layers.rotary import Rotary, rotary_of


class Qwen35(qwen3.Qwen3):
    def mixer(self, at: str, index: int) -> Mixer:
        usual = LINEAR if (index + 1) % self.config["full_attention_interval"] else FULL
        if layer_type(self.config, index, usual, (FULL, LINEAR)) == FULL:
            return self.attention(f"{at}.self_attn", index, gated=True)
        return self.delta_net(f"{at}.linear_attn")

    def delta_net(self, at: str, gate: str = "silu") -> GatedDeltaNet:
        config = self.config
        groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        if heads % groups:
            raise ValueError(f"linear_num_key_heads ({groups}) must divide linear_num_value_heads ({heads})")
        keys, values = groups * config["linear_key_head_dim"], heads * config["linear_value_head_dim"]
        parts = ("qkv", keys), ("qkv", keys), ("qkv", values), ("z", values), ("b", heads), ("a", heads)
        return GatedDeltaNet(
            Linear([(f"{at}.in_proj_{name}", size) for name, size in parts], self.width, bias=False, groups=groups),
            CausalConvolution(
                [(f"{at}.conv1d", size) for _, size in parts[:3]], config["linear_conv_kernel_dim"], groups
            ),
            config["hidden_act"],
            Stored.tensor(f"{at}.A_log", heads),
            Stored.tensor(f"{at}.dt_bias", heads),
            Norm(f"{at}.norm", values // heads, config["rms_norm_eps"], rms=True),
            Linear([(f"{at}.out_proj", self.width)], values, bias=False),
            gate,
        )

    def qkv(self, at: str) -> list[tuple[str, int]]:
        (queries, width), *others = super().qkv(at)
        return [(queries, 2 * width), *others]

    def rotary(self, index: int) -> Rotary:
        return rotary_of(self.config, self.head_size, partial=True)

    def window(self, index: int) -> None:
        return None

    def norm(self, at: str, width: int | None = None) -> Norm:
        return Norm(at, width or self.width, self.config["rms_norm_eps"], rms=True, from_one=True)


MULTIMODAL = Multimodal(lambda config: text_config(config, "qwen3_5_text", tied=False), qwen3_vl.vision(is_deep=False))

ARCHITECTURE = qwen3.ARCHITECTURE.descendant(
    Qwen35.build,
    {
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
    },
    renames={r"(model\.)?(language_model\.)+": "model."},
    opens_multimodal=True,
    ignored=r"^(model\.)?(mtp|visual)\..*",
)
