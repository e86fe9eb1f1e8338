import collections
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys
from support.oracles.searches import assert_distributed, every_sequence, logprobs_along, next_logprobs, ordered_draws

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.decode import FinishReason

PROMPTS = [[1], [2, 0], [0, 1, 2], [3, 3], [1, 1]]


@pytest.mark.parametrize("ends", [(), (0, 3)])
def test_an_exhaustive_beam_equals_brute_force(ends):
    penalties = [1.0, 0.0, 2.0, -1.0, 0.5]
    for seed in range(4):
        table = toys.trigram_table(4, seed)
        beam = decode.Beam(64, num_return_sequences=64, length_penalty=penalties)
        out = decode.generate(toys.trigram(table), PROMPTS, max_new_tokens=3, strategy=beam, eos_token_id=ends)
        out = jax.device_get(out)
        for row, (prompt, penalty) in enumerate(zip(PROMPTS, penalties, strict=True)):
            scores = {
                tokens: total / len(tokens) ** penalty
                for tokens, total in every_sequence(table, prompt, 3, ends).items()
            }
            count, found = len(scores), list(map(tuple, out.tolist()[row]))
            assert sorted(found[:count]) == sorted(scores)
            np.testing.assert_allclose(out.scores[row, :count], [scores[tokens] for tokens in found[:count]], rtol=1e-5)
            np.testing.assert_allclose(out.scores[row, :count], sorted(scores.values(), reverse=True), rtol=1e-5)
            for n, tokens in enumerate(found[:count]):
                along = logprobs_along(table, prompt, tokens)
                np.testing.assert_allclose(out.token_scores[row, n, : len(tokens)], along, atol=1e-5)
                assert out.finish_reason[row, n] == (FinishReason.STOP if tokens[-1] in ends else FinishReason.LENGTH)
            assert found[count:] == [()] * (64 - count)
            assert (out.finish_reason[row, count:] == FinishReason.ERROR).all()
            assert np.isneginf(out.scores[row, count:]).all()


def test_several_end_ids_leave_every_beam_alive():
    table = toys.trigram_table(8, scale=0.1)
    table[..., [1, 2, 3]] += 5
    beam = decode.Beam(3, length_penalty=5.0, early_stopping="never")
    steps = list(decode.stream(toys.trigram(table), [4], max_new_tokens=6, strategy=beam, eos_token_id=(1, 2, 3)))
    assert len(steps) == 6
    for step in steps[:-1]:
        assert step.mask.all() and not step.finished.any()
        assert not np.isin(step.sequences, (1, 2, 3)).any()


def test_a_transform_sees_each_beams_own_history():
    table = toys.trigram_table(6, seed=1)
    transform = tx.chain(tx.repetition_penalty(1.5), tx.no_repeat_ngram(2))
    out = decode.generate(
        toys.trigram(table), PROMPTS, max_new_tokens=10, strategy=decode.Beam(4, 4), transform=transform
    )
    out = jax.device_get(out)
    for row, prompt in enumerate(PROMPTS):
        for n, tokens in enumerate(out.tolist()[row]):
            whole = prompt + tokens
            assert len(set(itertools.pairwise(whole))) == len(prompt) + 9
            raw = logprobs_along(table, prompt, tokens)
            repeated = [token in prompt + tokens[:at] for at, token in enumerate(tokens)]
            np.testing.assert_allclose(out.logprobs[row, n], raw, atol=1e-5)
            np.testing.assert_allclose(out.token_scores[row, n], np.where(repeated, 1.5 * raw, raw), atol=1e-5)
    np.testing.assert_allclose(out.scores, out.token_scores.sum(axis=-1) / 10, rtol=1e-5)


def plain_beam(table, prompt, width, budget, steer):
    """Beam search with no end id, where `steer(tokens, total)` ranks the candidates."""
    beams = [((), 0.0)]
    for _ in range(budget):
        candidates = [
            ((*tokens, token), total + logprob)
            for tokens, total in beams
            for token, logprob in enumerate(next_logprobs(table, (*prompt, *tokens)))
        ]
        beams = sorted(candidates, key=lambda candidate: -steer(*candidate))[:width]
    return sorted(beams, key=lambda beam: -beam[1])


def assert_beams(out, expected):
    assert out.tolist() == [[list(tokens) for tokens, _ in beams] for beams in expected]
    totals = [[total / len(tokens) for tokens, total in beams] for beams in expected]
    np.testing.assert_allclose(out.scores, totals, rtol=1e-5)


class Tally(tx.Transform):
    """Lowers each token by the number of times that this hypothesis has taken it, counted in its state."""

    def init(self, context):
        return jnp.zeros((*context.length.shape, 6))

    def update(self, tokens, token_scores, context):
        return context.state + jax.nn.one_hot(tokens, 6)

    def __call__(self, logits, context=None):
        return logits - context.state


