"""Every architecture against transformers, on tiny random checkpoints. A new one needs only its line in `TINY`."""

import collections
import json

import jax
import numpy as np
import pytest
from support.checkpoints import assert_same_weights, edit_json, edit_tensors
from support.oracle import (
    TINY,
    architectures,
    assert_matches,
    assert_same_logits,
    inputs,
    load_pair,
    random_reference,
    tiny,
)
from support.toys import EOS, VOCAB, assert_same

from jaxgen import decode, load_model
from jaxgen.models._architectures import ARCHITECTURES

_rng = np.random.default_rng(0)
PROMPTS = [_rng.integers(1, VOCAB, length).tolist() for length in (1, 4, 9, 14)]
TARGETS = [_rng.integers(1, VOCAB, length).tolist() for length in (15, 8, 1, 12)]
STEPS = 12

LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}
# With this base and this trained length, the four frequencies of a head fall in all three of llama3's bands.
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 300.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
LEFT_OUT = object()


def in_old_spelling(rope, type_key="rope_type"):
    scaling = {type_key if key == "rope_type" else key: value for key, value in rope.items() if key != "rope_theta"}
    return {"rope_parameters": LEFT_OUT, "rope_theta": rope["rope_theta"], "rope_scaling": scaling or None}


VARIANTS = {
    "gpt2 tied": ("gpt2", {"tie_word_embeddings": True, "n_inner": 40, "activation_function": "gelu"}),
    "gpt2 scaled by layer": ("gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    "llama tied, one key head": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1, "head_dim": 12}),
    "llama with biases": ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "llama linear rope": ("llama", {"rope_parameters": LINEAR}),
    "llama llama3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "llama default rope, old spelling": ("llama", {}, in_old_spelling({"rope_theta": 300.0})),
    "llama linear rope, old spelling": ("llama", {}, in_old_spelling(LINEAR, "type")),
    "llama llama3 rope, old spelling": ("llama", {}, in_old_spelling(LLAMA3)),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "mistral with layer types": ("ministral", {}, {"model_type": "mistral"}),
    "qwen2 window, old spelling": ("qwen2", {}, {"layer_types": LEFT_OUT}),
    "qwen2 window unused": ("qwen2", {}, {"layer_types": LEFT_OUT, "use_sliding_window": False}),
    "gemma2 tied, uncapped": (
        "gemma2",
        {"tie_word_embeddings": True, "attn_logit_softcapping": None, "final_logit_softcapping": None},
    ),
    "gemma3 scaled, old spelling": (
        "gemma3",
        {},
        {**in_old_spelling(LINEAR), "rope_local_base_freq": 50.0, "layer_types": LEFT_OUT, "sliding_window_pattern": 2},
    ),
    "gpt_neox in series, old spelling": (
        "gpt_neox",
        {"use_parallel_residual": False},
        {"rope_parameters": LEFT_OUT, "rotary_emb_base": 30},
    ),
    "qwen3_moe normalised": ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [1]}),
    "deepseek with biases, not interleaved": (
        "deepseek_v3",
        {"attention_bias": True, "rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2},
    ),
    "opt 125m": ("opt", {"tie_word_embeddings": True}),
    "opt 350m": ("opt", {"tie_word_embeddings": True, "do_layer_norm_before": False, "word_embed_proj_dim": 16}),
    "opt bare": ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    "t5 v1.0": ("t5", {"feed_forward_proj": "relu", "tie_word_embeddings": True, "num_decoder_layers": 1}),
    "t5 far offsets": ("t5", {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}),
    "bart untied": ("bart", {"tie_word_embeddings": False, "scale_embedding": True}),
    "marian separate vocabularies": ("marian", {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 30}),
}
"""An entry of `TINY`, what its config changes, and what is then rewritten in the saved `config.json`."""


def commonest_tokens(generation):
    """By the number of results that hold them. As end tokens they occur, whatever a random model likes to say."""
    counts = collections.Counter(token for results in generation.tolist() for row in results for token in set(row))
    return [token for token, _ in counts.most_common()]


