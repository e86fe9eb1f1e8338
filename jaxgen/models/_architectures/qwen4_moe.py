"""Qwen4 with Qwen3.5's experts, and with embeddings of n-grams before some blocks."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxgen.models._architectures import qwen3_5_moe, qwen4
from jaxgen.models._architectures.architecture import Config, Multimodal, text_config
from jaxgen.models._layers.basic import Embedding, Linear
from jaxgen.models._layers.convolutions import CausalConvolution
from jaxgen.models._layers.experts import Experts
from jaxgen.models._layers.ngrams import LARGEST_HASHED, NgramEmbedding, NgramHash


class Qwen4Moe(qwen4.Qwen4, qwen3_5_moe.Qwen35Moe):
    def feed_forward(self, at: str, index: int) -> Experts:  # type: ignore[override]
        return super().feed_forward(at, index, normalize=bool(self.config["norm_topk_prob"]))

    def ngrams(self, at: str, index: int) -> NgramEmbedding | None:
        config, width = self.config, self.config["hc_count"] * self.width
        if index + 1 not in config["ple_layer_ids"]:
            return None
        hashed = _hashes(config)[index]
        size, multiple = config["ple_embed_dim"] or self.width, config["make_ngram_vocab_size_divisible_by"]
        if size % len(hashed.sizes):
            raise ValueError(f"ple_embed_dim ({size}) must be a multiple of the {len(hashed.sizes)} heads of n-grams")
        rows = -(-sum(hashed.sizes) // multiple) * multiple
        key, query, convolution = (self.norm(f"{at}.norm_{name}", width) for name in ("key", "query", "conv"))
        return NgramEmbedding(
            hashed,
            Embedding(f"{at}.ple_embedding.ngram_embedding", rows, size // len(hashed.sizes)),
            Linear([(f"{at}.key_proj", width)], size, bias=False),
            Linear([(f"{at}.value_proj", self.width)], size, bias=False),
            (key, query, convolution),
            CausalConvolution(
                [(f"{at}.conv1d", width)], config["ple_conv_kernel_size"], 1, dilation=config["ngram_size"]
            ),
        )


def _hashes(config: Config) -> dict[int, NgramHash]:
    """The hash of each block with n-grams. The heads' sizes are consecutive primes, over all those blocks."""
    if not (numbers := config["ple_layer_ids"]):
        return {}
    if not all(number in range(1, config["num_hidden_layers"] + 1) for number in numbers):
        raise ValueError(f"ple_layer_ids must hold layers from 1 to num_hidden_layers, got {numbers}")
    length, vocab, end = config["ngram_size"], config["vocab_size"], config.get("eos_token_id")
    separator = next(iter(end), None) if isinstance(end, list) else end
    heads, primes = (length - 1) * config["heads_per_ngram"], _primes_from(config["ngram_vocab_size_base"])
    if not heads or separator is None:
        raise ValueError("ple_layer_ids needs an ngram_size of 2 or more, and an eos_token_id")
    hashes = {}
    for order, number in enumerate(sorted(set(numbers))):
        sizes = tuple(itertools.islice(primes, heads))
        if max(*sizes, vocab) >= LARGEST_HASHED or sum(sizes) >= 2**31:
            raise ValueError(f"ngram_vocab_size_base={config['ngram_vocab_size_base']} is too large to be supported")
        draws = itertools.islice(_splitmix64(config["seed"] + 10007 * order), 1, length + 1)
        multipliers = tuple(2 * (draw % max(1, (2**63 - 1) // vocab // 2)) + 1 for draw in draws)
        hashes[number - 1] = NgramHash(multipliers, sizes, separator)
    return hashes


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in itertools.count(max(start, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def _splitmix64(state: int) -> Iterator[int]:
    """The random generator of Steele, Lea and Flood (2014)."""
    while True:
        value = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            value = (value ^ value >> shift) * factor % 2**64
        yield value ^ value >> 31


def _constants(config: Config) -> dict[str, np.ndarray]:
    return {
        f"model.layers.{index}.ple.ple_embedding.{name}": np.array(values, np.int64)
        for index, hashed in _hashes(config).items()
        for name, values in (
            ("layer_multipliers", hashed.multipliers),
            ("ngram_heads_vocab_sizes", hashed.sizes),
            ("ngram_heads_offsets", hashed.offsets),
        )
    }


def _text_config(config: Config) -> Config:
    """The hashes depend on the text model's own end token, so that stays the first."""
    inner = text_config(config, "qwen4_moe_text", tied=False)
    own, others = config["text_config"].get("eos_token_id"), inner.get("eos_token_id", [])
    if own is None or own == others:
        return inner
    return {**inner, "eos_token_id": list(dict.fromkeys(np.hstack([own, others]).tolist()))}


MULTIMODAL = Multimodal(_text_config, qwen4.MULTIMODAL.vision)

ARCHITECTURE = qwen3_5_moe.ARCHITECTURE.descendant(
    Qwen4Moe.build,
    qwen4.DEFAULTS
    | {
        "heads_per_ngram": 8,
        "indexer_n_heads": 4,
        "make_ngram_vocab_size_divisible_by": 128,
        "ngram_size": 3,
        "ngram_vocab_size_base": 20_000_000,
        "norm_topk_prob": True,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "ple_conv_kernel_size": 4,
        "ple_embed_dim": None,
        "ple_layer_ids": [],
        "seed": 1234,
    },
    constants=_constants,
)