def test_on_totals_steers_with_its_state_and_leaves_the_totals_alone():
    table = toys.trigram_table(6, seed=2)
    out = decode.generate(toys.trigram(table), PROMPTS, max_new_tokens=8, strategy=decode.Beam(3, 3, on_totals=Tally()))
    expected = [
        plain_beam(table, p, 3, 8, lambda tokens, total: total - tokens[:-1].count(tokens[-1])) for p in PROMPTS
    ]
    assert expected != [plain_beam(table, p, 3, 8, lambda tokens, total: total) for p in PROMPTS]
    assert_beams(out, expected)


def test_a_transforms_state_follows_parents():
    def run(transform):
        model = toys.trigram(toys.trigram_table(6, seed=2), eos_token_id=5)
        return decode.generate(model, PROMPTS, max_new_tokens=8, strategy=decode.Beam(3, 3), transform=transform)

    toys.assert_same(run(Tally()), run(tx.frequency_penalty(1.0)))


def test_on_totals_compares_across_beams():
    def near_the_best(totals, context):
        return jnp.where(totals >= totals.max(axis=(1, 2), keepdims=True) - 1.0, totals, -jnp.inf)

    beam = decode.Beam(4, on_totals=near_the_best)
    steps = list(decode.stream(toys.trigram(toys.trigram_table(6)), PROMPTS, max_new_tokens=6, strategy=beam))
    for step in steps:
        assert (step.totals >= step.totals.max(axis=1, keepdims=True) - 1.0)[step.mask].all()
    assert {int(count) for step in steps for count in step.mask.sum(axis=1)} == {1, 2, 3, 4}


def test_on_totals_cannot_bring_back_a_banned_token():
    beam = decode.Beam(3, 3, on_totals=lambda totals, context: jnp.zeros_like(totals))
    model = toys.trigram(toys.trigram_table(6))
    out = decode.generate(model, [1], max_new_tokens=1, strategy=beam, transform=tx.allow_tokens([2, 4]))
    assert sorted(out.tolist()[0]) == [[], [2], [4]]


def test_beam_sampling_keeps_the_best_of_a_draw_without_replacement():
    table = toys.trigram_table(5, seed=3, scale=0.4)

    def after(beams):
        """The distribution of the next two beams: the best of four candidates."""
        weights = {
            (*tokens, token): math.exp(logprobs_along(table, [1], (*tokens, token)).sum())
            for tokens in beams
            for token in range(5)
        }
        chances = collections.Counter()
        for drawn, chance in ordered_draws(weights, 4).items():
            chances[tuple(sorted(drawn, key=weights.get, reverse=True)[:2])] += chance
        return chances

    expected = collections.Counter()
    for beams, chance in after([()]).items():
        expected.update({last: chance * then for last, then in after(beams).items()})
    beam = decode.Beam(2, 2, do_sample=True)
    prompts = np.ones((4000, 1), int)
    out = decode.generate(toys.trigram(table), prompts, max_new_tokens=2, strategy=beam, key=jax.random.key(0))
    assert_distributed([tuple(map(tuple, results)) for results in out.tolist()], expected)


def test_beam_sampling_from_a_config_survives_a_tight_cut():
    table = toys.trigram_table(8, scale=0.1)
    table[..., [1, 2]] += 5
    config = {"num_beams": 2, "do_sample": True, "eos_token_id": [1, 2], "length_penalty": 5.0}
    config |= {"early_stopping": "never", "max_new_tokens": 6, "top_k": 1, "top_p": 1e-6}
    out = decode.generate(toys.trigram(table), [4], generation_config=config, key=jax.random.key(0))
    assert out.lengths.tolist() == [[6]]


def test_beam_sampling_at_a_low_temperature_keeps_finite_scores():
    out = decode.generate(
        toys.trigram(toys.trigram_table(6)),
        [1],
        max_new_tokens=200,
        strategy=decode.Beam(2, 2, do_sample=True),
        transform=tx.temperature(0.05),
        key=jax.random.key(0),
    )
    assert out.lengths.tolist() == [[200, 200]]
    np.testing.assert_allclose(out.scores, np.asarray(out.total_logprob) / 0.05 / 200, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_beams": 0}, ValueError, "num_beams must be at least 1, got 0"),
        ({"num_beams": 2.5}, TypeError, "num_beams must be an int, got 2.5"),
        ({"num_return_sequences": 5}, ValueError, r"num_return_sequences \(5\) must be at most num_beams \(4\)"),
        ({"early_stopping": "always"}, ValueError, "True, False or 'never', got 'always'"),
        ({"length_penalty": math.nan}, ValueError, "length_penalty must be finite"),
        ({"length_penalty": "1"}, TypeError, "length_penalty must be a number"),
        ({"do_sample": "yes"}, TypeError, "do_sample must be True or False"),
        ({"on_totals": 3}, TypeError, "on_totals must be a function"),
    ],
)
def test_bad_settings_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        decode.Beam(**{"num_beams": 4, **arguments})
