"""Marian: BART with fixed positions and no norm on the embeddings, and perhaps a vocabulary for each side."""

from jaxgen.models._architectures import bart
from jaxgen.models._architectures.architecture import HEAD, Config
from jaxgen.models._layers.positions import LearnedPositions, SinusoidalPositions
from jaxgen.models._layers.transformer import Transformer


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    def positions(side: str) -> LearnedPositions | SinusoidalPositions:
        name, count, width = f"model.{side}.embed_positions", config["max_position_embeddings"], config["d_model"]
        if f"{name}.weight" in optional:
            return LearnedPositions(name, count, width, frozen=True)
        return SinusoidalPositions(count, width, width / 2)

    if config["share_encoder_decoder_embeddings"]:
        embedding, vocab = "model.shared", config["vocab_size"]
        own = {side: bart.own_vocab(config, optional, side) for side in bart.SIDES}
    else:
        embedding, vocab = "model.decoder.embed_tokens", config["decoder_vocab_size"] or config["vocab_size"]
        own = {"encoder": config["vocab_size"], "decoder": None}
    encoder, decoder = (bart.stack(config, side, size, positions=positions(side)) for side, size in own.items())
    return bart.join(config, optional, embedding, vocab, encoder, decoder)


def _tied(config: Config) -> tuple[str, ...]:
    shared = config["share_encoder_decoder_embeddings"]
    return bart.ARCHITECTURE.tied(config) if shared else ("model.decoder.embed_tokens.weight", HEAD)


ARCHITECTURE = bart.ARCHITECTURE.descendant(
    _build,
    {
        "decoder_start_token_id": 58100,
        "decoder_vocab_size": None,
        "eos_token_id": 0,
        "pad_token_id": 58100,
        "share_encoder_decoder_embeddings": True,
    },
    tied=_tied,
    optional=(*bart.ARCHITECTURE.optional, *(f"model.{side}.embed_positions.weight" for side in bart.SIDES)),
)
