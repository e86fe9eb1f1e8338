"""Checkpoints as other tools save them. With `save_original_format=False`, transformers 5 uses its modules' names."""

import jax
import pytest
import safetensors.numpy
import torch
from support.checkpoints import WEIGHTS, assert_same_weights, edit_json, edit_tensors
from support.oracle import architectures, tiny

from jaxgen import load_model

pytestmark = pytest.mark.filterwarnings("error:loading the checkpoint without")


@architectures("mixtral", "qwen3_moe", "gpt_neox")
def test_the_weights_are_those_of_the_original_format(name, tmp_path):
    tiny(name).theirs.save_pretrained(tmp_path, save_original_format=False)
    assert_same_weights(load_model(tmp_path), tiny(name).ours)


def test_what_trl_and_unsloth_add_changes_no_weight(tmp_path):
    tiny("llama").theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    for name in ("training_args.bin", "optimizer.pt", "trainer_state.json"):
        (tmp_path / name).write_text("never read")
    own = {"unsloth_fixed": True, "unsloth_version": "2026.1.1", "use_cache": False, "quantization_config": None}
    edit_json(tmp_path / "config.json", **own)
    assert_same_weights(load_model(tmp_path), tiny("llama").ours)


@pytest.fixture
def stacked(tmp_path):
    tiny("mixtral").theirs.save_pretrained(tmp_path, save_original_format=False)
    assert safetensors.numpy.load_file(tmp_path / WEIGHTS)["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    return tmp_path


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_stacked_experts_are_read_in_blocks_and_shards(stacked, quantize, monkeypatch):
    expected = load_model(tiny("mixtral").folder, quantize=quantize)
    monkeypatch.setattr("jaxgen.models._checkpoints.checkpoint._NUMBERS_PER_READ", 100)
    assert_same_weights(load_model(stacked, quantize=quantize, mesh=jax.make_mesh((2,), ("model",))), expected)


def test_stacked_experts_in_pytorchs_format(stacked):
    (stacked / WEIGHTS).unlink()
    torch.save(tiny("mixtral").theirs.state_dict(), stacked / "pytorch_model.bin")
    assert_same_weights(load_model(stacked), tiny("mixtral").ours)


@pytest.mark.parametrize(
    ("cut", "message"),
    [(0, r"gate_up_proj has shape \(96, 32\)"), (slice(3), r"lacks the tensors .*experts\.3\.w1")],
    ids=["not stacked", "too few"],
)
def test_stacked_experts_that_do_not_fit(stacked, cut, message):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    edit_tensors(stacked, lambda tensors: tensors | {name: tensors[name][cut]})
    with pytest.raises(ValueError, match=message):
        load_model(stacked)
