"""Whisper: an encoder that reads a spectrogram through convolutions, pre-norm blocks, and keys with no bias."""

from jaxgen.models._architectures import bart, fairseq
from jaxgen.models._architectures.architecture import Architecture, Config, output_head
from jaxgen.models._layers.basic import Embedding, Norm
from jaxgen.models._layers.convolutions import SpectrogramEmbedding
from jaxgen.models._layers.positions import LearnedPositions
from jaxgen.models._layers.stack import Stack
from jaxgen.models._layers.transformer import Transformer


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    width, vocab = config["d_model"], config["vocab_size"]

    def stack(side: str, positions: int, embedding: SpectrogramEmbedding | None = None) -> Stack:
        return Stack(
            bart.blocks(config, side, norm_first=True, key_bias=False),
            embedding=embedding,
            positions=LearnedPositions(f"model.{side}.embed_positions", positions, width, frozen=side == "encoder"),
            output_norm=Norm(f"model.{side}.layer_norm", width, fairseq.EPSILON),
        )

    sounds, tokens = config["max_source_positions"], config["max_target_positions"]
    ear = SpectrogramEmbedding(("model.encoder.conv1", "model.encoder.conv2"), config["num_mel_bins"], width, sounds)
    return Transformer(
        Embedding("model.decoder.embed_tokens", vocab, width),
        stack("decoder", tokens),
        encoder=stack("encoder", sounds, ear),
        head=output_head(config, optional, vocab, width, "proj_out"),
        max_positions=tokens,
    )


ARCHITECTURE = Architecture(
    _build,
    sizes=bart.ARCHITECTURE.sizes,
    defaults={
        "activation_function": "gelu",
        "decoder_start_token_id": 50257,
        "eos_token_id": 50256,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "num_mel_bins": 80,
        "pad_token_id": 50256,
        "tie_word_embeddings": True,
    },
    prefix="model.",
    tied=lambda config: ("model.decoder.embed_tokens.weight", "proj_out.weight"),
    aliases={**bart.ARCHITECTURE.aliases, "num_key_value_heads": "encoder_attention_heads"},
)
