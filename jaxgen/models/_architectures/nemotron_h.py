"""Nemotron-H: each block has one part, which is Mamba-2, attention with no positions, or a feed-forward layer."""

import math
from typing import Any

from jaxgen.models._architectures import llama
from jaxgen.models._architectures.architecture import FULL, HEAD, LINEAR, Architecture, Config, output_head
from jaxgen.models._architectures.deepseek_v3 import grouped_router
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Embedding, FeedForward, Linear
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.convolutions import CausalConvolution
from jaxgen.models._layers.experts import Experts
from jaxgen.models._layers.mamba import Mamba2
from jaxgen.models._layers.stack import Stack
from jaxgen.models._layers.transformer import Transformer

_KINDS = {"M": LINEAR, "mamba": LINEAR, "*": FULL, "attention": FULL, "E": "moe", "-": "mlp"}
"""The letters of `hybrid_override_pattern`, and older names."""

_ENDLESS = math.inf, 1e308, {"__float__": "Infinity"}
"""How published configs write infinity, which JSON lacks."""


class NemotronH(llama.Llama):
    def __init__(self, config: Config) -> None:
        super().__init__({**config, "attention_bias": False, "rms_norm_eps": config["layer_norm_epsilon"]})
        self.kinds = [_KINDS.get(str(x), x) for x in config["layers_block_type"] or config["hybrid_override_pattern"]]
        if not self.kinds or any(kind not in _KINDS.values() for kind in self.kinds):
            raise ValueError(
                f"layers_block_type, layer_types or hybrid_override_pattern in config.json gives the layers "
                f"{self.kinds}; each must be one of {', '.join(sorted(set(_KINDS.values())))}"
            )
        # transformers applies a limit to a prompt, but not to the tokens that it generates.
        if config["time_step_limit"] not in ([0, endless] for endless in _ENDLESS):
            raise ValueError(f"time_step_limit={config['time_step_limit']} in config.json is not supported")

    @classmethod
    def build(cls, config: Config, optional: frozenset[str]) -> Transformer:
        self, vocab = cls(config), config["vocab_size"]
        blocks = [self.block(f"model.layers.{index}", index) for index in range(len(self.kinds))]
        return Transformer(
            Embedding("model.embeddings", vocab, self.width),
            Stack(blocks, output_norm=self.norm("model.norm_f")),
            head=output_head(config, optional, vocab, self.width),
            trained_positions=config["max_position_embeddings"],
        )

    def block(self, at: str, index: int, **options: Any) -> Block:
        kind, norm, at = self.kinds[index], self.norm(f"{at}.norm"), f"{at}.mixer"
        if kind in (LINEAR, FULL):
            return Block((norm, self.mamba(at) if kind == LINEAR else self.attention(at, index)), None, **options)
        return Block(None, (norm, self.feed_forward(at, index)), **options)

    def rotary(self, index: int) -> None:
        return None

    def mamba(self, at: str) -> Mamba2:
        config, groups, heads = self.config, self.config["n_groups"], self.config["mamba_num_heads"]
        if heads % groups:
            raise ValueError(f"n_groups ({groups}) must divide mamba_num_heads ({heads})")
        inner, keys = heads * config["mamba_head_dim"], groups * config["ssm_state_size"]
        parts = [(f"{at}.in_proj", size) for size in (inner, inner, keys, keys, heads)]
        convolved = [(f"{at}.conv1d", size) for size in (inner, keys, keys)]
        log_speed, step_bias, skip = (
            Stored.tensor(f"{at}.{x}", heads, is_precise=True) for x in ("A_log", "dt_bias", "D")
        )
        return Mamba2(
            Linear(parts, self.width, bias=config["use_bias"], groups=groups),
            CausalConvolution(convolved, config["conv_kernel"], groups, bias=config["use_conv_bias"]),
            config["mamba_hidden_act"],
            log_speed,
            step_bias,
            skip,
            self.norm(f"{at}.norm", inner),
            Linear([(f"{at}.out_proj", self.width)], inner, bias=config["use_bias"]),
        )

    def feed_forward(self, at: str, index: int) -> FeedForward | Experts:
        config, bias, narrow = self.config, self.config["mlp_bias"], self.config["moe_latent_size"]

        def plain(at: str, width: int, inner: str, bias: bool) -> FeedForward:
            names = [f"{at}.up_proj"], f"{at}.down_proj"
            return FeedForward(*names, width, config[inner], config["mlp_hidden_act"], bias=bias)

        if self.kinds[index] == "mlp":
            return plain(at, self.width, "intermediate_size", bias)
        bottleneck = narrow and (
            Linear([(f"{at}.fc1_latent_proj", narrow)], self.width, bias=bias),
            Linear([(f"{at}.fc2_latent_proj", self.width)], narrow, bias=bias),
        )
        return Experts(
            grouped_router(config, f"{at}.gate"),
            plain(f"{at}.experts.{{}}", narrow or self.width, "moe_intermediate_size", False),
            shared=plain(f"{at}.shared_experts", self.width, "moe_shared_expert_intermediate_size", bias),
            bottleneck=bottleneck,
        )


ARCHITECTURE = Architecture(
    NemotronH.build,
    sizes=("hidden_size", "num_attention_heads", "vocab_size"),
    defaults={
        "conv_kernel": 4,
        "eos_token_id": 2,
        "head_dim": 128,
        "hybrid_override_pattern": "ME*-",
        "intermediate_size": 21504,
        "layer_norm_epsilon": 1e-5,
        "layers_block_type": [],
        "mamba_head_dim": 64,
        "mamba_hidden_act": "silu",
        "mamba_num_heads": 128,
        "max_position_embeddings": 4096,
        "mlp_bias": False,
        "mlp_hidden_act": "relu2",
        "moe_intermediate_size": 7688,
        "moe_latent_size": None,
        "moe_shared_expert_intermediate_size": 7688,
        "n_group": 1,
        "n_groups": 8,
        "n_routed_experts": 8,
        "norm_topk_prob": True,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "pad_token_id": 0,
        "routed_scaling_factor": 1.0,
        "ssm_state_size": 128,
        "tie_word_embeddings": False,
        "time_step_limit": [0.0, math.inf],
        "topk_group": 1,
        "use_bias": False,
        "use_conv_bias": True,
    },
    prefix="model.",
    tied=lambda config: ("model.embeddings.weight", HEAD),
    ignored=r"^mtp\..*",
    renames={r"backbone\.": "model."},
    stacked_experts={"up_proj": ("up_proj",), "down_proj": ("down_proj",)},
    aliases={
        "layer_types": "layers_block_type",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_n_groups": "n_groups",
        "num_local_experts": "n_routed_experts",
    },
)
