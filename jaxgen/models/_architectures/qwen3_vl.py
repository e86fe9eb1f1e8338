"""Qwen3-VL: Qwen3 or Qwen3-MoE behind an image encoder, which Qwen3.5 and Qwen4 have too."""

import functools
import math

from jaxgen.models._architectures.architecture import Config, Multimodal, Vision, head_size, text_config
from jaxgen.models._layers.attention import IndexedAttention, SelfAttention
from jaxgen.models._layers.basic import Embedding, FeedForward, Linear, Norm
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.rotary import Rotary, axial_frequencies, on_three_axes
from jaxgen.models._layers.transformer import Transformer
from jaxgen.models._layers.vision.qwen import Merger, QwenEncoder

_ROOT, _EPSILON = "model.visual", 1e-6


def _block(config: Config, at: str) -> Block:
    width, heads = config["hidden_size"], config["num_heads"]
    size = head_size(width, heads)
    frequencies = axial_frequencies(config, size, 10000.0)
    attention = SelfAttention(
        Linear([(f"{at}.attn.qkv", width)] * 3, width, bias=True, groups=heads),
        Linear([(f"{at}.attn.proj", width)], width, bias=True),
        size,
        rotary=Rotary(frequencies * 2, axes=(0,) * len(frequencies) + (1,) * len(frequencies)),
    )
    layers = [f"{at}.mlp.linear_fc1"], f"{at}.mlp.linear_fc2", width, config["intermediate_size"], config["hidden_act"]
    return Block(
        (Norm(f"{at}.norm1", width, _EPSILON), attention),
        (Norm(f"{at}.norm2", width, _EPSILON), FeedForward(*layers, bias=True)),
    )


def _merger(config: Config, at: str, *, norms_whole: bool) -> Merger:
    joined = config["hidden_size"] * config["spatial_merge_size"] ** 2
    names = [f"{at}.linear_fc1"], f"{at}.linear_fc2"
    layers = FeedForward(*names, joined, joined, "gelu", bias=True, outputs=config["out_hidden_size"])
    return Merger(Norm(f"{at}.norm", joined if norms_whole else config["hidden_size"], _EPSILON), layers)


def _encoder(config: Config, text: Config, model: Transformer, *, is_deep: bool) -> QwenEncoder:
    width, depth, places = config["hidden_size"], config["depth"], config["num_position_embeddings"]
    if config["out_hidden_size"] != text["hidden_size"]:
        raise ValueError("out_hidden_size in vision_config must be the text model's hidden_size")
    taps = config["deepstack_visual_indexes"] if is_deep else []
    if len(set(taps)) < len(taps) or not set(taps) <= set(range(depth)):
        raise ValueError(f"deepstack_visual_indexes must be different blocks below {depth}, got {taps}")
    _turn_on_three_axes(model, text, [24, 20, 20] if is_deep else [11, 11, 10])
    deeper = (f"{_ROOT}.deepstack_merger_list.{taps.index(tap)}" for tap in sorted(taps))
    kernel = config["temporal_patch_size"], config["patch_size"], config["patch_size"]
    values = config["in_channels"] * math.prod(kernel)
    return QwenEncoder(
        config["image_token_id"],
        [_block(config, f"{_ROOT}.blocks.{index}") for index in range(depth)],
        taps,
        Linear([(f"{_ROOT}.patch_embed.proj", width)], values, bias=True, kernel=kernel),
        Embedding(f"{_ROOT}.pos_embed", places, width),
        [
            *(_merger(config, at, norms_whole=True) for at in deeper),
            _merger(config, f"{_ROOT}.merger", norms_whole=False),
        ],
        config["spatial_merge_size"],
    )


def _turn_on_three_axes(model: Transformer, text: Config, sections: list[int]) -> None:
    """For text alone all three axes hold the same position, so the text model by itself has plain RoPE."""
    model.decoder.shifts_positions = True
    for block in model.decoder.blocks:
        layer = block.attention.attention if isinstance(block.attention, IndexedAttention) else block.attention
        if isinstance(layer, SelfAttention) and layer.rotary is not None:
            layer.rotary = on_three_axes(layer.rotary, text, sections)


def vision(*, is_deep: bool, out_hidden_size: int = 3584) -> Vision:
    """With `is_deep`, as in Qwen3-VL alone, the first blocks of the decoder get vectors from inner blocks too."""
    defaults = {
        "depth": 27,
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size": 1152,
        "in_channels": 3,
        "intermediate_size": 4304,
        "num_heads": 16,
        "num_position_embeddings": 2304,
        "out_hidden_size": out_hidden_size,
        "patch_size": 16,
        "rope_parameters": {},
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    return Vision(
        functools.partial(_encoder, is_deep=is_deep),
        defaults | ({"deepstack_visual_indexes": [8, 16, 24]} if is_deep else {}),
        {"image_token_id": 151655 if is_deep else 248056},
        tensors="visual",
        aliases={"num_attention_heads": "num_heads", "num_hidden_layers": "depth"},
    )


def _text_config(config: Config, model_type: str, defaults: Config, **fixed: object) -> Config:
    """As that of a text-only family. `fixed` has the fields that the multimodal class does not read."""
    given = text_config(config, model_type, tied=False)
    defaults = {"max_position_embeddings": 128000, "rope_theta": 5e5, **defaults}
    return {**defaults, **given, "use_sliding_window": False, "layer_types": None, **fixed}


_EXPERTS = {"moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4, "num_key_value_heads": 16}

MULTIMODAL = Multimodal(lambda config: _text_config(config, "qwen3", {}), vision(is_deep=True))
MOE_MULTIMODAL = Multimodal(
    lambda config: _text_config(config, "qwen3_moe", _EXPERTS, norm_topk_prob=True),
    vision(is_deep=True),
    changes={"transposes_experts": True, "saves_stacked": True},
)
