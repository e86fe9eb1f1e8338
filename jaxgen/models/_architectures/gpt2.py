"""GPT-2: learned positions, pre-norm blocks, and projections stored transposed."""

from jaxgen.models._architectures.architecture import HEAD, Architecture, Config, head_size, output_head
from jaxgen.models._layers.attention import SelfAttention
from jaxgen.models._layers.basic import Embedding, FeedForward, Linear, Norm
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.positions import LearnedPositions
from jaxgen.models._layers.stack import Stack
from jaxgen.models._layers.transformer import Transformer


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    width, heads, epsilon = config["n_embd"], config["n_head"], config["layer_norm_epsilon"]
    size = head_size(width, heads)

    def block(index: int) -> Block:
        at = f"transformer.h.{index}"
        scale = size**-0.5 if config["scale_attn_weights"] else 1.0
        attention = SelfAttention(
            Linear([(f"{at}.attn.c_attn", width)] * 3, width, bias=True, groups=heads, transposed=True),
            Linear([(f"{at}.attn.c_proj", width)], width, bias=True, transposed=True),
            size,
            scale=scale / (index + 1) if config["scale_attn_by_inverse_layer_idx"] else scale,
        )
        inner, activation = config["n_inner"] or 4 * width, config["activation_function"]
        mlp = FeedForward([f"{at}.mlp.c_fc"], f"{at}.mlp.c_proj", width, inner, activation, bias=True, transposed=True)
        return Block((Norm(f"{at}.ln_1", width, epsilon), attention), (Norm(f"{at}.ln_2", width, epsilon), mlp))

    decoder = Stack(
        [block(index) for index in range(config["n_layer"])],
        positions=LearnedPositions("transformer.wpe", config["n_positions"], width),
        output_norm=Norm("transformer.ln_f", width, epsilon),
    )
    return Transformer(
        Embedding("transformer.wte", config["vocab_size"], width),
        decoder,
        head=output_head(config, optional, config["vocab_size"], width),
        max_positions=config["n_positions"],
    )


ARCHITECTURE = Architecture(
    _build,
    sizes=("n_embd", "n_head", "n_layer"),
    defaults={
        "activation_function": "gelu_new",
        "eos_token_id": 50256,
        "layer_norm_epsilon": 1e-5,
        "n_inner": None,
        "n_positions": 1024,
        "scale_attn_by_inverse_layer_idx": False,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
        "vocab_size": 50257,
    },
    prefix="transformer.",
    tied=lambda config: ("transformer.wte.weight", HEAD),
    ignored=r"\.attn\.(masked_)?bias",
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    refused=("add_cross_attention",),
    token_head="classifier",
)