def test_every_architecture_is_in_the_suite():
    assert {model_type for model_type, _ in TINY.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", TINY)
def test_logits(name):
    assert_same_logits(tiny(name).ours, tiny(name).theirs, PROMPTS, TARGETS)


@pytest.mark.parametrize("beams", [1, 3], ids=["greedy", "beam"])
@architectures("gpt2", "mistral", "qwen3", "opt", "t5", "bart")
def test_tokens_and_scores_in_padded_batches(name, beams):
    ours, theirs = tiny(name).ours, tiny(name).theirs
    search = {"num_beams": beams, "num_return_sequences": beams}
    strategy = decode.Beam(**search) if beams > 1 else decode.Greedy()
    left, right = inputs(theirs, PROMPTS, side="left"), inputs(theirs, PROMPTS, side="right", filler=999)

    def checked(end):
        ending = {"max_new_tokens": STEPS, "eos_token_id": end}
        out = decode.generate(ours, **left, strategy=strategy, **ending)
        assert_matches(out, theirs, PROMPTS, **search, **ending)
        assert_same(decode.generate(ours, **right, strategy=strategy, **ending), out)
        return out

    tokens = commonest_tokens(checked(EOS))
    assert len(tokens) >= 5
    lengths = np.array([checked(end).lengths for end in tokens[:2]])
    assert len(np.unique(lengths[lengths < STEPS])) >= 2


@pytest.mark.parametrize("name", ["gemma2", "qwen3_moe", "qwen3_5", "gemma4", "nemotron_h"])
def test_beams_through_layers_that_the_basic_ones_lack(name):
    search = {"num_beams": 3, "num_return_sequences": 3}
    out = decode.generate(tiny(name).ours, PROMPTS, strategy=decode.Beam(**search), max_new_tokens=STEPS)
    assert_matches(out, tiny(name).theirs, PROMPTS, **search, max_new_tokens=STEPS)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("deepseek_v3", "model.layers.{}.eh_proj.weight"), ("gemma4", "model.layers.{}.self_attn.k_proj.weight")],
)
def test_the_spare_tensors_of_published_checkpoints_are_left_out_and_no_others(name, tensor, tmp_path):
    tiny(name).theirs.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {tensor.format(2): np.ones(2)})
    assert_same_weights(load_model(tmp_path), tiny(name).ours)
    edit_tensors(tmp_path, lambda tensors: tensors | {tensor.format(4): np.ones(2)})
    with pytest.raises(ValueError, match="leaves no place"):
        load_model(tmp_path)


@pytest.mark.parametrize("endless", [float("inf"), 1e308])
def test_mamba_takes_no_limit_on_its_time_step_as_published_configs_write_that(endless, tmp_path):
    tiny("nemotron_h").theirs.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", time_step_limit=[0.0, endless])
    assert_same_weights(load_model(tmp_path), tiny("nemotron_h").ours)


def test_mamba_carries_its_state_from_chunk_to_chunk():
    assert_same_logits(tiny("nemotron_h").ours, tiny("nemotron_h").theirs, [PROMPTS[3] * 11], TARGETS[:1])


def test_a_latent_cache_holds_the_latent_and_not_the_heads():
    cache = jax.eval_shape(lambda model: model.init_cache(1, 100), tiny("deepseek_v3").ours)
    assert sum(leaf.size for leaf in jax.tree.leaves(cache) if leaf.ndim > 1) == 2 * 100 * (16 + 4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_of_variant(variant, tmp_path):
    base, changes, *rewrites = VARIANTS[variant]
    model_type, settings = TINY[base]
    random_reference(model_type, {**settings, **changes}).save_pretrained(tmp_path)
    for rewrite in rewrites:
        config = json.loads((path := tmp_path / "config.json").read_text()) | rewrite
        path.write_text(json.dumps({key: value for key, value in config.items() if value is not LEFT_OUT}))
    pair = load_pair(tmp_path)
    assert_same_logits(pair.ours, pair.theirs, PROMPTS, TARGETS)
