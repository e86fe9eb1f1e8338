"""Llama: rotary positions, grouped-query attention, RMS norms first, and a gated feed-forward layer."""

from collections.abc import Sequence

from jaxgen.models._architectures.architecture import HEAD, Architecture, Config, output_head
from jaxgen.models._attention import SelfAttention
from jaxgen.models._layers import Embedding, FeedForward, Linear, Norm
from jaxgen.models._positions import Rotary
from jaxgen.models._transformer import Block, Stack, Transformer


def build(
    config: Config,
    optional: frozenset[str],
    *,
    qkv_bias: bool = False,
    head_norms: bool = False,
    windows: Sequence[int | None] | None = None,
) -> Transformer:
    """The keywords are what Llama's descendants change. `windows` has each layer's sliding window."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    kv_heads, size = config["num_key_value_heads"] or heads, config["head_dim"] or width // heads
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    rotary, bias = Rotary.from_config(config, size), config["attention_bias"]

    def norm(name: str, width: int = width) -> Norm:
        return Norm(name, width, config["rms_norm_eps"], rms=True)

    def block(index: int) -> Block:
        at = f"model.layers.{index}"
        parts = [(f"{at}.self_attn.{x}_proj", n * size) for x, n in (("q", heads), ("k", kv_heads), ("v", kv_heads))]
        attention = SelfAttention(
            Linear(parts, width, bias=bias or qkv_bias, groups=kv_heads),
            Linear([(f"{at}.self_attn.o_proj", width)], heads * size, bias=bias),
            size,
            rotary=rotary,
            window=windows[index] if windows else None,
            head_norms=(norm(f"{at}.self_attn.q_norm", size), norm(f"{at}.self_attn.k_norm", size))
            if head_norms
            else None,
        )
        up, down = [f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"], f"{at}.mlp.down_proj"
        mlp = FeedForward(up, down, width, config["intermediate_size"], config["hidden_act"], bias=config["mlp_bias"])
        return Block((norm(f"{at}.input_layernorm"), attention), (norm(f"{at}.post_attention_layernorm"), mlp))

    return Transformer(
        Embedding("model.embed_tokens", config["vocab_size"], width),
        Stack([block(index) for index in range(config["num_hidden_layers"])], output_norm=norm("model.norm")),
        head=output_head(config, optional, config["vocab_size"], width),
        trained_positions=config["max_position_embeddings"],
    )


ARCHITECTURE = Architecture(
    build,
    sizes=("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size"),
    defaults={
        "attention_bias": False,
        "eos_token_id": 2,
        "head_dim": None,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "mlp_bias": False,
        "num_key_value_heads": None,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {},
        "rope_scaling": {},
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    },
    prefix="model.",
    tied=lambda config: ("model.embed_tokens.weight", HEAD),
    ignored=r"rotary_emb\.inv_freq",
)
