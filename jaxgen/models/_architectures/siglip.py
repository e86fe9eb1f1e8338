"""SigLIP's image encoder, which is a part of Gemma 3 and of Idefics3."""

from typing import Any

from jaxgen.models._architectures.architecture import Config, head_size
from jaxgen.models._layers.attention import SelfAttention
from jaxgen.models._layers.basic import Embedding, FeedForward, Linear, Norm
from jaxgen.models._layers.block import Block

DEFAULTS = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 768,
    "image_size": 224,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-6,
    "num_attention_heads": 12,
    "num_channels": 3,
    "num_hidden_layers": 12,
    "patch_size": 16,
}


def parts(config: Config, root: str) -> tuple[Any, ...]:
    """The arguments of `Siglip`. `root` is the checkpoint's name for the encoder."""
    width, heads, patch = config["hidden_size"], config["num_attention_heads"], config["patch_size"]

    def norm(at: str) -> Norm:
        return Norm(at, width, config["layer_norm_eps"])

    def block(at: str) -> Block:
        qkv = Linear([(f"{at}.self_attn.{x}_proj", width) for x in "qkv"], width, bias=True, groups=heads)
        out = Linear([(f"{at}.self_attn.out_proj", width)], width, bias=True)
        layers = [f"{at}.mlp.fc1"], f"{at}.mlp.fc2", width, config["intermediate_size"], config["hidden_act"]
        return Block(
            (norm(f"{at}.layer_norm1"), SelfAttention(qkv, out, head_size(width, heads))),
            (norm(f"{at}.layer_norm2"), FeedForward(*layers, bias=True)),
        )

    values = config["num_channels"] * patch**2
    return (
        config["image_token_id"],
        [block(f"{root}.encoder.layers.{index}") for index in range(config["num_hidden_layers"])],
        Linear([(f"{root}.embeddings.patch_embedding", width)], values, bias=True, kernel=(patch, patch)),
        Embedding(f"{root}.embeddings.position_embedding", (config["image_size"] // patch) ** 2, width),
        norm(f"{root}.post_layernorm"),
        (config["image_size"], patch),
    )
