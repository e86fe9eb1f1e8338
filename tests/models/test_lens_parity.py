"""The logit lens, against transformers with a hook that makes its last block return an inner layer's state."""

import numpy as np
import pytest
import torch
from support import oracle, toys

from jaxgen import models


@oracle.architectures("llama", "gpt2", "gemma2", "opt", "t5")
@torch.no_grad()
def test_the_lens_is_the_rest_of_the_model_after_its_last_block(name):
    ours, theirs = oracle.tiny(name).ours, oracle.tiny(name).theirs
    decoder = theirs.get_decoder() if theirs.config.is_encoder_decoder else theirs.base_model
    blocks = next(module for module in decoder.modules() if isinstance(module, torch.nn.ModuleList))

    states = np.random.default_rng(0).normal(0, 3, (1, 4, 32 * getattr(theirs.config, "hc_count", 1))).astype("f")

    def replace(block, arguments, out):
        return (torch.tensor(states), *out[1:]) if isinstance(out, tuple) else torch.tensor(states)

    ids = [5, 6, 7, 8]
    fed = {"decoder_input_ids": torch.tensor([ids])} if theirs.config.is_encoder_decoder else {}
    with blocks[-1].register_forward_hook(replace):
        expected = theirs(**oracle.their_inputs(theirs, ids), **fed).logits
    for model in (ours, models.intervene(ours, lambda hidden, layer, positions: hidden)):
        np.testing.assert_allclose(model.lens(states), expected, rtol=1e-4, atol=1e-4)


def test_a_model_without_one_says_so():
    with pytest.raises(TypeError, match="does not define lens"):
        toys.trigram(toys.trigram_table(4)).lens(np.zeros((1, 4, 32)))
