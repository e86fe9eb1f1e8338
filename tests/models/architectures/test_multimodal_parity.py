"""The text model inside a checkpoint that also sees images."""

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import assert_same_weights, edit_json, edit_tensors
from support.oracle import TINY, assert_same_logits, config_json, load_pair, randomized

from jaxgen import load_model, save_model

PROMPTS, TARGETS = [[5, 6, 7, 8], [9]], [[10, 11, 12], [13, 14, 15, 16, 17]]
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
TOWERS = {
    "gemma3": {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16},
    "qwen3_5": {**_TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16},
}


@pytest.mark.filterwarnings("error:loading the checkpoint without")
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", TOWERS)
def test_the_text_model_is_loaded_and_saved(name, tied, tmp_path):
    text = config_json(*TINY[name]) | {"tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(
        name, text_config=text, vision_config=TOWERS[name], tie_word_embeddings=tied, mm_tokens_per_image=4
    )
    whole = transformers.AutoModelForImageTextToText.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    )
    randomized(whole.eval()).save_pretrained(tmp_path)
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
