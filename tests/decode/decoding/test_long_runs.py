import functools
import math
import re

import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._checkpoints.random import random_model

VOCAB = 5000


@pytest.mark.parametrize("entry", ["generate", "score"])
def test_a_long_prompt_gets_no_logits_of_its_own(entry):
    model = random_model(toys.config("llama", vocab_size=VOCAB, max_position_embeddings=8192))
    ids = np.ones((2, 6000), np.int32)
    run = functools.partial(decode.generate, max_new_tokens=4) if entry == "generate" else decode.score
    # As lowered for a CPU, since an accelerator's chunks of attention scores are larger than this model's logits.
    program = jax.jit(run).trace(model, ids).lower(lowering_platforms=("cpu",)).as_text()
    sizes = [math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)xf32>", program)]
    assert VOCAB < max(sizes) < ids.size * VOCAB / 3


def test_scoring_long_rows_holds_no_array_for_each_layer():
    shape = blueprint({"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257})
    model = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, "float32"), shape)
    compiled = jax.jit(decode.score).lower(model, np.ones((8, 1024), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5e9
