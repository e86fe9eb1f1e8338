"""Every strategy, and what searches of a `trigram_table` must find, worked out in plain Python."""

import collections

import numpy as np
from scipy import stats

from jaxgen import decode

STRATEGIES = {
    "greedy": decode.Greedy(),
    "sample": decode.Sample(3),
    "beam": decode.Beam(3, num_return_sequences=2),
    "beam_sample": decode.Beam(3, num_return_sequences=3, do_sample=True),
    "diverse_beam": decode.DiverseBeam(4, 2, 0.7, num_return_sequences=3),
    "stochastic_beam": decode.StochasticBeam(3),
}


def next_logprobs(table, history):
    before, last = (0, *history)[-2:]
    return table[before, last].astype(np.float64)


def logprobs_along(table, prompt, tokens):
    return np.array([next_logprobs(table, (*prompt, *tokens[:at]))[token] for at, token in enumerate(tokens)])


def every_sequence(table, prompt, budget, ends=()):
    """The total log-probability of each continuation that ends with an end id or fills the budget."""
    running, ended = {(): 0.0}, {}
    for _ in range(budget):
        grown = {
            (*tokens, token): total + logprob
            for tokens, total in running.items()
            for token, logprob in enumerate(next_logprobs(table, (*prompt, *tokens)))
            if logprob > -np.inf
        }
        ended |= {tokens: total for tokens, total in grown.items() if tokens[-1] in ends}
        running = {tokens: total for tokens, total in grown.items() if tokens not in ended}
    return ended | running


def ordered_draws(probabilities, count):
    """The probability of each ordered draw of `count` outcomes without replacement."""
    draws = {(): 1.0}
    for _ in range(count):
        draws = {
            (*drawn, outcome): chance * p / sum(q for other, q in probabilities.items() if other not in drawn)
            for drawn, chance in draws.items()
            for outcome, p in probabilities.items()
            if outcome not in drawn
        }
    return draws


def assert_distributed(outcomes, probabilities):
    """A chi-squared test at 0.001, with the rare outcomes pooled. An impossible outcome fails at once."""
    counts = collections.Counter(outcomes)
    possible = [outcome for outcome, p in probabilities.items() if p > 0]
    assert counts.keys() <= set(possible)
    seen = np.array([counts[outcome] for outcome in possible])
    expected = np.array([probabilities[outcome] for outcome in possible], np.float64)
    np.testing.assert_allclose(expected.sum(), 1, rtol=1e-4)
    expected *= seen.sum() / expected.sum()
    if (rare := expected < 5).any():
        seen, expected = (np.append(values[~rare], values[rare].sum()) for values in (seen, expected))
    assert stats.chisquare(seen, expected).pvalue > 1e-3
