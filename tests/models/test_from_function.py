"""A plain function as a model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgen import decode
from jaxgen.models import from_function

VOCAB, POSITIONS = 7, 10
PARAMS = {
    "token": np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype(np.float32),
    "position": np.random.default_rng(1).normal(size=(POSITIONS, VOCAB)).astype(np.float32),
}
PROMPTS = [[1, 2, 3, 4], [5]]


def running_sum(params, tokens):
    """Depends on every earlier token and on its place, and fails on more than `POSITIONS` tokens."""
    x = params["token"][tokens] * params["position"][: tokens.shape[1]]
    return x.cumsum(axis=1) % 3


@pytest.fixture(scope="module")
def model():
    return from_function(running_sum, PARAMS, max_positions=POSITIONS)


def test_the_vocabulary_is_found_from_the_function(model):
    assert model.vocab_size == VOCAB


def test_greedy_search_up_to_the_last_position_equals_a_python_loop(model):
    for prompt, (tokens,) in zip(PROMPTS, decode.generate(model, PROMPTS, max_length=POSITIONS).tolist(), strict=True):
        sequence = list(prompt)
        while len(sequence) < POSITIONS:
            sequence.append(running_sum(PARAMS, np.array([sequence]))[0, -1].argmax())
        assert prompt + tokens == sequence
    with pytest.raises(ValueError, match="11 positions, and the model has 10"):
        decode.generate(model, PROMPTS, max_new_tokens=7)


def test_the_gradient_of_a_score_is_that_of_the_function():
    def ours(params):
        return decode.score(from_function(running_sum, params, max_positions=POSITIONS), [1, 2], [3, 4]).total_logprob[
            0
        ]

    def direct(params):
        logprobs = jax.nn.log_softmax(running_sum(params, jnp.array([[1, 2, 3]]))[0])
        return logprobs[1, 3] + logprobs[2, 4]

    actual, expected = (jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(PARAMS)) for loss in (ours, direct))
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


def test_new_parameters_do_not_recompile(model, compilations):
    first = decode.generate(model, PROMPTS, max_length=POSITIONS)
    compilations.clear()
    other = from_function(running_sum, jax.tree.map(np.square, PARAMS), max_positions=POSITIONS)
    assert decode.generate(other, PROMPTS, max_length=POSITIONS).tolist() != first.tolist()
    assert not compilations


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (PARAMS, {}, TypeError, "fn must be a function"),
        (lambda params, tokens: running_sum(params, tokens)[:, -1], {}, ValueError, r"logits\[rows, length, vocab\]"),
        (lambda params, tokens: (running_sum(params, tokens), None), {}, ValueError, "fn must return logits"),
        (running_sum, {"max_positions": 0}, ValueError, "max_positions must be at least 1"),
        (running_sum, {"eos_token_id": "</s>"}, TypeError, "eos_token_id must be an int"),
        (running_sum, {"pad_token_id": -1}, ValueError, "pad_token_id must be at least 0"),
    ],
)
def test_bad_arguments(fn, options, error, message):
    with pytest.raises(error, match=message):
        from_function(fn, PARAMS, **options)


def test_dropout_that_is_left_on_warns():
    def dropping(params, tokens):
        return params["token"][tokens] * jax.random.bernoulli(jax.random.key(0), 0.9, (*tokens.shape, VOCAB))

    with pytest.warns(UserWarning, match="is dropout turned on"):
        from_function(dropping, PARAMS)


def test_a_model_may_hold_an_array_of_random_keys():
    model = from_function(
        running_sum, PARAMS | {"keys": jax.random.split(jax.random.key(0), 3)}, max_positions=POSITIONS
    )
    expected = decode.generate(model, PROMPTS[:1], max_new_tokens=3).tolist()
    assert decode.generate(model, prefix=decode.prefill(model, PROMPTS[:1]), max_new_tokens=3).tolist() == expected
    assert next(decode.generate_many(model, PROMPTS[:1], batch_size=1, max_new_tokens=3))[1].tolist() == expected
