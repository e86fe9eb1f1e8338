"""What the stack and its blocks promise beyond their results."""

import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._checkpoints.random import random_model
from jaxgen.models._layers.block import Block

WHISPER = {
    "model_type": "whisper",
    **{f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")},
    **dict.fromkeys(("d_model", "vocab_size", "num_mel_bins", "max_source_positions"), 8),
    **dict.fromkeys(("decoder_start_token_id", "eos_token_id", "pad_token_id"), 1),
}


class Skipped(Block):
    def __call__(self, x, positions, mask, cache, bias):
        return x, cache


def test_a_subclass_of_a_block_is_called():
    skipping, shorter = (jax.tree.map(lambda weight: weight, toys.transformer()) for _ in range(2))
    block = skipping.decoder.blocks[1]
    skipping.decoder.blocks[1] = Skipped((None, block.attention), (None, block.feed_forward))
    shorter.decoder.blocks.pop()
    toys.assert_same(*(decode.generate(model, [5, 6, 7], max_new_tokens=4) for model in (skipping, shorter)))


@pytest.mark.parametrize(
    ("kind", "structures"), [("smollm3", 2), ("gemma3_text", 2), ("mixtral", 1), ("qwen3_5_text", 2)]
)
def test_blocks_of_one_kind_have_one_structure(kind, structures):
    model = blueprint(toys.config("llama", model_type=kind, num_hidden_layers=12))
    assert len({jax.tree.structure(block) for block in model.decoder.blocks}) == structures


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input_ids": [5, 6]}, ValueError, "reads no tokens: pass its input_features"),
        (
            {"source": np.zeros((1, 8, 18))},
            ValueError,
            r"\(1, 8, 18\), and this model reads \[batch, 8 bands, 16 frames",
        ),
        ({"source": np.zeros((8, 16))}, ValueError, r"source has shape \(8, 16\)"),
        ({"source": np.zeros((1, 8, 16), np.int16)}, TypeError, "must be an array of floats"),
        ({"source": {"input_features": np.zeros((1, 8, 16))}}, TypeError, "the input_features; got dict"),
    ],
)
def test_what_whisper_cannot_hear(arguments, error, message):
    with pytest.raises(error, match=message):
        decode.generate(random_model(WHISPER), **arguments, max_new_tokens=2)
