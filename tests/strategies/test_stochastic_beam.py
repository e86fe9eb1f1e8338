import collections
import math

import jax
import numpy as np
import pytest
from scipy import special, stats
from support import toys
from support.oracles.searches import assert_distributed, every_sequence, ordered_draws

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.decode import FinishReason

RUNS = 6000
TABLE = toys.trigram_table(3, seed=4, scale=1.0)


def search(width, runs, temperature=1.0):
    return decode.generate(
        toys.trigram(TABLE, eos_token_id=2),
        np.ones((runs, 1), int),
        max_new_tokens=3,
        strategy=decode.StochasticBeam(width),
        transform=tx.temperature(temperature),
        key=jax.random.key(0),
    )


@pytest.mark.parametrize(
    ("width", "temperature"), [(3, 1.0), (3, 0.6), *(pytest.param(n, 2.0, marks=pytest.mark.slow) for n in (1, 4))]
)
def test_results_are_a_sample_without_replacement(width, temperature):
    totals = every_sequence(special.log_softmax(TABLE / temperature, axis=-1), [1], 3, ends=(2,))
    sets = collections.Counter()
    for drawn, chance in ordered_draws({tokens: math.exp(total) for tokens, total in totals.items()}, width).items():
        sets[frozenset(drawn)] += chance

    out = search(width, RUNS, temperature)
    found = [list(map(tuple, results)) for results in out.tolist()]
    assert_distributed(map(frozenset, found), sets)
    included = collections.Counter(tokens for results in found for tokens in results)
    for tokens in totals:
        exact = sum(chance for members, chance in sets.items() if tokens in members)
        assert stats.binomtest(included[tokens], RUNS, exact).pvalue > 1e-3 / len(totals), tokens
    np.testing.assert_allclose(out.scores, [[totals[tokens] for tokens in results] for results in found], atol=1e-5)
    assert (np.diff(out.scores, axis=1) <= 0).all()


def test_a_beam_wider_than_the_language_returns_each_sequence_once():
    totals = every_sequence(TABLE, [1], 3, ends=(2,))
    out = search(len(totals) + 2, 20)
    best_first = [list(tokens) for tokens in sorted(totals, key=totals.get, reverse=True)]
    assert out.tolist() == [[*best_first, [], []]] * 20
    assert (np.asarray(out.finish_reason)[:, -2:] == FinishReason.ERROR).all()
    assert np.isneginf(np.asarray(out.scores)[:, -2:]).all()


def test_a_long_run_keeps_distinct_finite_results():
    model = toys.trigram(toys.trigram_table(6, scale=4.0))
    out = decode.generate(model, [1], max_new_tokens=200, strategy=decode.StochasticBeam(4), key=jax.random.key(0))
    assert len(set(map(tuple, out.tolist()[0]))) == 4
    assert out.lengths.tolist() == [[200] * 4]
    np.testing.assert_allclose(out.scores, out.total_logprob, rtol=1e-4)
