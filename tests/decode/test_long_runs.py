import functools

import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen.models._random import random_model

VOCAB = 5000


@pytest.mark.parametrize("entry", ["generate", "score"])
def test_a_long_prompt_gets_no_logits_of_its_own(entry):
    model = random_model(toys.config("llama", vocab_size=VOCAB, max_position_embeddings=8192))
    ids = np.ones((2, 6000), np.int32)
    run = functools.partial(decode.generate, max_new_tokens=4) if entry == "generate" else decode.score
    assert 0 < largest_array(jax.make_jaxpr(run)(model, ids).jaxpr) < ids.size * VOCAB / 3


def largest_array(jaxpr):
    own = [variable.aval.size for equation in jaxpr.eqns for variable in equation.outvars]
    inner = [
        largest_array(getattr(value, "jaxpr", value))
        for equation in jaxpr.eqns
        for value in jax.tree.leaves(equation.params)
        if hasattr(value, "eqns")
    ]
    return max(own + inner, default=0)
