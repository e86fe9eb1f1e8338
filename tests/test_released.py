"""What was written against release c6aee70, or saved by it, still works.

`released/` holds the examples of that release's docs, and checkpoints from its `save_model` with what it generated from
them. Those files never change.
"""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from support import toys

import jaxgen
from jaxgen import decode

RELEASED = Path(__file__).parent / "released"


@functools.cache
def run(page):
    path, names = RELEASED / f"{page}.py.txt", {"__name__": __name__}
    exec(compile(path.read_text(), str(path), "exec"), names)
    return names


@pytest.mark.parametrize(
    "page",
    ["protocol", "function", "search", *(pytest.param(x, marks=pytest.mark.slow) for x in ("concepts", "transforms"))],
)
def test_the_examples_run(page):
    assert "decode" in run(page)


@pytest.mark.parametrize("name", ["transformer", "recurrent"])
def test_their_models_take_prefixes(name):
    model, options = run("protocol")[name], {"max_new_tokens": 5, "strategy": decode.Beam(2)}
    turn = decode.generate(model, [[5, 6, 7]], max_new_tokens=3, return_prefix=True)
    history = [5, 6, 7, *turn.tolist()[0][0]]
    expected = decode.generate(model, [[*history, 8], history], **options)
    toys.assert_same(decode.generate(model, [[8], []], prefix=turn.prefix, **options), expected)


def test_filler_past_a_position_table_leaves_gradients_finite():
    gradient = jax.jit(jax.grad(lambda model: decode.score(model, [[5] * 50], [[6, 7]]).total_logprob.sum()))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient(run("protocol")["transformer"])))


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_saved_checkpoints_give_what_they_gave(name):
    expected = json.loads((RELEASED / name / "expected.json").read_text())
    result = decode.generate(jaxgen.load_model(RELEASED / name), [[5, 6, 7], [8]], max_new_tokens=6, eos_token_id=())
    assert result.tolist() == expected["tokens"]
    np.testing.assert_allclose(result.logprobs, expected["logprobs"], atol=1e-5)
