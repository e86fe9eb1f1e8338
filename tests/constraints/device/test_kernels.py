"""What the compiler makes of a constrained step."""

import functools

import jax
import numpy as np
from support import toys
from support.compiled.hlo import Program
from support.text.constrained import tokenizer

from jaxgen import constraints, decode
from jaxgen.constraints._device import matcher


def kernels_of_a_step():
    jax.clear_caches()
    words = tokenizer("bytes")
    model = toys.transformer(vocab_size=len(words), eos_token_id=words.eos_token_id)
    nested = constraints.json_schema(words, {"type": "array", "items": {"$ref": "#"}})
    run = jax.jit(functools.partial(decode.generate, max_new_tokens=8))
    return len(Program(run.lower(model, np.ones((1, 2), int), transform=nested).compile().as_text()).kernels)


def test_a_trial_carried_as_one_array_takes_fewer_kernels(monkeypatch):
    packed = kernels_of_a_step()
    monkeypatch.setattr(matcher, "ravel_pytree", lambda tree: (tree, lambda same: same))
    assert packed < 0.8 * kernels_of_a_step()
