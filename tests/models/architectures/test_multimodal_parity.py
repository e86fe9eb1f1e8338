"""The text model inside a checkpoint that also sees images."""

import numpy as np
import pytest
from support.checkpoints import assert_same_weights, edit_json, edit_tensors
from support.oracle import TOWERS, architectures, assert_same_logits, load_pair, random_multimodal

from jaxgen import load_model, save_model

PROMPTS, TARGETS = [[5, 6, 7, 8], [9]], [[10, 11, 12], [13, 14, 15, 16, 17]]


@pytest.mark.filterwarnings("error:loading the checkpoint without")
@pytest.mark.parametrize("tied", [True, False])
@architectures("gemma3", "qwen3_5", among=TOWERS)
def test_the_text_model_is_loaded_and_saved(name, tied, tmp_path):
    (whole := random_multimodal(name, tied)).save_pretrained(tmp_path)
    assert_same_logits(ours := load_model(tmp_path), whole, PROMPTS, TARGETS)

    whole.save_pretrained(tmp_path, save_original_format=False)
    if name == "qwen3_5":  # The published ones also hold a layer that predicts a second token.
        edit_tensors(tmp_path, lambda tensors: tensors | {"mtp.fc.weight": np.ones(2)})
    edit_json(tmp_path / "config.json", eos_token_id=[3, 7])
    (tmp_path / "generation_config.json").unlink()
    assert_same_weights(again := load_model(tmp_path), ours)
    assert again.eos_token_id == (3, 7)

    save_model(ours, tmp_path / "text")
    assert_same_logits(ours, load_pair(tmp_path / "text").theirs, PROMPTS, TARGETS)


@pytest.mark.filterwarnings("error:loading the checkpoint without")
@pytest.mark.parametrize(
    "moves",
    [
        {"model.visual.": "model.language_model.visual."},
        {"model.language_model.": "model.language_model.language_model.language_model."},
    ],
    ids=["vision inside", "nested"],
)
def test_qwen_with_its_tensors_under_other_prefixes(moves, tmp_path):
    random_multimodal("qwen3_5").save_pretrained(tmp_path, save_original_format=False)
    expected, [(old, new)] = load_model(tmp_path), moves.items()

    def moved(tensors):
        assert any(name.startswith(old) for name in tensors)
        return {name.replace(old, new): tensor for name, tensor in tensors.items()}

    edit_tensors(tmp_path, moved)
    assert_same_weights(load_model(tmp_path), expected)
