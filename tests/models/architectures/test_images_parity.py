"""Each family's image encoder, and what its decoder makes of the vectors, against transformers."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers
from support import toys
from support.checkpoints import assert_same_weights, edit_json, edit_tensors
from support.images import SEEING, joined, prompt, seeing, their_inputs, their_logprobs
from support.oracle import IMAGE, architectures, random_multimodal

from jaxgen import decode, load_model, save_model
from jaxgen.models._architectures import MULTIMODAL

ROWS = [([5, 6, 7],), ([4], 0, [8, 9]), (1, [9, 10, 11, 4, 5, 6, 7, 8], 2, [12, 13])]
TARGETS = [[5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15, 16]]
NO_IMAGE = {"suppress_tokens": [IMAGE], "max_new_tokens": 6}
QUICK = "gemma3", "gemma4", "idefics3", "qwen3_vl", "qwen4_moe"


def batch(name):
    prompts = [prompt(name, *row) for row in ROWS]
    arrays = joined([image for _, images in prompts for image in images])
    return prompts, {**toys.padded([ids for ids, _ in prompts]), "images": arrays}


def assert_same_scores(ours, theirs):
    prompts, inputs = batch(theirs.config.model_type)
    scores = decode.score(ours, targets=TARGETS, **inputs).logprobs
    for row, (ids, images), new in zip(scores, prompts, TARGETS, strict=True):
        np.testing.assert_allclose(row, their_logprobs(theirs, ids, images, new)[-len(new) :], rtol=1e-4, atol=1e-4)


def test_every_family_with_an_encoder_is_tested():
    assert set(SEEING) == {name for name, family in MULTIMODAL.items() if family.vision}


@pytest.mark.filterwarnings("error:loading the checkpoint without")
@architectures(*QUICK, among=SEEING)
def test_a_padded_batch_with_no_image_one_and_two_scores_alike_and_is_saved_whole(name, tmp_path):
    assert_same_scores((pair := seeing(name)).ours, pair.theirs)
    save_model(pair.ours, tmp_path)
    assert_same_weights(load_model(tmp_path, vision=True), pair.ours)
    options = {"attn_implementation": "eager", "output_loading_info": True}
    again, report = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, **options)
    assert not any(report.values())
    assert_same_scores(pair.ours, again)


@pytest.mark.parametrize("beams", [1, pytest.param(3, marks=pytest.mark.slow)])
@architectures("gemma4", "qwen4_moe", among=SEEING)
def test_tokens(name, beams):
    pair, (prompts, inputs), settings = seeing(name), batch(name), {**NO_IMAGE, "num_beams": beams}
    ours = decode.generate(pair.ours, **inputs, generation_config=settings)
    for (tokens,), (ids, images) in zip(ours.tolist(), prompts, strict=True):
        assert (
            tokens == pair.theirs.generate(**their_inputs(pair.theirs, ids, images), **settings)[0, len(ids) :].tolist()
        )


@architectures("qwen3_vl", among=SEEING)
def test_under_jit_a_text_scores_by_itself_and_images_that_do_not_fit_give_nan(name):
    pair, (prompts, inputs) = seeing(name), batch(name)
    score = jax.jit(lambda model, inputs: decode.score(model, **inputs).logprobs)
    for row, (ids, images) in zip(score(pair.ours, inputs), prompts, strict=True):
        expected = their_logprobs(pair.theirs, ids, images, [])
        np.testing.assert_allclose(row[-len(expected) :], expected, rtol=1e-4, atol=1e-4)
    inputs["input_ids"][1, -3] = 5
    assert np.isnan(score(pair.ours, inputs)[:, -1]).all()


CHANGES = {
    "gemma3": {"hidden_act": "gelu", "layer_norm_eps": 0.1, "vision_use_head": False},
    "idefics3": {"hidden_act": "relu", "layer_norm_eps": 0.1, "image_size": 28},
    "gemma4": {
        "hidden_activation": "silu",
        "rms_norm_eps": 0.1,
        "use_clipped_linears": False,
        "standardize": False,
        "rope_parameters": {"rope_type": "axial", "rope_theta": 3.0},
    },
    "qwen3_vl": {
        "hidden_act": "relu",
        "deepstack_visual_indexes": [1],
        "num_position_embeddings": 9,
        "rope_parameters": {"rope_type": "axial", "rope_theta": 3.0},
    },
}


@architectures("idefics3", among=CHANGES)
def test_the_fields_of_an_encoders_config_are_honoured(name, tmp_path):
    (theirs := random_multimodal(name, **CHANGES[name])).save_pretrained(tmp_path, save_original_format=False)
    assert_same_scores(load_model(tmp_path, vision=True), theirs)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_vl", {"rope_parameters": {"rope_type": "yarn"}}, "needs axial RoPE"),
        ("qwen3_vl", {"deepstack_visual_indexes": [7]}, "deepstack_visual_indexes"),
        ("qwen3_vl", {"patch_size": [4, 4]}, "patch_size in config.json must be a whole number"),
        ("gemma3", {"num_hidden_layers": 1}, "for which config.json leaves no place"),
        ("gemma3", {"hidden_act": "mish"}, "the activation 'mish'"),
    ],
)
def test_or_refused(name, changes, message, tmp_path):
    seeing(name).theirs.save_pretrained(tmp_path)
    tower = json.loads((tmp_path / "config.json").read_text())["vision_config"]
    edit_json(tmp_path / "config.json", vision_config=tower | changes)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path, vision=True)
    assert load_model(tmp_path).image_token_id is None


def test_experts_whose_axes_are_swapped_as_in_the_published_checkpoints(tmp_path):
    save_model(ours := seeing("qwen3_vl_moe").ours, tmp_path)
    edit_tensors(
        tmp_path, lambda held: {n: x.swapaxes(1, 2).copy() if ".experts." in n else x for n, x in held.items()}
    )
    assert_same_weights(load_model(tmp_path, vision=True), ours)


def test_the_hash_of_ngrams_at_the_published_sizes():
    from transformers.models.qwen4_moe import modeling_qwen4_moe as reference

    from jaxgen.models._architectures import qwen4_moe

    settings = {"ple_layer_ids": [1, 3], "eos_token_id": 7, "vocab_size": 248320, "num_hidden_layers": 4}
    with torch.device("meta"):
        theirs = reference.Qwen4MoeTextNGramEmbedding(config := transformers.Qwen4MoeTextConfig(**settings), 16, 2, 1)
    theirs.ngram_embedding = torch.nn.Identity()
    theirs.ngram_embedding.weight = torch.zeros(())
    theirs.layer_multipliers = reference._build_layer_multipliers(config.vocab_size, 3, 1, config.seed)
    theirs.ngram_heads_vocab_sizes = torch.tensor(theirs.head_vocab_sizes)
    theirs.ngram_heads_offsets = torch.tensor(theirs.head_offsets)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(1, 200))
    tokens[0, [5, 9, 10]] = 7
    hashed = qwen4_moe._hashes(qwen4_moe.ARCHITECTURE.defaults | settings)[2]
    rows = jax.jit(hashed)(np.pad(tokens, ((0, 0), (2, 0)), constant_values=7))
    np.testing.assert_array_equal(rows.reshape(1, -1), theirs(torch.tensor(tokens), None))
