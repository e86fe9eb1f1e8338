"""The architectures that have layers of their own, beside transformers. Each function returns rows of a table."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import jaxgen
from benchmarks.engines import CORES
from benchmarks.features import CHAT, speedup
from benchmarks.report import Row
from benchmarks.workloads import NEW_TOKENS, random_ids
from jaxgen import decode
from jaxgen.models._checkpoints.random import random_model

PYTHIA, WHISPER = "EleutherAI/pythia-70m", "openai/whisper-tiny"

_SMALL = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 8,
    "head_dim": 64,
    "vocab_size": 32000,
}
_EXPERTS = {**_SMALL, "model_type": "qwen3_moe", "moe_intermediate_size": 256, "num_experts_per_tok": 2}
_HYBRID = {**_SMALL, "model_type": "qwen3_5_text", "linear_num_key_heads": 4, "linear_num_value_heads": 8}
_LATENT = {
    **_SMALL,
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 8,
    "kv_lora_rank": 128,
    "num_key_value_heads": 8,
    "q_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
}
_MAMBA = {
    **_SMALL,
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M-M-M-M-M-M*M-",
    "mamba_num_heads": 16,
    "n_groups": 2,
    "num_hidden_layers": 16,
}
_GPT_OSS = {**_SMALL, "model_type": "gpt_oss", "intermediate_size": 512, "num_local_experts": 16}


def _theirs(checkpoint: str, loader: Any = transformers.AutoModelForCausalLM) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(CORES)
    torch.set_grad_enabled(False)
    model = loader.from_pretrained(checkpoint, dtype=torch.float32)
    # Every run makes the same number of tokens.
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=model.generation_config.decoder_start_token_id
    )
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def _lead(theirs: Callable[[], list[int]], ours: Callable[[], list[int]]) -> float:
    if theirs() != ours():
        raise RuntimeError("the two libraries made different tokens")
    return speedup(theirs, ours)


def _greedy(model: decode.Model, ids: np.ndarray, new: int = NEW_TOKENS) -> Callable[[], list[int]]:
    return lambda: decode.generate(model, ids, max_new_tokens=new, eos_token_id=()).tolist()[0][0]


def _greedy_lead(checkpoint: str, length: int, new: int = NEW_TOKENS) -> float:
    theirs, ids = _theirs(checkpoint), random_ids(1, length)
    prompt = torch.tensor(ids, device=theirs.device)

    def generate() -> list[int]:
        return theirs.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new)[0, length:].tolist()

    return _lead(generate, _greedy(jaxgen.load_model(checkpoint), ids, new))


def _random_greedy_lead(config: dict[str, Any], length: int, new: int = NEW_TOKENS) -> float:
    with tempfile.TemporaryDirectory() as folder:
        jaxgen.save_model(random_model(config), folder)
        return _greedy_lead(folder, length, new)


def pythia() -> list[Row]:
    return [Row("Pythia-70M against transformers; greedy, 1 prompt", _greedy_lead(PYTHIA, 32))]


def whisper() -> list[Row]:
    ours, theirs = jaxgen.load_model(WHISPER), _theirs(WHISPER, transformers.AutoModelForSpeechSeq2Seq)
    sound = np.random.default_rng(0).normal(0, 0.3, (1, 80, 3000)).astype(np.float32)
    features = torch.tensor(sound, device=theirs.device)

    def their_search() -> list[int]:
        # The general method: Whisper's own would also detect the language, which takes another pass.
        ids = transformers.GenerationMixin.generate(theirs, features, num_beams=4, max_new_tokens=NEW_TOKENS)
        return ids[0, 1:].tolist()

    def our_search() -> list[int]:
        out = decode.generate(ours, source=sound, strategy=decode.Beam(4), max_new_tokens=NEW_TOKENS, eos_token_id=())
        return out.tolist()[0][0]

    return [Row("Whisper-tiny against transformers; 4 beams, 1 sound", _lead(their_search, our_search))]


def experts() -> list[Row]:
    lead = _random_greedy_lead({**_EXPERTS, "num_experts": 32}, 32)
    few, many = (_greedy(random_model({**_EXPERTS, "num_experts": count}), random_ids(1, 1)) for count in (8, 64))
    return [
        Row("2 of 32 experts against transformers; greedy, 1 prompt, random weights", lead),
        Row("Steps with 2 of 64 experts against 2 of 8", speedup(few, many)),
    ]


def recurrent() -> list[Row]:
    lead = _random_greedy_lead(_HYBRID, 1024, 1)
    return [Row("Reading 1,024 tokens through Gated DeltaNet against transformers; random weights", lead)]


def bridge() -> list[Row]:
    own, bridged = jaxgen.load_model(CHAT), jaxgen.load_model(CHAT, bridge=True)
    return [
        Row(
            f"Bridged SmolLM2-135M against the built-in one; {what}", _lead(*(_greedy(x, *job) for x in (own, bridged)))
        )
        for what, job in (("greedy, 1 prompt", [random_ids(1, 32)]), ("a 512-token prompt", [random_ids(1, 512), 1]))
    ]


def families() -> list[Row]:
    shapes = {"Latent attention": _LATENT, "Mamba-2": _MAMBA, "gpt-oss with 4 of 16 experts": _GPT_OSS}
    return [
        Row(f"{name} against transformers; greedy, 1 prompt, random weights", _random_greedy_lead(config, 32))
        for name, config in shapes.items()
    ]
