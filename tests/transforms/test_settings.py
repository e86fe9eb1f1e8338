"""Bad settings, and settings in the forms that callers have them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen import transforms as tx

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("make", "value", "message"),
    [
        (tx.temperature, -0.1, "temperature must be finite and at least 0, got -0.1"),
        (tx.temperature, NAN, "temperature must be finite"),
        (tx.temperature, 1e50, "temperature must be finite"),
        (tx.temperature, [1.0, -1.0], r"temperature .* got \[1.0, -1.0\]"),
        (tx.temperature, [[1.0]], r"one value per prompt, got shape \(1, 1\)"),
        (tx.top_k, -1, "top_k must be at least 0"),
        (tx.top_k, 2**31, "top_k must be .* at most 2147483647"),
        (tx.top_p, 1.5, "top_p must be .* at most 1, got 1.5"),
        (tx.min_p, -0.5, "min_p must be .* at least 0"),
        (tx.epsilon, 2, "epsilon must be .* at most 1"),
        (tx.eta, 2, "eta's epsilon must be"),
        (tx.top_h, 0, "top_h must be .* above 0"),
        (tx.typical, 0, "mass must be .* above 0"),
        (lambda keep: tx.top_p(0.9, keep), 0, "min_tokens_to_keep must be at least 1"),
        (tx.repetition_penalty, 0, "repetition_penalty must be .* above 0"),
        (tx.repetition_penalty, 1e-50, "repetition_penalty must be .* above 0"),
        (tx.source_repetition_penalty, -1, "source_repetition_penalty must be"),
        (tx.presence_penalty, INF, "presence_penalty must be finite"),
        (tx.frequency_penalty, NAN, "frequency_penalty must be finite"),
        (tx.no_repeat_ngram, -2, "ngram_size must be at least 0"),
        (tx.source_no_repeat_ngram, -2, "encoder_ngram_size must be at least 0"),
        (tx.min_new_tokens, -1, "min_new_tokens must be at least 0"),
        (tx.min_length, -1, "min_length must be at least 0"),
        (tx.force_first, -1, "bos_token_id must be at least 0"),
        (tx.force_last, [-1], "eos_token_id must be at least 0"),
        (tx.exponential_length_decay, (2, 0.0), "factor must be .* above 0"),
        (tx.suppress_tokens, [1, -1], "suppress_tokens must be at least 0"),
        (tx.bad_words, [1, 2], "each sequence in bad_words_ids must be a list of one or more ids, got 1"),
        (tx.bad_words, [[1], []], r"one or more ids, got \[\]"),
        (tx.bad_words, ["darn"], "one or more ids, got 'darn'"),
        (tx.sequence_bias, {4: 1.0}, "each sequence in sequence_bias must be a list"),
        (tx.sequence_bias, {(4,): INF}, "a bias in sequence_bias must be a number, -inf"),
        (tx.sequence_bias, {(4,): NAN}, "a bias in sequence_bias must be a number, -inf"),
        (tx.sequence_bias, {(4,): "1"}, "a bias in sequence_bias must be a number, -inf"),
        (tx.sequence_bias, {(4,): [1, 2], (5,): [1, 2, 3]}, "differ in length"),
    ],
)
def test_a_bad_value_is_named(make, value, message):
    with pytest.raises(ValueError, match=message):
        make(value)


@pytest.mark.parametrize(
    ("make", "value", "message"),
    [
        (tx.temperature, "0.7", "temperature must be a number or one per prompt, got '0.7'"),
        (tx.temperature, None, "temperature must be a number"),
        (tx.top_p, True, "top_p must be a number"),
        (tx.top_k, 2.5, "top_k must be an int"),
        (tx.suppress_tokens, "the", "suppress_tokens must be an int, got 'the'"),
        (tx.allow_tokens, np.array([True, False]), "allow_tokens must be an int, got True"),
        (lambda ids: jax.eval_shape(tx.allow_tokens, ids), np.array([True]), "allow_tokens must be ids"),
        (lambda ids: jax.eval_shape(tx.bad_words, ids), np.array([[1, 2]]), "outside jax.jit"),
        (tx.bad_words, 4, "bad_words_ids must be a list, got 4"),
        (tx.sequence_bias, [[4]], "pairs of a sequence of ids and a bias"),
        (tx.exponential_length_decay, 1.5, r"one pair \(start, factor\)"),
    ],
)
def test_a_bad_type_is_named(make, value, message):
    with pytest.raises(TypeError, match=message):
        make(value)


@pytest.mark.parametrize(
    "transform",
    [
        tx.suppress_tokens([1, 8]),
        tx.suppress_at_start([8]),
        tx.allow_tokens([[1], [8]]),
        tx.bad_words([[8, 1]]),
        tx.sequence_bias({(1, 8): 1.0}),
        tx.force_first(8),
        tx.force_last(8),
    ],
)
def test_an_id_past_the_vocabulary_is_refused_before_anything_compiles(transform, compilations):
    model, message = toys.trigram(toys.trigram_table(8)), "holds the id 8; the model's ids are 0 to 7"
    compilations.clear()
    with pytest.raises(ValueError, match=message):
        decode.generate(model, [[1], [2]], max_new_tokens=2, transform=tx.chain(tx.top_k(2), transform))
    with pytest.raises(ValueError, match=message):
        decode.score(model, [[1], [2]], [[1], [2]], transform=transform)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: transform(jnp.zeros((2, 8)), tx.Context.from_tokens([1])))
    assert not compilations


@pytest.mark.parametrize("ids", [[1, 2], (1, 2), {1, 2}, range(1, 3), np.array([1, 2]), [np.int64(1), np.array(2)]])
def test_ids_may_be_any_collection(ids):
    logits = np.zeros((1, 4), np.float32)
    for given in (ids, [ids]):
        assert tx.suppress_tokens(given)(logits).tolist() == [[0, -INF, -INF, 0]]


def test_settings_may_be_traced():
    @jax.jit
    def run(temperature, bias, banned):
        chain = tx.chain(tx.sequence_bias({(0,): bias}), tx.suppress_tokens(banned), tx.temperature(temperature))
        return chain(jnp.ones((2, 3)), tx.Context.from_tokens([1]))

    assert run(np.array([1.0, 0.5]), 2.0, np.array([[1], [2]])).tolist() == [[3, -INF, 1], [6, 2, -INF]]


def test_force_first_warns_here_where_it_can_have_no_effect():
    with pytest.warns(UserWarning, match="force_first .* has no effect") as caught:
        tx.force_first(1).check(tx.Setup(8, (), 2, prompt_lengths=np.array([2, 5])))
    assert caught[0].filename == __file__
