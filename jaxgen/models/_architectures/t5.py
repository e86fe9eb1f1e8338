"""T5, v1.0 and v1.1 (Flan-T5): relative position biases, RMS pre-norm, no biases, and unscaled attention."""

from jaxgen.models._architectures.architecture import HEAD, Architecture, Config, output_head
from jaxgen.models._layers.attention import CrossAttention, SelfAttention
from jaxgen.models._layers.basic import Embedding, FeedForward, Linear, Norm
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.positions import RelativeBias
from jaxgen.models._layers.stack import Stack
from jaxgen.models._layers.transformer import Transformer


def _build(config: Config, optional: frozenset[str]) -> Transformer:
    width, heads, size, vocab = config["d_model"], config["num_heads"], config["d_kv"], config["vocab_size"]
    kind = config["feed_forward_proj"]
    activation = config.get("dense_act_fn") or ("gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    is_gated = config.get("is_gated_act", kind.startswith("gated-"))

    reach = config["relative_attention_num_buckets"], config["relative_attention_max_distance"]
    if reach[0] < 4 or reach[1] <= reach[0] // 2:
        raise ValueError(
            "relative_attention_num_buckets in config.json must be 4 or more, and relative_attention_max_distance more "
            f"than half of it; got {reach[0]} and {reach[1]}"
        )

    def norm(name: str) -> Norm:
        return Norm(name, width, config["layer_norm_epsilon"], rms=True)

    def into_heads(at: str, names: str) -> Linear:
        return Linear([(f"{at}.{name}", heads * size) for name in names], width, bias=False, groups=heads)

    def out(at: str) -> Linear:
        return Linear([(f"{at}.o", width)], heads * size, bias=False)

    def block(at: str, cross: bool) -> Block:
        own, other, last = f"{at}.0.SelfAttention", f"{at}.1.EncDecAttention", f"{at}.{1 + cross}"
        up = [f"{last}.DenseReluDense.{name}" for name in (("wi_0", "wi_1") if is_gated else ("wi",))]
        feed_forward = FeedForward(up, f"{last}.DenseReluDense.wo", width, config["d_ff"], activation, bias=False)
        cross_attention = CrossAttention(into_heads(other, "q"), into_heads(other, "kv"), out(other), size, scale=1.0)
        return Block(
            (norm(f"{at}.0.layer_norm"), SelfAttention(into_heads(own, "qkv"), out(own), size, scale=1.0)),
            (norm(f"{last}.layer_norm"), feed_forward),
            (norm(f"{at}.1.layer_norm"), cross_attention) if cross else None,
        )

    def stack(side: str, layers: int) -> Stack:
        table = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
        return Stack(
            [block(f"{side}.block.{index}.layer", side == "decoder") for index in range(layers)],
            embedding=Embedding(f"{side}.embed_tokens", vocab, width)
            if f"{side}.embed_tokens.weight" in optional
            else None,
            relative_bias=RelativeBias(table, *reach, heads, bidirectional=side == "encoder"),
            output_norm=norm(f"{side}.final_layer_norm"),
        )

    # v1.0 ties its head and scales its output. Newer configs state the scaling on its own.
    scaled = config.get("scale_decoder_outputs", config["tie_word_embeddings"])
    return Transformer(
        Embedding("shared", vocab, width),
        stack("decoder", config["num_decoder_layers"] or config["num_layers"]),
        encoder=stack("encoder", config["num_hidden_layers"] or config["num_layers"]),
        head=output_head(config, optional, vocab, width),
        output_scale=width**-0.5 if scaled else 1.0,
        trained_positions=config["n_positions"],
    )


ARCHITECTURE = Architecture(
    _build,
    sizes=("d_ff", "d_kv", "d_model", "num_heads", "num_layers", "vocab_size"),
    defaults={
        "decoder_start_token_id": 0,
        "eos_token_id": 1,
        "feed_forward_proj": "relu",
        "layer_norm_epsilon": 1e-6,
        "n_positions": None,
        "num_decoder_layers": None,
        "num_hidden_layers": None,
        "pad_token_id": 0,
        "relative_attention_max_distance": 128,
        "relative_attention_num_buckets": 32,
        "tie_word_embeddings": True,
    },
    prefix="",
    tied=lambda config: ("shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight", HEAD),
    ignored=r"EncDecAttention\.relative_attention_bias\.weight",
    aliases={"head_dim": "d_kv", "hidden_size": "d_model", "num_attention_heads": "num_heads"},
)
