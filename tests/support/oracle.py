"""transformers on PyTorch, run live on tiny random checkpoints."""

import atexit
import copy
import dataclasses
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import jaxgen
from benchmarks.tiny import TINY
from support.grids import grid
from support.toys import EOS, VOCAB, padded

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# Test workers already fill the cores, and PyTorch's threads spin while they wait for each other.
torch.set_num_threads(1)

BASIC = ("gpt2", "llama", "t5", "mistral", "qwen2", "qwen3", "opt", "bart", "marian")
LEARNED_BUFFERS = ("e_score_correction_bias", "layer_scalar", "std_bias", "std_scale")


def architectures(*quick, among=TINY):
    """Runs a test for each `name`: for these in every run, and for the others among the slow tests."""
    return pytest.mark.parametrize("name", grid(among, [name for name in quick if name in among]))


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
    return randomized(
        _auto_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager").eval(), seed
    )


def randomized(model, seed=0):
    """A transformers model with weights large enough that its outputs vary and its end token occurs."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                is_scale = weight.ndim == 1 and name.endswith((".weight", "scale"))
                weight.copy_(torch.randn(weight.shape, generator=generator) * 0.25 + is_scale)
        for name, buffer in model.named_buffers():
            if name.endswith(LEARNED_BUFFERS):
                buffer.copy_(torch.randn(buffer.shape, generator=generator) * 0.25 + name.endswith(("scalar", "scale")))
            elif name.endswith(("put_min", "put_max")):
                buffer.copy_((1 + torch.rand((), generator=generator)) * (1 if name.endswith("max") else -1))
        if (bias := getattr(model, "final_logits_bias", None)) is not None:
            bias.copy_(torch.randn(bias.shape, generator=generator) * 0.25)
            _keep_from_repeating(model)
        if model.config.model_type == "t5":
            _scale_queries(model)
    return model


def _scale_queries(model):
    """T5 keeps attention's 1/sqrt(d) in its weights. Without it, PyTorch's own kernels disagree by our tolerances."""
    for name, weight in model.named_parameters():
        if name.endswith("Attention.q.weight"):
            weight *= model.config.d_kv**-0.5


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


_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}
_SIGLIP = {**_TOWER, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24}
_QWEN = {**_TOWER, "depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_GEMMA4 = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
TOWERS = {
    **dict.fromkeys(("gemma3", "idefics3", "smolvlm"), _SIGLIP),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"), _QWEN),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QWEN | {"deepstack_visual_indexes": [1, 0]}),
    "mistral3": {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16},
    "gemma4": {**_TOWER, **_GEMMA4, "position_embedding_size": 12, "use_clipped_linears": True, "standardize": True},
    "gemma4_unified": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8},
}
"""The image encoder of each multimodal family."""

IMAGE = VOCAB - 1
_MROPE = {"head_dim": 12, "rope_parameters": {"rope_theta": 300.0, "mrope_section": [3, 2, 1]}}
_TEXT_MODELS = {
    "mistral3": TINY["ministral3"],
    "idefics3": TINY["llama"],
    "smolvlm": TINY["llama"],
    "gemma4": ("gemma4_text", TINY["gemma4"][1] | {"use_bidirectional_attention": "vision"}),
    "qwen3_vl": ("qwen3_vl_text", TINY["llama"][1] | _MROPE),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", TINY["llama"][1] | _MROPE | {"num_experts": 6, "moe_intermediate_size": 12}),
}


def random_multimodal(name, tied=False, **changes):
    """`changes` are to the encoder's config."""
    text = config_json(*_TEXT_MODELS.get(name) or TINY[name]) | {"tie_word_embeddings": tied}
    token = {"image_token_index" if name in ("gemma3", "mistral3") else "image_token_id": IMAGE}
    parts = {"text_config": text, "vision_config": copy.deepcopy(TOWERS[name] | changes)}
    config = transformers.AutoConfig.for_model(name, **parts, **token, tie_word_embeddings=tied, mm_tokens_per_image=9)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return randomized(transformers.AutoModelForImageTextToText.from_config(config, **options).eval())


def load_pair(name):
    config = transformers.AutoConfig.from_pretrained(name)
    theirs = _auto_class(config).from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
    return Pair(jaxgen.load_model(name), theirs, Path(name))


def _auto_class(config):
    if _listens(config):
        return transformers.AutoModelForSpeechSeq2Seq
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _listens(config):
    return hasattr(config, "num_mel_bins")


def inputs(theirs, rows, **padding):
    """Our arguments for these rows of ids, padded if `padding` says how. For Whisper each row seeds a spectrogram."""
    if _listens(config := theirs.config):
        shape = config.num_mel_bins, 2 * config.max_source_positions
        return {"source": np.stack([np.random.default_rng(row).standard_normal(shape, np.float32) for row in rows])}
    return padded(rows, **padding) if padding else {"input_ids": rows}


def their_inputs(theirs, row):
    given = inputs(theirs, [row], side="left")
    return {"input_features" if name == "source" else name: torch.tensor(value) for name, value in given.items()}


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
    forced = {} if decoder_input_ids is None else {"decoder_input_ids": torch.tensor([decoder_input_ids])}
    outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    # The general method: Whisper's own also chooses a language and cuts a sound into windows.
    out = transformers.GenerationMixin.generate(theirs, **their_inputs(theirs, prompt), **forced, **outputs, **settings)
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
        fed = torch.tensor([[theirs.config.decoder_start_token_id, *target[:-1]]])
        return theirs(**their_inputs(theirs, prompt), decoder_input_ids=fed).logits[0].float().numpy()
    return theirs(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1].float().numpy()


def assert_same_logits(ours, theirs, prompts, targets, atol=1e-4):
    """Scoring a ragged batch gives each row the logits that transformers gives it alone."""
    logits = np.asarray(
        jaxgen.decode.score(ours, **inputs(theirs, prompts), targets=targets, return_logits="raw").logits
    )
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
