"""Llama: rotary positions, grouped-query attention, RMS pre-norm, and a gated feed-forward layer."""

from typing import Any

from jaxgen.models._architectures.architecture import HEAD, Architecture, Config, output_head
from jaxgen.models._layers.attention import SelfAttention
from jaxgen.models._layers.basic import Embedding, FeedForward, Linear, Norm
from jaxgen.models._layers.block import Block, Mixer
from jaxgen.models._layers.experts import Experts
from jaxgen.models._layers.rotary import Rotary, rotary_of
from jaxgen.models._layers.stack import Stack
from jaxgen.models._layers.transformer import Transformer


class Llama:
    """Builds the blueprint a part at a time, so that a subclass overrides only the parts that it changes.

    `at` is the checkpoint's name for the part, and `index` is its layer.
    """

    def __init__(self, config: Config) -> None:
        self.config, self.width, self.heads = config, config["hidden_size"], config["num_attention_heads"]
        self.kv_heads = config["num_key_value_heads"] or self.heads
        self.head_size = config["head_dim"] or self.width // self.heads
        if self.heads % self.kv_heads:
            raise ValueError(f"num_key_value_heads ({self.kv_heads}) must divide num_attention_heads ({self.heads})")

    @classmethod
    def build(cls, config: Config, optional: frozenset[str]) -> Transformer:
        return cls(config).model(optional)

    def model(self, optional: frozenset[str], input_scale: float = 1.0, **options: Any) -> Transformer:
        """The options are those of `Transformer`."""
        vocab, layers = self.config["vocab_size"], range(self.config["num_hidden_layers"])
        blocks = [self.block(f"model.layers.{index}", index) for index in layers]
        return Transformer(
            Embedding("model.embed_tokens", vocab, self.width),
            Stack(blocks, input_scale=input_scale, output_norm=self.norm("model.norm")),
            head=output_head(self.config, optional, vocab, self.width),
            trained_positions=self.config["max_position_embeddings"],
            **options,
        )

    def block(self, at: str, index: int, **options: Any) -> Block:
        """The options are those of `Block`."""
        return Block(
            (self.norm(f"{at}.input_layernorm"), self.mixer(at, index)),
            (self.norm(f"{at}.post_attention_layernorm"), self.feed_forward(f"{at}.mlp", index)),
            **options,
        )

    def mixer(self, at: str, index: int) -> Mixer:
        return self.attention(f"{at}.self_attn", index)

    def attention(self, at: str, index: int, **options: Any) -> SelfAttention:
        """The options are those of `SelfAttention`."""
        out = Linear([(f"{at}.o_proj", self.width)], self.heads * self.head_size, bias=self.config["attention_bias"])
        qkv = Linear(self.qkv(at), self.width, bias=self.has_qkv_bias(), groups=self.kv_heads)
        options |= {"rotary": self.rotary(index), "window": self.window(index), "head_norms": self.head_norms(at)}
        return SelfAttention(qkv, out, self.head_size, **options)

    def qkv(self, at: str) -> list[tuple[str, int]]:
        """The name and the width of the queries, the keys and the values."""
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        return [(f"{at}.{name}_proj", count * self.head_size) for name, count in heads.items()]

    def has_qkv_bias(self) -> bool:
        return self.config["attention_bias"]

    def head_norms(self, at: str) -> tuple[Norm, Norm] | None:
        return None

    def rotary(self, index: int) -> Rotary | None:
        return rotary_of(self.config, self.head_size)

    def window(self, index: int) -> int | None:
        return None

    def feed_forward(self, at: str, index: int) -> FeedForward | Experts:
        return self.gated(at, self.config["intermediate_size"])

    def gated(self, at: str, inner: int, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> FeedForward:
        *up, down = (f"{at}.{name}" for name in names)
        return FeedForward(up, down, self.width, inner, self.config["hidden_act"], bias=self.config["mlp_bias"])

    def norm(self, at: str, width: int | None = None) -> Norm:
        return Norm(at, width or self.width, self.config["rms_norm_eps"], rms=True)


ARCHITECTURE = Architecture(
    Llama.build,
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
    renames={r"model\.(language|text)_model\.": "model."},  # Inside a multimodal checkpoint.
    ignored=r"rotary_emb\.inv_freq",
)
