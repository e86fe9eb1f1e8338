"""GPT-NeoX (Pythia): partial rotation, and attention and the feed-forward layer side by side."""

from jaxgen.models._architectures.architecture import Architecture, Config, head_size, output_head
from jaxgen.models._layers.attention import SelfAttention
from jaxgen.models._layers.basic import Embedding, FeedForward, Linear, Norm
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.rotary import rotary_of
from jaxgen.models._layers.stack import Stack
from jaxgen.models._layers.transformer import Transformer


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    width, heads, bias = config["hidden_size"], config["num_attention_heads"], config["attention_bias"]
    size = head_size(width, heads)
    if config["head_dim"] not in (None, size):
        raise ValueError(f"head_dim={config['head_dim']} in config.json is not supported: these heads are {size} wide")
    rope = {"rope_theta": config["rotary_emb_base"], "partial_rotary_factor": config["rotary_pct"]}
    rotary = rotary_of({**config, **rope}, size, partial=True)

    def norm(name: str) -> Norm:
        return Norm(name, width, config["layer_norm_eps"])

    def block(at: str) -> Block:
        qkv = Linear([(f"{at}.attention.query_key_value", width)] * 3, width, bias=bias, groups=heads, interleaved=True)
        attention = SelfAttention(
            qkv, Linear([(f"{at}.attention.dense", width)], width, bias=bias), size, rotary=rotary
        )
        up, down = [f"{at}.mlp.dense_h_to_4h"], f"{at}.mlp.dense_4h_to_h"
        mlp = FeedForward(up, down, width, config["intermediate_size"], config["hidden_act"], bias=True)
        return Block(
            (norm(f"{at}.input_layernorm"), attention),
            (norm(f"{at}.post_attention_layernorm"), mlp),
            parallel=config["use_parallel_residual"],
        )

    blocks = [block(f"gpt_neox.layers.{index}") for index in range(config["num_hidden_layers"])]
    return Transformer(
        Embedding("gpt_neox.embed_in", config["vocab_size"], width),
        Stack(blocks, output_norm=norm("gpt_neox.final_layer_norm")),
        head=output_head(config, optional, config["vocab_size"], width, "embed_out"),
        trained_positions=config["max_position_embeddings"],
    )


ARCHITECTURE = Architecture(
    _build,
    sizes=("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size"),
    defaults={
        "attention_bias": True,
        "eos_token_id": 2,
        "head_dim": None,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "rope_parameters": {},
        "rope_scaling": {},
        "rotary_emb_base": 10000.0,
        "rotary_pct": 0.25,
        "tie_word_embeddings": False,
        "use_parallel_residual": True,
    },
    prefix="gpt_neox.",
    tied=lambda config: ("gpt_neox.embed_in.weight", "embed_out.weight"),
    ignored=r"\.attention\.((masked_)?bias|rotary_emb\.inv_freq)",
    renames={"lm_head": "embed_out"},
    token_head="classifier",
)
