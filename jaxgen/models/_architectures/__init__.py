"""One file per architecture, each saying how its checkpoints arrange the shared layers."""

from jaxgen.models._architectures import bart, gpt2, llama, marian, mistral, opt, qwen2, qwen3, t5

ARCHITECTURES = {
    "bart": bart.ARCHITECTURE,
    "gpt2": gpt2.ARCHITECTURE,
    "llama": llama.ARCHITECTURE,
    "marian": marian.ARCHITECTURE,
    "ministral": mistral.ARCHITECTURE,
    "mistral": mistral.ARCHITECTURE,
    "opt": opt.ARCHITECTURE,
    "qwen2": qwen2.ARCHITECTURE,
    "qwen3": qwen3.ARCHITECTURE,
    "t5": t5.ARCHITECTURE,
}
"""By the `model_type` of `config.json`."""
