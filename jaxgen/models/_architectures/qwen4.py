"""Qwen4: Qwen3.5 with several residual streams, and an indexer that makes its attention sparse."""

from typing import Any

from jaxgen.models._architectures import qwen3_5, qwen3_vl
from jaxgen.models._architectures.architecture import FULL, LINEAR, Multimodal, layer_type, output_head, text_config
from jaxgen.models._kernels.best_groups import Budget
from jaxgen.models._layers.attention import IndexedAttention
from jaxgen.models._layers.basic import Embedding, Linear
from jaxgen.models._layers.block import Block, Mixer
from jaxgen.models._layers.hyper_connections import Connection, HyperBlock, HyperStack, Repeated
from jaxgen.models._layers.indexer import Indexer
from jaxgen.models._layers.ngrams import NgramEmbedding
from jaxgen.models._layers.rotary import on_three_axes
from jaxgen.models._layers.transformer import Transformer

_INDEXED = "indexed_attention"


class Qwen4(qwen3_5.Qwen35):
    def model(self, optional: frozenset[str], input_scale: float = 1.0, **options: Any) -> Transformer:
        vocab, layers = self.config["vocab_size"], range(self.config["num_hidden_layers"])
        stack = HyperStack(
            [self.block(f"model.layers.{index}", index) for index in layers],
            project_in=Repeated((self.config["hc_count"] * self.width,)),
            output_norm=self.connection("model.hyper_connection_mixer", writes=False),
        )
        return Transformer(
            Embedding("model.embed_tokens", vocab, self.width),
            stack,
            head=output_head(self.config, optional, vocab, self.width),
            trained_positions=self.config["max_position_embeddings"],
        )

    def block(self, at: str, index: int, **options: Any) -> Block:
        return HyperBlock(
            (self.connection(f"{at}.attn_hyper_connection"), self.mixer(at, index)),
            (self.connection(f"{at}.mlp_hyper_connection"), self.feed_forward(f"{at}.mlp", index)),
            self.ngrams(f"{at}.ple", index),
        )

    def connection(self, at: str, *, writes: bool = True) -> Connection:
        streams, rank = self.config["hc_count"], self.config["hc_lowrank"]
        width = streams * self.width
        return Connection(
            streams,
            self.norm(f"{at}.hc_norm", width),
            Linear([(f"{at}.input_mix_weight_down", rank)], width, bias=False),
            Linear([(f"{at}.input_mix_weight_up", width)], rank, bias=False),
            Linear([(f"{at}.block_inject_weight", streams)], width, bias=False) if writes else None,
        )

    def mixer(self, at: str, index: int) -> Mixer:
        usual = LINEAR if (index + 1) % self.config["full_attention_interval"] else _INDEXED
        if layer_type(self.config, index, usual, (_INDEXED, FULL, LINEAR)) == LINEAR:
            return self.delta_net(f"{at}.linear_attn", self.config["output_gate_type"] or self.config["hidden_act"])
        attention = self.attention(f"{at}.self_attn", index, gated=True)
        return IndexedAttention(attention, self.indexer(f"{at}.self_attn.indexer", index))

    def indexer(self, at: str, index: int) -> Indexer:
        config, rotary = self.config, on_three_axes(self.rotary(index), self.config, [11, 11, 10])
        size, tokens, group = (config[f"indexer_{name}"] for name in ("head_dim", "budget", "compress_ratio"))
        if config["indexer_kv_heads"] != 1 or tokens % group or 2 * len(rotary.frequencies) > size:
            raise ValueError(
                "the indexer needs indexer_kv_heads of 1, an indexer_budget that indexer_compress_ratio divides, and "
                "an indexer_head_dim that holds the rotated part of a head"
            )
        return Indexer(
            Linear([(f"{at}.index_qk_proj", (config["indexer_n_heads"] + 1) * size)], self.width, bias=False),
            (self.norm(f"{at}.q_layernorm", size), self.norm(f"{at}.k_layernorm", size)),
            rotary,
            Budget(tokens // group, group),
        )

    def ngrams(self, at: str, index: int) -> NgramEmbedding | None:
        return None


MULTIMODAL = Multimodal(
    lambda config: text_config(config, "qwen4_text", tied=False), qwen3_vl.vision(is_deep=False, out_hidden_size=2048)
)

DEFAULTS = {
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 256,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 16,
    "num_key_value_heads": 2,
    "output_gate_type": "",
    "partial_rotary_factor": 1.0,
}

ARCHITECTURE = qwen3_5.ARCHITECTURE.descendant(Qwen4.build, DEFAULTS)
