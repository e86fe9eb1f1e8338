"""M2M100 (NLLB): mBART with fairseq's fixed positions, and no norm on the embeddings."""

from jaxgen.models._architectures import bart
from jaxgen.models._architectures.architecture import Config
from jaxgen.models._layers.positions import SinusoidalPositions
from jaxgen.models._layers.transformer import Transformer


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    width, pad = config["d_model"], config["pad_token_id"]
    if pad not in range(config["vocab_size"]):
        raise ValueError(f"pad_token_id in config.json must be a token, since positions count from it; got {pad!r}")
    if width % 2:
        raise ValueError(f"d_model in config.json must be even, got {width}")
    positions = SinusoidalPositions(config["max_position_embeddings"], width, width // 2 - 1, offset=int(pad) + 1)
    own = {side: bart.own_vocab(config, optional, side) for side in bart.SIDES}
    encoder, decoder = (
        bart.stack(config, side, size, norm_first=True, positions=positions, unplaced_token=int(pad))
        for side, size in own.items()
    )
    return bart.join(config, optional, "model.shared", config["vocab_size"], encoder, decoder)


ARCHITECTURE = bart.ARCHITECTURE.descendant(
    _build,
    {"activation_function": "relu", "scale_embedding": True},
    optional=(),
    ignored=r"embed_positions\.weights",
)
