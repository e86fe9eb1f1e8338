"""One file per architecture, each saying how its checkpoints arrange the shared layers."""

from jaxgen.models._architectures import (
    bart,
    gemma2,
    gemma3,
    gpt2,
    gpt_neox,
    llama,
    m2m_100,
    marian,
    mbart,
    mistral,
    mixtral,
    olmo2,
    opt,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
    t5,
    whisper,
)

ARCHITECTURES = {
    "bart": bart.ARCHITECTURE,
    "gemma2": gemma2.ARCHITECTURE,
    "gemma3_text": gemma3.ARCHITECTURE,
    "gpt2": gpt2.ARCHITECTURE,
    "gpt_neox": gpt_neox.ARCHITECTURE,
    "llama": llama.ARCHITECTURE,
    "m2m_100": m2m_100.ARCHITECTURE,
    "marian": marian.ARCHITECTURE,
    "mbart": mbart.ARCHITECTURE,
    "ministral": mistral.ARCHITECTURE,
    "mistral": mistral.ARCHITECTURE,
    "mixtral": mixtral.ARCHITECTURE,
    "olmo2": olmo2.ARCHITECTURE,
    "opt": opt.ARCHITECTURE,
    "phi3": phi3.ARCHITECTURE,
    "qwen2": qwen2.ARCHITECTURE,
    "qwen3": qwen3.ARCHITECTURE,
    "qwen3_5_text": qwen3_5.ARCHITECTURE,
    "qwen3_moe": qwen3_moe.ARCHITECTURE,
    "smollm3": smollm3.ARCHITECTURE,
    "t5": t5.ARCHITECTURE,
    "whisper": whisper.ARCHITECTURE,
}
"""By the `model_type` of `config.json`."""

MULTIMODAL = {"gemma3": gemma3.from_multimodal, "qwen3_5": qwen3_5.from_multimodal}
"""The checkpoints of which only the text model is loaded, each with a function that gives that model's config."""
