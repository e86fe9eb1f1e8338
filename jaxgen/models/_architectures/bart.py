"""BART: an encoder-decoder with post-norm blocks, learned positions from row 2, and a norm on the embeddings."""

from typing import Any

from jaxgen.models._architectures import fairseq
from jaxgen.models._architectures.architecture import HEAD, Architecture, Config, output_head
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Embedding, Norm
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.positions import LearnedPositions
from jaxgen.models._layers.stack import Stack
from jaxgen.models._layers.transformer import Transformer

SIDES = "encoder", "decoder"
_OUTPUT_BIAS = "final_logits_bias"


def blocks(config: Config, side: str, **options: bool) -> list[Block]:
    """The blocks of the encoder or of the decoder. The options are those of `fairseq.block`."""
    sizes = config["d_model"], config[f"{side}_attention_heads"], config[f"{side}_ffn_dim"]
    return [
        fairseq.block(
            f"model.{side}.layers.{index}", *sizes, config["activation_function"], cross=side == "decoder", **options
        )
        for index in range(config[f"{side}_layers"])
    ]


def stack(config: Config, side: str, own_vocab: int | None, *, norm_first: bool = False, **layers: Any) -> Stack:
    """The encoder or the decoder; with `own_vocab`, it has an embedding of its own."""
    width = config["d_model"]
    return Stack(
        blocks(config, side, norm_first=norm_first),
        embedding=Embedding(f"model.{side}.embed_tokens", own_vocab, width) if own_vocab else None,
        input_scale=width**0.5 if config["scale_embedding"] else 1.0,
        output_norm=Norm(f"model.{side}.layer_norm", width, fairseq.EPSILON) if norm_first else None,
        **layers,
    )


def own_vocab(config: Config, optional: frozenset[str], side: str) -> int | None:
    return config["vocab_size"] if f"model.{side}.embed_tokens.weight" in optional else None


def join(
    config: Config, optional: frozenset[str], embedding: str, vocab: int, encoder: Stack, decoder: Stack
) -> Transformer:
    return Transformer(
        Embedding(embedding, vocab, config["d_model"]),
        decoder,
        encoder=encoder,
        head=output_head(config, optional, vocab, config["d_model"]),
        output_bias=Stored.tensor(_OUTPUT_BIAS, 1, vocab) if _OUTPUT_BIAS in optional else None,
        max_positions=config["max_position_embeddings"],
    )


def build(config: Config, optional: frozenset[str], *, norm_first: bool = False) -> Transformer:
    width, positions = config["d_model"], config["max_position_embeddings"]
    encoder, decoder = (
        stack(
            config,
            side,
            own_vocab(config, optional, side),
            norm_first=norm_first,
            positions=LearnedPositions(f"model.{side}.embed_positions", positions, width, offset=2),
            input_norm=Norm(f"model.{side}.layernorm_embedding", width, fairseq.EPSILON),
        )
        for side in SIDES
    )
    return join(config, optional, "model.shared", config["vocab_size"], encoder, decoder)


ARCHITECTURE = Architecture(
    build,
    sizes=(
        "d_model",
        "decoder_attention_heads",
        "decoder_ffn_dim",
        "decoder_layers",
        "encoder_attention_heads",
        "encoder_ffn_dim",
        "encoder_layers",
        "vocab_size",
    ),
    defaults={
        "activation_function": "gelu",
        "decoder_start_token_id": 2,
        "eos_token_id": 2,
        "max_position_embeddings": 1024,
        "pad_token_id": 1,
        "scale_embedding": False,
        "tie_word_embeddings": True,
    },
    prefix="model.",
    tied=lambda config: (
        "model.shared.weight",
        "model.decoder.embed_tokens.weight",
        "model.encoder.embed_tokens.weight",
        HEAD,
    ),
    optional=(_OUTPUT_BIAS,),
    ignored=r"coder\.version",
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    },
)
