"""OPT: learned positions from row 2, pre-norm or post-norm, and embeddings that may be narrower than the model."""

from jaxgen.models._architectures import fairseq
from jaxgen.models._architectures.architecture import HEAD, Architecture, Config, output_head
from jaxgen.models._layers.basic import Embedding, Linear, Norm
from jaxgen.models._layers.positions import LearnedPositions
from jaxgen.models._layers.stack import Stack
from jaxgen.models._layers.transformer import Transformer


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    at, width, positions = "model.decoder", config["hidden_size"], config["max_position_embeddings"]
    narrow = config["word_embed_proj_dim"] or width
    norm_first, affine = config["do_layer_norm_before"], config["layer_norm_elementwise_affine"]
    shape = width, config["num_attention_heads"], config["ffn_dim"], config["activation_function"]
    has_output_norm = norm_first and not config["_remove_final_layer_norm"]
    decoder = Stack(
        [
            fairseq.block(
                f"{at}.layers.{index}", *shape, norm_first=norm_first, bias=config["enable_bias"], affine=affine
            )
            for index in range(config["num_hidden_layers"])
        ],
        project_in=Linear([(f"{at}.project_in", width)], narrow, bias=False) if narrow != width else None,
        positions=LearnedPositions(f"{at}.embed_positions", positions, width, offset=2),
        output_norm=Norm(f"{at}.final_layer_norm", width, fairseq.EPSILON, affine=affine) if has_output_norm else None,
        project_out=Linear([(f"{at}.project_out", narrow)], width, bias=False) if narrow != width else None,
    )
    return Transformer(
        Embedding(f"{at}.embed_tokens", config["vocab_size"], narrow),
        decoder,
        head=output_head(config, optional, config["vocab_size"], narrow),
        max_positions=positions,
    )


ARCHITECTURE = Architecture(
    _build,
    sizes=("ffn_dim", "hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size"),
    defaults={
        "_remove_final_layer_norm": False,
        "activation_function": "relu",
        "do_layer_norm_before": True,
        "enable_bias": True,
        "eos_token_id": 2,
        "layer_norm_elementwise_affine": True,
        "max_position_embeddings": 2048,
        "pad_token_id": 1,
        "tie_word_embeddings": True,
        "word_embed_proj_dim": None,
    },
    prefix="model.",
    tied=lambda config: ("model.decoder.embed_tokens.weight", HEAD),
    ignored=r"decoder\.version",
)
