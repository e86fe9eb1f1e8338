"""Gemma 4's text model: wider heads where there is no window, shared keys, an embedding for each block, and experts."""

from typing import Any

from jaxgen.models._architectures import gemma3, gemma4_vision, llama
from jaxgen.models._architectures.architecture import (
    FULL,
    SLIDING,
    STACKED_EXPERTS,
    Config,
    Multimodal,
    layer_type,
    output_head,
    text_config,
)
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Embedding, FeedForward, Linear, Norm
from jaxgen.models._layers.block import Block, Mixer
from jaxgen.models._layers.experts import DenseAndRouted, Experts
from jaxgen.models._layers.feeding_stack import EmbeddingGate, FedBlock, FeedingStack, LayerEmbeddings
from jaxgen.models._layers.rotary import independent_of_length, rotary_of_kind
from jaxgen.models._layers.routers import ScaledRouter
from jaxgen.models._layers.shared_keys import KeyProjection, SharedKeyAttention
from jaxgen.models._layers.transformer import Transformer


class Gemma4(llama.Llama):
    def __init__(self, config: Config) -> None:
        super().__init__({**config, "hidden_act": config["hidden_activation"], "mlp_bias": False})
        if (both_ways := config.get("use_bidirectional_attention")) not in (None, "vision"):
            raise ValueError(f"use_bidirectional_attention={both_ways!r} in config.json is not supported")
        layers, self.embedded = config["num_hidden_layers"], config["hidden_size_per_layer_input"]
        # As in transformers, the last layer never has a window.
        self.kinds = [layer_type(config, i, SLIDING if (i + 1) % 6 else FULL) for i in range(layers - 1)] + [FULL]
        own = max(0, layers - config["num_kv_shared_layers"])
        latest = {kind: index for index, kind in enumerate(self.kinds[:own])}
        if latest.keys() != set(self.kinds):
            raise ValueError("num_kv_shared_layers in config.json leaves a kind of layer with no keys to share")
        self.owners = [*range(own), *(latest[kind] for kind in self.kinds[own:])]

    @classmethod
    def build(cls, config: Config, optional: frozenset[str]) -> Transformer:
        self, vocab = cls(config), config["vocab_size"]
        blocks = [self.block(f"model.layers.{index}", index) for index in range(len(self.kinds))]
        ends = {"input_scale": self.width**0.5, "output_norm": self.norm("model.norm")}
        return Transformer(
            Embedding("model.embed_tokens", vocab, self.width),
            FeedingStack(blocks, self.owners, self.layer_embeddings() if self.embedded else None, **ends),
            head=output_head(config, optional, vocab, self.width),
            soft_cap=config["final_logit_softcapping"] or None,
            trained_positions=config["max_position_embeddings"],
        )

    def layer_embeddings(self) -> LayerEmbeddings:
        rows, width = self.config["vocab_size_per_layer_input"], len(self.kinds) * self.embedded
        if rows < self.config["vocab_size"]:
            raise ValueError(f"vocab_size_per_layer_input in config.json is {rows}, which is less than vocab_size")
        return LayerEmbeddings(
            Embedding("model.embed_tokens_per_layer", rows, width),
            Linear([("model.per_layer_model_projection", width)], self.width, bias=False),
            self.norm("model.per_layer_projection_norm", self.embedded),
        )

    def block(self, at: str, index: int, **options: Any) -> Block:
        is_wide = self.config["use_double_wide_mlp"] and self.owners[index] != index
        norm = self.norm(f"{at}.pre_feedforward_layernorm")
        dense = self.gated(f"{at}.mlp", self.config["intermediate_size"] * (1 + is_wide))
        return FedBlock(
            (self.norm(f"{at}.input_layernorm"), self.mixer(f"{at}.self_attn", index)),
            (None, self.with_experts(at, norm, dense)) if self.config["enable_moe_block"] else (norm, dense),
            update_norms=(self.norm(f"{at}.post_attention_layernorm"), self.norm(f"{at}.post_feedforward_layernorm")),
            gate=self.embedding_gate(at) if self.embedded else None,
            scale=Stored.tensor(f"{at}.layer_scalar", 1),
            **options,
        )

    def embedding_gate(self, at: str) -> EmbeddingGate:
        return EmbeddingGate(
            Linear([(f"{at}.per_layer_input_gate", self.embedded)], self.width, bias=False),
            self.config["hidden_act"],
            Linear([(f"{at}.per_layer_projection", self.width)], self.embedded, bias=False),
            self.norm(f"{at}.post_per_layer_input_norm"),
        )

    def mixer(self, at: str, index: int) -> Mixer:
        config, kind, owner, keys = self.config, self.kinds[index], self.owners[index], None
        (size, heads), bias = self.head_shape(index), config["attention_bias"]
        if self.heads % heads or (size, heads) != self.head_shape(owner):
            raise ValueError(
                f"num_global_key_value_heads or per_layer_config gives layer {index} heads that do not fit"
            )
        if owner == index:
            names = "k" if config["attention_k_eq_v"] and kind == FULL else "kv"
            linear = Linear([(f"{at}.{x}_proj", heads * size) for x in names], self.width, bias=bias, groups=heads)
            keys = KeyProjection(linear, self.norm(f"{at}.k_norm", size), self.bare_norm(size))
        older: Any = {FULL: (1e6, {}), SLIDING: (1e4, {})}
        return SharedKeyAttention(
            Linear([(f"{at}.q_proj", self.heads * size)], self.width, bias=bias, groups=heads),
            self.norm(f"{at}.q_norm", size),
            keys,
            Linear([(f"{at}.o_proj", self.width)], self.heads * size, bias=bias),
            rotary=independent_of_length(rotary_of_kind(config, size, kind, older)),
            window=config["sliding_window"] if kind == SLIDING else None,
            is_last=owner not in self.owners[index + 1 :],
        )

    def head_shape(self, index: int) -> tuple[int, int]:
        """The size of a layer's heads, and its number of key heads."""
        config, own = self.config, {"head_dim": self.head_size, "num_key_value_heads": self.kv_heads}
        if "per_layer_config" in config:
            changes = {int(layer): fields for layer, fields in (config["per_layer_config"] or {}).items()}.get(
                index, {}
            )
            if not all(name in own and isinstance(value, int) and value > 0 for name, value in changes.items()):
                raise ValueError(f"per_layer_config in config.json may set only {' and '.join(own)}, got {changes}")
            own |= changes
        elif self.kinds[index] == FULL:
            heads = config["num_global_key_value_heads"] if config["attention_k_eq_v"] else None
            return config["global_head_dim"], heads or self.kv_heads
        return own["head_dim"], own["num_key_value_heads"]

    def with_experts(self, at: str, norm: Norm, dense: FeedForward) -> DenseAndRouted:
        count, chosen, inner = (self.config[x] for x in ("num_experts", "top_k_experts", "moe_intermediate_size"))
        if None in (count, chosen, inner) or chosen > count:
            raise ValueError("enable_moe_block needs moe_intermediate_size, and num_experts of top_k_experts or more")
        scales = Stored.tensor(f"{at}.router.scale", self.width), Stored.tensor(f"{at}.router.per_expert_scale", count)
        router = ScaledRouter(
            Embedding(f"{at}.router.proj", count, self.width), chosen, self.bare_norm(self.width), *scales
        )
        experts = Experts(router, self.gated(f"{at}.experts.{{}}", inner))
        return DenseAndRouted(
            (norm, dense, self.norm(f"{at}.post_feedforward_layernorm_1")),
            (self.norm(f"{at}.pre_feedforward_layernorm_2"), experts, self.norm(f"{at}.post_feedforward_layernorm_2")),
        )

    def bare_norm(self, width: int) -> Norm:
        return Norm("", width, self.config["rms_norm_eps"], rms=True, affine=False)


