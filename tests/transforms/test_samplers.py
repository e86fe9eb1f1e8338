"""`top_n_sigma`, `p_less`, `xtc` and `dry` with ties and with all their settings, and as fields of a config."""

import math

import jax
import numpy as np
import pytest
from support import toys
from support.oracles import formulas
from support.transform_cases import HYPOTHESES, PROMPTS, assert_logits_equal, call, histories, random_logits

from jaxgen import decode
from jaxgen import transforms as tx

TIED = np.where(random_logits(20, seed=1) > 1.5, -np.inf, random_logits(20).round())
TRIGRAM = toys.trigram(toys.trigram_table(8))


def by_rows(formula):
    rows = histories().rows
    return [[formula(TIED[p, n].astype(np.float64), rows[p][n]) for n in range(HYPOTHESES)] for p in range(PROMPTS)]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("top_n_sigma", (0.77,)),
        ("p_less", ()),
        ("dry", (0.5, 2.0, 1, [2])),
        ("dry", (1.0, 1.0, 3)),
        ("dry", (1.0, 3.0, 0)),
    ],
)
def test_ties_and_bans(name, settings):
    expected = by_rows(lambda logits, history: getattr(formulas, name)(logits, history, *settings))
    assert_logits_equal(call(getattr(tx, name)(*settings), TIED, histories().context), expected)
    assert not np.array_equal(expected, TIED)


@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.6])
def test_xtc_keeps_the_least_likely_of_the_top_choices(threshold):
    assert_logits_equal(tx.xtc(1, threshold)(TIED), by_rows(lambda logits, _: formulas.xtc(logits, threshold)))
    assert_logits_equal(tx.xtc(0, threshold)(TIED), TIED)


def test_xtc_applies_as_often_as_it_should():
    logits = np.tile(np.log([0.5, 0.3, 0.2], dtype=np.float32), (2, 4000, 1))
    context = tx.Context.from_tokens(np.ones((2, 4000, 1), int), key=jax.random.key(0))
    shares = np.isneginf(call(tx.xtc([0.25, 0.9], 0.25), logits, context)[..., 0]).mean(axis=1)
    np.testing.assert_allclose(shares, [0.25, 0.9], atol=0.025)
    with pytest.raises(ValueError, match="xtc draws random numbers"):
        tx.xtc(0.5, 0.1)(logits)


def test_dry_on_a_long_loop_is_finite_and_makes_no_large_array():
    context = tx.Context.from_tokens(np.arange(4096)[None] % 3)
    logits, rule = np.zeros((1, 8), np.float32), tx.dry(0.8)
    assert -np.inf < call(rule, logits, context)[0, 1] < -1e29
    assert jax.jit(call).lower(rule, logits, context).compile().memory_analysis().temp_size_in_bytes < 64 * 4096


def test_none_sorts_the_vocabulary():
    rules = tx.chain(tx.dry(0.8), tx.top_n_sigma(1), tx.p_less(), tx.xtc(0.5, 0.1))
    context = tx.Context.from_tokens([[1, 2]], key=jax.random.key(0))
    text = jax.jit(call).lower(rules, np.zeros((1, 5000), np.float32), context).as_text()
    assert "stablehlo.sort" not in text and "top_k" not in text


def test_a_config_gives_the_same_chain_and_score_gives_back_the_run():
    fields = {"presence_penalty": 0.3, "frequency_penalty": 0.2, "dry": [0.5, 2], "top_n_sigma": 3, "p_less": True}
    config = {
        "do_sample": True,
        "top_k": 0,
        "temperature": 4.0,
        "xtc": {"probability": 0.5, "threshold": 0.2},
        **fields,
    }
    penalties = tx.presence_penalty(0.3), tx.frequency_penalty(0.2), tx.dry(0.5, 2)
    chain = tx.chain(*penalties, tx.temperature(4.0), tx.top_n_sigma(3), tx.p_less(), tx.xtc(0.5, 0.2))
    options = {"max_new_tokens": 20, "key": jax.random.key(0)}
    made = decode.generate(TRIGRAM, [[1, 2]], generation_config=config, **options)
    toys.assert_same(made, decode.generate(TRIGRAM, [[1, 2]], strategy=decode.Sample(), transform=chain, **options))
    scored = decode.score(TRIGRAM, [[1, 2]], made.tokens, transform=chain, key=options["key"], sampled=True)
    np.testing.assert_allclose(scored.token_scores, made.token_scores, atol=1e-5)


@pytest.mark.parametrize(
    "fields", [{"xtc": 0.5}, {"dry": {"multplier": 1}}, {"dry": [1, 0.5]}, {"top_n_sigma": math.inf}]
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} in the generation config"):
        decode.generate(TRIGRAM, [[1]], max_new_tokens=1, generation_config={"do_sample": True, **fields})
