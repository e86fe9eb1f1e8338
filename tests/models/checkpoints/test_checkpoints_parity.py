"""Checkpoints that pass between the two libraries: saved ones, old ones, and ones with tied weights."""

import json
import os
import shutil

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from support.checkpoints import WEIGHTS, assert_same_weights, edit_json, edit_tensors, tuned
from support.oracle import TINY, architectures, assert_same_logits, load_pair, random_reference, tiny

from jaxgen import load_model, save_model

PROMPTS, TARGETS = [[5, 6, 7, 8], [9]], [[10, 11, 12], [13, 14, 15, 16, 17]]


def copy_of(name, folder):
    return shutil.copytree(tiny(name).folder, folder, dirs_exist_ok=True)


def assert_nothing_is_missing_or_left_over(theirs, folder):
    _, report = type(theirs).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report


@architectures("gpt2", "llama", "t5", "marian", "gpt_neox", "whisper")
def test_tuned_weights_load_in_both_libraries(name, tmp_path):
    save_model(model := tuned(tiny(name).ours), tmp_path)
    again = load_pair(tmp_path)
    assert_same_weights(again.ours, model)
    assert again.ours.generation_config == model.generation_config
    assert_nothing_is_missing_or_left_over(again.theirs, tmp_path)
    assert_same_logits(model, again.theirs, PROMPTS, TARGETS)


def test_bfloat16_is_saved_as_bfloat16(tmp_path):
    save_model(load_model(tiny("llama").folder, dtype="bfloat16"), tmp_path)
    theirs = type(tiny("llama").theirs).from_pretrained(tmp_path)
    expected = {name: tensor.bfloat16() for name, tensor in tiny("llama").theirs.state_dict().items()}
    torch.testing.assert_close(dict(theirs.state_dict()), expected, rtol=0, atol=0)


def test_transformers_shards_are_read_and_then_replaced(tmp_path):
    tiny("llama").theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_weights(model := load_model(tmp_path), tiny("llama").ours)
    save_model(model := tuned(model), tmp_path)
    assert_same_logits(model, load_pair(tmp_path).theirs, PROMPTS, TARGETS)


def test_a_config_with_decimal_sizes_is_saved_so_that_transformers_reads_it(tmp_path):
    edit_json(copy_of("llama", tmp_path) / "config.json", hidden_size=32.0, rms_norm_eps=None)
    save_model(load_model(tmp_path), tmp_path)
    assert_nothing_is_missing_or_left_over(tiny("llama").theirs, tmp_path)


@pytest.mark.parametrize(("name", "tied"), [("t5", False), ("gpt2", True)], ids=["t5 v1.1", "said to be tied"])
def test_a_head_of_its_own_is_used_and_saved(name, tied, tmp_path):
    head = np.random.default_rng(0).normal(0, 0.25, (24, 32)).astype(np.float32)
    edit_tensors(copy_of(name, tmp_path), lambda tensors: tensors | {"lm_head.weight": head})
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": tied}
    config.pop("scale_decoder_outputs", None)  # The published T5 configs are older than this field.
    (tmp_path / "config.json").write_text(json.dumps(config))
    pair = load_pair(tmp_path)
    np.testing.assert_array_equal(pair.theirs.lm_head.weight.detach(), head)
    assert_same_logits(pair.ours, pair.theirs, PROMPTS, TARGETS)
    save_model(model := tuned(pair.ours), tmp_path)
    assert_same_logits(model, load_pair(tmp_path).theirs, PROMPTS, TARGETS)


@pytest.mark.parametrize("name", ["opt", "bart"])
def test_the_checkpoint_of_a_model_with_no_head(name, tmp_path):
    theirs = random_reference(name, {**TINY[name][1], "tie_word_embeddings": True})
    theirs.model.save_pretrained(tmp_path)
    assert not any(key.startswith("model.") for key in safetensors.torch.load_file(tmp_path / WEIGHTS))
    assert_same_logits(load_model(tmp_path), type(theirs).from_pretrained(tmp_path), PROMPTS, TARGETS)


def test_the_positions_that_a_marian_checkpoint_stores_are_used_and_saved_but_not_trained(tmp_path):
    table = np.random.default_rng(0).normal(0, 1, (60, 32)).astype(np.float32)
    tables = {f"model.{side}.embed_positions.weight": table for side in ("encoder", "decoder")}
    edit_tensors(copy_of("marian", tmp_path), lambda tensors: tensors | tables)
    pair = load_pair(tmp_path)
    np.testing.assert_array_equal(pair.theirs.model.encoder.embed_positions.weight.detach(), table)
    assert_same_logits(pair.ours, pair.theirs, PROMPTS, TARGETS)
    save_model(pair.ours, tmp_path)
    assert_same_weights(load_model(tmp_path), pair.ours)
    gradient = jax.grad(lambda positions: positions(np.arange(3)).sum())(pair.ours.decoder.positions)
    assert not jax.tree.leaves(gradient)[0].any()


def without_weights(name, folder):
    (copy_of(name, folder) / WEIGHTS).unlink()
    return folder / "pytorch_model.bin"


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
@pytest.mark.parametrize("name", ["opt", "marian"])
def test_pytorch_model_bin(name, zipped, tmp_path):
    torch.save(tiny(name).theirs.state_dict(), without_weights(name, tmp_path), _use_new_zipfile_serialization=zipped)
    assert_same_logits(load_model(tmp_path), tiny(name).theirs, PROMPTS, TARGETS)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sharded_pytorch_model_bin_in_half_precision(dtype, tmp_path):
    without_weights("opt", tmp_path)
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tiny("opt").theirs.state_dict().items()}
    places = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: tensors[name] for name in places if places[name] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    expected = jax.tree.map(lambda weight: np.asarray(weight).astype(dtype).astype(np.float32), tiny("opt").ours)
    assert_same_weights(load_model(tmp_path), expected)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
def test_code_in_a_pickle_is_refused_and_not_run(zipped, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = {**tiny("opt").theirs.state_dict(), "extra": MakesAFolder()}
    torch.save(content, without_weights("opt", tmp_path), _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match="holds more than tensors"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_damaged_pytorch_model_bin_is_named(tmp_path):
    torch.save({"epoch": 3, "state": tiny("opt").theirs.state_dict()}, path := without_weights("opt", tmp_path))
    with pytest.raises(ValueError, match=r"pytorch_model\.bin must hold a dict of tensors"):
        load_model(tmp_path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is truncated"):
        load_model(tmp_path)