def _unified(config: Config, optional: frozenset[str]) -> Transformer:
    """Gemma 4 12B, whose class has neither an embedding for each block nor experts, whatever the config says."""
    return Gemma4.build({**config, "hidden_size_per_layer_input": 0, "enable_moe_block": False}, optional)


def _unused_keys(config: Config) -> list[str]:
    """The published checkpoints hold projections of keys and values for the layers that use another's too."""
    sharing = range(config["num_hidden_layers"] - config["num_kv_shared_layers"], config["num_hidden_layers"])
    return [f"model.layers.{index}.self_attn.{start}" for index in sharing for start in ("k_", "v_")]


ARCHITECTURE = gemma3.ARCHITECTURE.descendant(
    Gemma4.build,
    {
        "attention_k_eq_v": False,
        "enable_moe_block": False,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "moe_intermediate_size": None,
        "num_experts": None,
        "num_global_key_value_heads": None,
        "num_hidden_layers": 30,
        "num_kv_shared_layers": 0,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
        "sliding_window": 512,
        "top_k_experts": None,
        "use_double_wide_mlp": False,
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
    },
    ignored=r"^(model\.)?(vision_tower|audio_tower|embed_vision|embed_audio)\..*",
    spare=_unused_keys,
    stacked_experts=STACKED_EXPERTS,
    saves_stacked=True,
    refused=("rope_scaling",),
    varies_by_layer=True,
)

UNIFIED = ARCHITECTURE.descendant(
    _unified,
    {"max_position_embeddings": 262144, "sliding_window": 1024},
    ignored=r"^(model\.)?(vision_embedder|embed_vision|embed_audio)\..*",
)

MULTIMODAL = Multimodal(lambda config: text_config(config, "gemma4_text", tied=True), gemma4_vision.VISION)
UNIFIED_MULTIMODAL = Multimodal(lambda config: text_config(config, "gemma4_unified_text", tied=True))
