"""Settings for every built-in transform, and random logits and histories to try them on."""

import dataclasses
import functools

import jax
import numpy as np

from jaxgen import transforms as tx
from support.oracles.formulas import History

ENDS = (3, 5)
PROMPTS, HYPOTHESES = 4, 6

SETTINGS = {
    "temperature": [0.7, 2.5, 1.0, 0.0],
    "top_k": [5, 1, 17, 0],
    "top_p": [0.9, 0.3, 0.02, 1.0],
    "min_p": [0.1, 0.5, 0.01, 0.0],
    "epsilon": [0.02, 3e-4, 0.9, 0.0],
    "eta": [0.02, 3e-4, 0.9, 0.0],
    "top_h": [0.4, 0.9, 0.01, 0.7],
    "typical": [0.9, 0.3, 0.02, 1.0],
    "top_n_sigma": [1.0, 0.3, 2.5, 0.0],
    "p_less": None,
    "dry": [0.8, 0.1, 2.0, 0.0],
    "repetition_penalty": [1.3, 0.6, 5.0, 1.0],
    "source_repetition_penalty": [1.3, 0.6, 5.0, 1.0],
    "presence_penalty": [0.5, -1.0, 2.0, 0.0],
    "frequency_penalty": [0.5, -1.0, 2.0, 0.0],
    "no_repeat_ngram": [2, 1, 3, 0],
    "source_no_repeat_ngram": [2, 1, 3, 0],
    "bad_words": [[[1, 2], [3], [7], [0, 3]], [[0, 0, 4], [2, 9]], [[0], [1, 1, 1, 1], [1, 5]], []],
    "sequence_bias": [
        {(7,): 1.5, (1, 7): -4.0, (0, 2, 8): 2.0},
        {(7,): -2.0, (3,): 3.0},
        {(2, 4): -np.inf, (0, 0): 1.0},
        {(1, 7): 0.5},
    ],
    "suppress_tokens": [[0, 3, 19], [7], [1, 2, 4, 6, 8], []],
    "suppress_at_start": [[0, 3, 19], [7], [1, 2, 4, 6, 8], []],
    "allow_tokens": [[0, 3, 19], [7, 8], [1, 2, 4, 6, 8], [10, 11, 12]],
    "min_new_tokens": [3, 1, 50, 0],
    "min_length": [5, 12, 50, 0],
    "force_first": [4, 0, 19, 3],
    "force_last": [[3], [3, 5], [19], [0]],
    "exponential_length_decay": [(1, 1.5), (0, 0.8), (4, 3.0), (2, 1.0)],
    "renormalize": None,
    "remove_invalid": None,
}
"""One setting for each prompt, or `None` for a transform that takes none."""


def arguments(name, prompt):
    return () if SETTINGS[name] is None else (SETTINGS[name][prompt],)


def shared(name, prompt=0):
    """The transform with one prompt's setting for all."""
    return getattr(tx, name)(*arguments(name, prompt))


def per_prompt(name):
    """The transform with each prompt's own setting."""
    settings = SETTINGS[name]
    if name == "sequence_bias":
        settings = {ids: [biases.get(ids, 0.0) for biases in settings] for ids in set().union(*settings)}
    if name == "exponential_length_decay":
        settings = tuple(zip(*settings, strict=True))
    return getattr(tx, name)(*([] if settings is None else [settings]))


@jax.jit
def call(transform, logits, context=None):
    return transform(logits, context)


def random_logits(vocab, scale=2.0, seed=0):
    return np.random.default_rng(seed).normal(0, scale, (PROMPTS, HYPOTHESES, vocab)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Histories:
    """The same `[PROMPTS][HYPOTHESES]` histories, one by one and as a padded context."""

    rows: list
    context: tx.Context


@functools.cache
def histories(with_source=True):
    """Histories of few distinct ids, so that n-grams recur. The filler is one of those ids, on either side."""
    rng = np.random.default_rng(1)

    def ids(count):
        return rng.integers(0, 3, count).tolist()

    rows = []
    for prompt_length, source_length in zip([1, 6, 1, 9], [7, 2, 12, 5], strict=True):
        prompt, source = ids(prompt_length), ids(source_length)
        source = source if with_source else prompt
        rows.append([History(prompt, ids(count), source, 1 + count % 2, ENDS) for count in (0, 1, 2, 5, 8, 11)])

    def padded(sequences, width):
        tokens, mask = np.ones((len(sequences), width), int), np.zeros((len(sequences), width), bool)
        for row, sequence in enumerate(sequences):
            start = rng.integers(width - len(sequence) + 1)
            tokens[row, start : start + len(sequence)], mask[row, start : start + len(sequence)] = sequence, True
        return tokens, mask

    tokens, mask = padded([history.tokens for row in rows for history in row], 24)
    source, source_mask = padded([row[0].source for row in rows], 14) if with_source else (None, None)
    context = jax.jit(tx.Context.from_tokens)(
        tokens.reshape(PROMPTS, HYPOTHESES, -1),
        mask.reshape(PROMPTS, HYPOTHESES, -1),
        num_generated=np.array([[len(history.generated) for history in row] for row in rows]),
        remaining=np.array([[history.remaining for history in row] for row in rows]),
        eos_token_ids=np.array(ENDS),
        source=source,
        source_mask=source_mask,
    )
    return Histories(rows, jax.device_get(context))


def assert_logits_equal(actual, expected):
    """The same tokens are banned, and the others are close."""
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False)
