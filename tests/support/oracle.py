"""transformers on PyTorch, run live on tiny random checkpoints."""

import atexit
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

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 2, "decoder_start_token_id": 0}

TINY = {
    "gpt2": ("gpt2", {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 60, "tie_word_embeddings": False}),
    "llama": ("llama", _LLAMA),
    "t5": ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
}
"""Each entry is a `model_type` and what its config sets."""


@dataclasses.dataclass(frozen=True)
class Pair:
    """One checkpoint, loaded by both libraries."""

    ours: object
    theirs: object
    folder: Path


def random_reference(model_type, settings, seed=0):
    """A transformers model with weights large enough that its outputs vary and its end token occurs."""
    ids = {"vocab_size": VOCAB, "eos_token_id": EOS, "pad_token_id": 0, "bos_token_id": 1}
    config = transformers.AutoConfig.for_model(model_type, **{**ids, **settings})
    model = _auto_class(config).from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                is_scale = weight.ndim == 1 and name.endswith(".weight")
                weight.copy_(torch.randn(weight.shape, generator=generator) * 0.25 + is_scale)
    return model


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
