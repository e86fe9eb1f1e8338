"""What is compared with other engines: random prompts, no early stop, and 64 new tokens."""

import dataclasses

import numpy as np

NEW_TOKENS = 64
TOP_P = 0.9
BEAMS = 4

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
T5 = "google-t5/t5-small"
LLAMA_8B = "llama-3-8b"
QWEN3_SMALL = "qwen3-0.6b"
THIN = "thin"

CONFIGS = {
    GPT2: {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257},
    SMOLLM2: {
        "model_type": "llama",
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_hidden_layers": 30,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "vocab_size": 49152,
    },
    T5: {
        "model_type": "t5",
        "d_ff": 2048,
        "d_kv": 64,
        "d_model": 512,
        "decoder_start_token_id": 0,
        "num_heads": 8,
        "num_layers": 6,
        "vocab_size": 32128,
    },
    THIN: {
        "model_type": "llama",
        "head_dim": 4,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "vocab_size": 64,
    },
    QWEN3_SMALL: {
        "model_type": "qwen3",
        "head_dim": 128,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_hidden_layers": 28,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "vocab_size": 151936,
    },
    LLAMA_8B: {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "max_position_embeddings": 8192,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "rope_theta": 500000.0,
        "vocab_size": 128256,
    },
}
"""The models' shapes, for runs with random weights."""


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    model: str
    method: str  # greedy, top-p, beam or score
    batch: int
    length: int

    @property
    def tokens(self) -> int:
        """What a run is credited with: new tokens, those of the best beam, or tokens scored."""
        return self.batch * (self.length - 1 if self.method == "score" else NEW_TOKENS)

    @property
    def ids(self) -> np.ndarray:
        return random_ids(self.batch, self.length)


def random_ids(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(100, 30000, (batch, length))


WORKLOADS = [
    Workload("GPT-2 greedy", GPT2, "greedy", 1, 32),
    Workload("GPT-2 top-p", GPT2, "top-p", 16, 32),
    Workload("GPT-2 beam 4", GPT2, "beam", 1, 32),
    Workload("GPT-2 beam 4, long prompt", GPT2, "beam", 1, 512),
    Workload("GPT-2 scoring", GPT2, "score", 8, 128),
    Workload("SmolLM2-135M greedy", SMOLLM2, "greedy", 1, 32),
    Workload("SmolLM2-135M top-p", SMOLLM2, "top-p", 16, 32),
    Workload("T5-small beam 4", T5, "beam", 8, 64),
]

LARGE_WORKLOADS = [
    Workload("Llama-3-8B greedy", LLAMA_8B, "greedy", 1, 32),
    Workload("Llama-3-8B top-p", LLAMA_8B, "top-p", 16, 32),
    Workload("Llama-3-8B beam 4", LLAMA_8B, "beam", 1, 32),
]
