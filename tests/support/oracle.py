"""transformers on PyTorch, run live on tiny random checkpoints."""

import atexit
import copy
import dataclasses
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import jaxgen
from support.toys import EOS, VOCAB

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# Test workers already fill the cores, and PyTorch's threads spin while they wait for each other.
torch.set_num_threads(1)

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 2, "decoder_start_token_id": 0}
_OPT = {"hidden_size": 32, "ffn_dim": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
_BART = {
    "d_model": 32,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 40,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": 60,
    "decoder_start_token_id": 2,
    "forced_eos_token_id": None,
}

TINY = {
    "gpt2": ("gpt2", {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 60, "tie_word_embeddings": False}),
    "llama": ("llama", _LLAMA),
    "t5": ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": 4}),
    "ministral": (
        "ministral",
        {**_LLAMA, "head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen2": ("qwen2", {**_LLAMA, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 16}),
    "opt": ("opt", {**_OPT, "max_position_embeddings": 60, "tie_word_embeddings": False}),
    "bart": ("bart", _BART),
    "marian": ("marian", {**_BART, "activation_function": "swish", "scale_embedding": True}),
}
"""Each entry is a `model_type` and what its config sets."""


@dataclasses.dataclass(frozen=True)
class Pair:
    """One checkpoint, loaded by both libraries."""

    ours: object
    theirs: object
    folder: Path


def config_json(model_type, settings):
    ids = {"vocab_size": VOCAB, "eos_token_id": EOS, "pad_token_id": 0, "bos_token_id": 1}
    return copy.deepcopy({"model_type": model_type, **ids, **settings})  # transformers edits nested settings.


def random_reference(model_type, settings, seed=0):
    return reference_of(transformers.AutoConfig.for_model(**config_json(model_type, settings)), seed)


def reference_of(config, seed=0):
    """A transformers model with weights large enough that its outputs vary and its end token occurs."""
    model = _auto_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                is_scale = weight.ndim == 1 and name.endswith(".weight")
                weight.copy_(torch.randn(weight.shape, generator=generator) * 0.25 + is_scale)
        if (bias := getattr(model, "final_logits_bias", None)) is not None:
            bias.copy_(torch.randn(bias.shape, generator=generator) * 0.25)
            _keep_from_repeating(model)
    return model


def _keep_from_repeating(model):
    """With norms last, biases and the source soon drown out the token, and a tied head then only echoes its input."""
    for name, weight in model.model.decoder.layers.named_parameters():
        if name.endswith(("bias", "out_proj.weight")):
            weight *= 0.3
        elif name.endswith("final_layer_norm.weight") and name.startswith("0."):
            weight[::2] *= -1


@functools.cache
def tiny(name):
    folder = Path(tempfile.mkdtemp(prefix=f"jaxgen-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    random_reference(*TINY[name]).save_pretrained(folder)
    return load_pair(folder)


def load_pair(name):
    config = transformers.AutoConfig.from_pretrained(name)
    theirs = _auto_class(config).from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
    return Pair(jaxgen.load_model(name), theirs, Path(name))


def _auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def prompts_for(theirs, rows):
    """Rows of ids as what the model reads."""
    return rows


@dataclasses.dataclass(frozen=True)
class Reference:
    """One result of transformers, up to its end token."""

    tokens: list
    score: float
    token_scores: np.ndarray
    logprobs: np.ndarray


@torch.no_grad()
def generate_alone(theirs, prompt, decoder_input_ids=None, **settings):
    """What transformers generates for one unpadded prompt, as a list of `Reference`."""
    ids = torch.tensor([prompt])
    forced = {} if decoder_input_ids is None else {"decoder_input_ids": torch.tensor([decoder_input_ids])}
    outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    out = theirs.generate(ids, attention_mask=torch.ones_like(ids), **forced, **outputs, **settings)
    start = len(decoder_input_ids or [0]) if theirs.config.is_encoder_decoder else len(prompt)
    ends = settings.get("eos_token_id", theirs.generation_config.eos_token_id)
    beams = getattr(out, "beam_indices", None)
    references = []
    for index, sequence in enumerate(out.sequences[:, start:].tolist()):
        length = next((at + 1 for at, token in enumerate(sequence) if token in np.ravel(ends)), len(sequence))
        path = [(at, index if beams is None else beams[index, at], token) for at, token in enumerate(sequence[:length])]
        processed = out.scores if beams is not None else [step.log_softmax(-1) for step in out.scores]
        token_scores = np.array([processed[at][beam, token].item() for at, beam, token in path])
        logprobs = np.array([out.logits[at][beam].log_softmax(-1)[token].item() for at, beam, token in path])
        score = token_scores.sum() if beams is None else out.sequences_scores[index].item()
        references.append(Reference(sequence[:length], score, token_scores, logprobs))
    return references


@torch.no_grad()
def logits_alone(theirs, prompt, target):
    """The logits that predict each token of the target, after one unpadded prompt or source."""
    if theirs.config.is_encoder_decoder:
        return theirs(torch.tensor([prompt]), labels=torch.tensor([target])).logits[0].float().numpy()
    return theirs(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1].float().numpy()


def assert_same_logits(ours, theirs, prompts, targets, atol=1e-4):
    """Scoring a ragged batch gives each row the logits that transformers gives it alone."""
    logits = np.asarray(jaxgen.decode.score(ours, prompts, targets, return_logits="raw").logits)
    for row, prompt, target in zip(logits, prompts, targets, strict=True):
        np.testing.assert_allclose(row[: len(target)], logits_alone(theirs, prompt, target), rtol=1e-4, atol=atol)


def assert_matches(generation, theirs, prompts, atol=1e-4, **settings):
    """Each row of a `Generation` has the tokens and scores that transformers gives that prompt alone."""
    for index, (prompt, tokens) in enumerate(zip(prompts, generation.tolist(), strict=True)):
        references = generate_alone(theirs, prompt, **settings)
        assert tokens == [reference.tokens for reference in references], f"prompt {index} with {settings}"
        for n, reference in enumerate(references):
            for field in ("token_scores", "logprobs"):
                ours = np.asarray(getattr(generation, field))[index, n, : len(reference.tokens)]
                np.testing.assert_allclose(ours, getattr(reference, field), rtol=1e-4, atol=atol, err_msg=field)
            np.testing.assert_allclose(np.asarray(generation.scores)[index, n], reference.score, rtol=1e-4, atol=atol)
