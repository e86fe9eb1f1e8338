"""Gemma 4's image encoder."""

from typing import Any

from jaxgen.models._architectures.architecture import Config, Vision
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Linear, Norm
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.rotary import Rotary, axial_frequencies
from jaxgen.models._layers.transformer import Transformer
from jaxgen.models._layers.vision.gemma4 import Clipped, ClippedAttention, ClippedFeedForward, Gemma4Encoder

_ROOT = "model.vision_tower"


def _block(config: Config, at: str) -> Block:
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    if queries % keys:
        raise ValueError("num_key_value_heads in vision_config must divide num_attention_heads")

    def norm(name: str, width: int = width) -> Norm:
        return Norm(f"{at}.{name}", width, config["rms_norm_eps"], rms=True, affine=bool(name))

    def linear(name: str, inputs: int, outputs: int) -> Clipped:
        return Clipped(f"{at}.{name}_proj", inputs, outputs, clips=config["use_clipped_linears"])

    shapes = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "o": (queries, width)}
    attention: Any = ClippedAttention(
        [linear(f"self_attn.{name}", *shape) for name, shape in shapes.items()],
        [norm(name, size) for name in ("self_attn.q_norm", "self_attn.k_norm", "")],
        Rotary(axial_frequencies(config, size, 100.0)),
    )
    feed_forward: Any = ClippedFeedForward(
        linear("mlp.gate", width, inner),
        linear("mlp.up", width, inner),
        linear("mlp.down", inner, width),
        config["hidden_activation"],
    )
    return Block(
        (norm("input_layernorm"), attention),
        (norm("pre_feedforward_layernorm"), feed_forward),
        update_norms=(norm("post_attention_layernorm"), norm("post_feedforward_layernorm")),
    )


def _encoder(config: Config, text: Config, model: Transformer) -> Gemma4Encoder:
    width, table = config["hidden_size"], f"{_ROOT}.patch_embedder.position_embedding_table"
    marks = (config[f"{kind}_token_id"] for kind in ("image", "video", "audio"))
    model.decoder.stand_ins = tuple((token, text["pad_token_id"]) for token in marks if token is not None)
    standard = Stored(((f"{_ROOT}.std_bias", width), (f"{_ROOT}.std_scale", width)), is_precise=True)
    return Gemma4Encoder(
        config["image_token_id"],
        [_block(config, f"{_ROOT}.encoder.layers.{index}") for index in range(config["num_hidden_layers"])],
        Linear([(f"{_ROOT}.patch_embedder.input_proj", width)], 3 * config["patch_size"] ** 2, bias=False),
        Stored(((table, 2),), config["position_embedding_size"] * width, kernel=(width,)),
        config["pooling_kernel_size"],
        standard if config["standardize"] else None,
        (
            Norm("", width, config["rms_norm_eps"], rms=True, affine=False),
            Linear([("model.embed_vision.embedding_projection", text["hidden_size"])], width, bias=False),
        ),
        sees_ahead=text.get("use_bidirectional_attention") == "vision",
    )


VISION = Vision(
    _encoder,
    {
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_hidden_layers": 16,
        "num_key_value_heads": 12,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10240,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {},
        "standardize": False,
        "use_clipped_linears": False,
    },
    {"audio_token_id": 258881, "image_token_id": 258880, "video_token_id": 258884},
    tensors="vision_tower|embed_vision",
    when_saved=lambda config: {**config, "audio_config": None},
)
