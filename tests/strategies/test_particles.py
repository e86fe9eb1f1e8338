"""Particles against the enumeration of a trigram model."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracles.searches import every_sequence, logprobs_along
from support.toys import assert_same, row, transformer, trigram, trigram_table

from jaxgen import decode

END, PROMPT, BUDGET, RUNS = 0, [1, 2], 4, 3000
TABLE = trigram_table(4, seed=1, scale=0.8)
# By the last token and the next: nothing may follow 3, 1 may not follow itself, and 2 earns a reward.
BONUS = np.zeros((4, 4), np.float32)
BONUS[:, 2], BONUS[3], BONUS[1, 1] = 0.8, -np.inf, -np.inf


def tilt(logits, context):
    return logits + jnp.asarray(BONUS)[context.last_token]


def run(threshold, runs=RUNS, transform=tilt):
    settings = {"max_new_tokens": BUDGET, "transform": transform, "key": jax.random.key(0)}
    strategy = decode.Particles(6, threshold)
    return decode.generate(trigram(TABLE, eos_token_id=END), np.tile(PROMPT, (runs, 1)), strategy=strategy, **settings)


@pytest.mark.parametrize("threshold", [0.0, 0.5, 1.0])
def test_weights_are_unbiased_for_each_sequence_and_for_the_total(threshold):
    target = {s: np.exp(total) for s, total in every_sequence(TABLE + BONUS, PROMPT, BUDGET, (END,)).items()}
    assert {len(sequence) for sequence in target} == {1, 2, 3, 4}
    out = run(threshold)
    weights = np.exp(np.asarray(out.scores, np.float64)) / 6
    estimates = collections.defaultdict(lambda: np.zeros(RUNS))
    for index, sequences in enumerate(out.tolist()):
        for sequence, weight in zip(sequences, weights[index], strict=True):
            if weight > 0:
                estimates[tuple(sequence)][index] += weight
    assert estimates.keys() == target.keys()
    for estimate, truth in [(weights.sum(1), sum(target.values())), *((estimates[s], target[s]) for s in target)]:
        assert abs(estimate.mean() - truth) < 4 * estimate.std() / RUNS**0.5
    assert weights.sum(1).std() / RUNS**0.5 < 0.02 * sum(target.values())
    np.testing.assert_array_equal(weights == 0, out.finish_reason == decode.FinishReason.ERROR)


def test_resampling_replaces_the_dead():
    dead = [float(np.isneginf(run(threshold).scores).mean()) for threshold in (0.0, 1.0)]
    assert dead[0] > 0.1
    assert dead[1] < dead[0] / 3


def test_token_scores_are_not_renormalised():
    out = row(run(1.0), 0)
    for n, tokens in enumerate(out.tolist()[0]):
        for field, table in ((out.token_scores, TABLE + BONUS), (out.logprobs, TABLE)):
            np.testing.assert_allclose(field[0, n, : len(tokens)], logprobs_along(table, PROMPT, tokens), atol=1e-5)


def test_a_run_in_which_all_die_has_no_weight_and_no_nan():
    out = run(1.0, runs=1, transform=lambda logits, context: jnp.full_like(logits, -jnp.inf))
    assert np.isneginf(out.scores).all()
    assert (out.finish_reason == decode.FinishReason.ERROR).all()


def test_caches_follow_resampling_and_the_stream_says_how():
    model, prompts = transformer(), [[5, 6, 7], [8]]
    settings = {"max_new_tokens": 8, "strategy": decode.Particles(4, 1.0), "key": jax.random.key(1)}
    settings["transform"] = lambda logits, context: 2 * logits
    out = decode.generate(model, prompts, **settings)
    scores = decode.score(model, prompts, out.tokens, target_mask=out.mask)
    np.testing.assert_allclose(out.logprobs, scores.logprobs, atol=1e-4)

    steps, before, moves = decode.stream(model, prompts, **settings), np.zeros((2, 4, 0), int), 0
    for step in steps:
        np.testing.assert_array_equal(step.sequences[..., :-1], np.take_along_axis(before, step.parents[..., None], 1))
        before, moves = step.sequences, moves + (step.parents != np.arange(4)).sum()
    assert moves
    assert_same(steps.result(), out)


@pytest.mark.parametrize(("arguments", "message"), [((0,), "num_particles"), ((4, 1.5), "ess_threshold.*at most 1")])
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        decode.Particles(*arguments)
