import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracles import formulas
from support.transform_cases import call

from jaxgen import transforms as tx

INF = np.inf


def kept(transform, logits):
    return np.flatnonzero(np.asarray(call(transform, np.asarray(logits, np.float32))) > -INF).tolist()


def test_temperature_zero_keeps_the_token_that_greedy_search_takes():
    assert call(tx.temperature(0), np.array([1, 4, 4, -INF], np.float32)).tolist() == [-INF, 4, -INF, -INF]


@pytest.mark.parametrize("k", [0, 4, 5, 10**9])
def test_top_k_of_zero_or_past_the_vocabulary_cuts_nothing(k):
    assert kept(tx.top_k(k), [0, -50, 3, 1]) == [0, 1, 2, 3]


@pytest.mark.parametrize("vocab", [4, 300])
def test_top_p_at_its_extremes(vocab):
    logits = np.linspace(-200, 0, vocab)
    assert kept(tx.top_p(1e-9), logits) == kept(tx.top_p(0.0), logits) == [vocab - 1]
    assert kept(tx.top_p(1.0), logits) == list(range(vocab))


@pytest.mark.parametrize(
    "transform",
    [tx.top_k(2), tx.top_p(0.5), tx.min_p(0.5), tx.epsilon(0.15), tx.eta(0.9), tx.top_h(0.5), tx.typical(0.7)],
    ids=lambda transform: type(transform).__name__,
)
def test_tokens_that_tie_at_the_cut_share_one_fate(transform):
    expected = [1] if type(transform).__name__ == "Eta" else [0, 1, 2, 4]
    assert kept(transform, np.log([0.2, 0.39, 0.2, 0.01, 0.2])) == expected


def test_a_tie_among_more_tokens_than_are_tried_first_is_kept_whole():
    logits = np.where(np.arange(300) < 200, 0, -30)
    assert kept(tx.top_p(0.5), logits) == kept(tx.top_p(0.05), logits) == list(range(200))


@pytest.mark.parametrize("name", ["top_p", "typical"])
def test_a_peaked_row_is_cut_alike_alone_and_beside_a_flat_one(name):
    logits = (np.random.default_rng(0).normal(size=(2, 300)) * [[8], [0.5]]).astype(np.float32)
    expected = [getattr(formulas, name)(row.astype(np.float64), None, 0.9) for row in logits]
    np.testing.assert_array_equal(call(getattr(tx, name)(0.9), logits), expected)
    np.testing.assert_array_equal(call(getattr(tx, name)(0.9), logits[[0, 0]])[0], expected[0])


@pytest.mark.parametrize("spread", [0.1, 2, 4])
@pytest.mark.parametrize("mass", [0.5, 0.9, 0.9999])
def test_top_p_keeps_its_mass_in_a_large_vocabulary(mass, spread):
    logits = (np.random.default_rng(0).normal(size=150_000) * spread).astype(np.float32)
    probabilities = np.exp(logits, dtype=float) / np.exp(logits, dtype=float).sum()
    survivors = probabilities[kept(tx.top_p(mass), logits)]
    assert survivors.sum() - survivors.min() - 1e-6 < mass < survivors.sum() + 1e-6


def test_top_k_takes_a_traced_k():
    logits = np.random.default_rng(0).normal(size=(5, 300)).astype(np.float32)
    ks = np.array([1, 7, 0, 200, 301])
    expected = [formulas.top_k(row, None, k) for row, k in zip(logits, ks, strict=True)]
    np.testing.assert_array_equal(jax.jit(lambda k, x: tx.top_k(k)(x))(ks, logits), expected)
    np.testing.assert_array_equal(jax.jit(jax.vmap(lambda k, x: tx.top_k(k)(x)))(ks, logits), expected)


@pytest.mark.parametrize(("name", "setting"), [("top_k", 1), ("top_p", 0.0), ("min_p", 1.0), ("top_h", 0.01)])
def test_min_tokens_to_keep_holds_and_revives_no_banned_token(name, setting):
    transform = getattr(tx, name)(setting, min_tokens_to_keep=3)
    assert kept(transform, [0, 9, 3, 1]) == [1, 2, 3]
    assert kept(transform, [-INF, 9, 3, -INF]) == [1, 2]
    assert kept(getattr(tx, name)(setting, min_tokens_to_keep=9), [0, 9, 3, 1]) == [0, 1, 2, 3]


def test_a_transform_that_needs_no_history_is_called_without_a_context():
    assert tx.top_p(0.9)(jnp.log(jnp.array([0.05, 0.6, 0.35]))).tolist() == pytest.approx(
        [-INF, np.log(0.6), np.log(0.35)]
    )


def test_half_precision_logits_are_cut_as_float32_ones_are():
    logits = jnp.asarray(np.random.default_rng(0).normal(size=300), jnp.bfloat16)
    chain = tx.chain(tx.top_k(2000), tx.top_p(0.9), tx.typical(0.9), tx.min_p(0.05))
    np.testing.assert_array_equal(call(chain, logits).astype(np.float32), call(chain, logits.astype(np.float32)))
