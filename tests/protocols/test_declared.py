"""A user's own model or transform can say what the built-in ones say, and is then treated as they are."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import toys
from support.requests import assert_as_alone, run

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.testing import check_model

MODEL = toys.transformer(num_hidden_layers=1)


class Cooler(decode.ModelWrapper):
    factor: float

    def logits(self, hidden):
        return self.model.logits(hidden) * self.factor


class Reversed(decode.ModelWrapper):
    def __call__(self, tokens, positions, mask, cache):
        return self.model(toys.VOCAB - 1 - tokens, positions, mask, cache)


def test_a_wrapper_keeps_all_that_its_model_offers():
    asked = [{"input_ids": [5, 6, n], "max_new_tokens": 5, "return_hidden": [1]} for n in (7, 8)]
    check_model(model := Cooler(MODEL, 2.0))
    engine = decode.Engine(model, batch_size=2)
    assert_as_alone(model, asked, run(engine, asked))
    assert engine._runner._admission.pool.layers
    cooled = decode.score(MODEL, [[5]], [[6]], transform=tx.temperature(0.5))
    np.testing.assert_allclose(decode.score(model, [[5]], [[6]]).logprobs, cooled.token_scores, atol=1e-5)


def test_nothing_bypasses_a_method_that_a_wrapper_overrides():
    check_model(model := Reversed(MODEL))
    assert (model.hidden_state_widths, model.lazy_fork, model.resizable_cache) == (None, None, False)
    expected = decode.score(MODEL, [[18, 17, 16]], [[6]]).logprobs
    np.testing.assert_allclose(decode.score(model, [[5, 6, 7]], [[6]]).logprobs, expected, atol=1e-5)


@pytest.mark.parametrize("declares", [False, True])
def test_a_transform_that_takes_padding_compiles_once_for_nearby_batches(declares, compilations):
    rows = []

    class Flat(tx.Transform):
        takes_padding = declares

        def __call__(self, logits, context):
            rows.append(len(logits))
            return jnp.zeros_like(logits)

    for batch in (3, 2):
        decode.generate(MODEL, [[5]] * batch, max_new_tokens=2, transform=Flat())
    assert set(rows) == ({4} if declares else {2, 3})


def test_replace_converts_and_checks_as_the_constructor_does():
    results = (
        decode.generate(MODEL, [[5]], max_new_tokens=6, strategy=beam)
        for beam in (decode.Beam(2).replace(length_penalty=2.0), decode.Beam(2, length_penalty=2.0))
    )
    toys.assert_same(*results, atol=0)
    with pytest.raises(ValueError, match="num_return_sequences"):
        decode.Beam(2).replace(num_return_sequences=3)
