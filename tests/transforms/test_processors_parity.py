"""Each transform against transformers' processor: on its own, and inside greedy and beam search."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from support import oracle, toys
from support.grids import grid
from support.oracles.formulas import History
from support.transform_cases import (
    HYPOTHESES,
    PROMPTS,
    arguments,
    assert_logits_equal,
    call,
    histories,
    per_prompt,
    random_logits,
)
from transformers.generation import logits_process as hf

from jaxgen import decode
from jaxgen import transforms as tx

TRUNCATIONS = {
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
    "epsilon": hf.EpsilonLogitsWarper,
    "eta": hf.EtaLogitsWarper,
    "typical": hf.TypicalLogitsWarper,
}

PROCESSORS = {
    **{name: lambda h, value, make=make: make(value) for name, make in TRUNCATIONS.items()},
    "temperature": lambda h, t: hf.TemperatureLogitsWarper(t),
    "top_h": lambda h, share: hf.TopHLogitsWarper(share),
    "repetition_penalty": lambda h, penalty: hf.RepetitionPenaltyLogitsProcessor(penalty),
    "source_repetition_penalty": lambda h, p: hf.EncoderRepetitionPenaltyLogitsProcessor(p, torch.tensor([h.source])),
    "no_repeat_ngram": lambda h, n: hf.NoRepeatNGramLogitsProcessor(n),
    "source_no_repeat_ngram": lambda h, n: hf.EncoderNoRepeatNGramLogitsProcessor(n, torch.tensor([h.source])),
    "bad_words": lambda h, words: hf.NoBadWordsLogitsProcessor(words, list(h.ends)),
    "sequence_bias": lambda h, biases: hf.SequenceBiasLogitsProcessor(biases),
    "suppress_tokens": lambda h, ids: hf.SuppressTokensLogitsProcessor(ids),
    "suppress_at_start": lambda h, ids: hf.SuppressTokensAtBeginLogitsProcessor(ids, len(h.prompt)),
    "min_new_tokens": lambda h, count: hf.MinNewTokensLengthLogitsProcessor(len(h.prompt), count, list(h.ends)),
    "min_length": lambda h, count: hf.MinLengthLogitsProcessor(count, list(h.ends)),
    "force_first": lambda h, token: hf.ForcedBOSTokenLogitsProcessor(token),
    "force_last": lambda h, ids: hf.ForcedEOSTokenLogitsProcessor(len(h.tokens) + h.remaining, ids),
    "exponential_length_decay": lambda h, pair: hf.ExponentialDecayLengthPenalty(pair, list(h.ends), len(h.prompt)),
    "renormalize": lambda h: hf.LogitNormalization(),
    "remove_invalid": lambda h: hf.InfNanRemoveLogitsProcessor(),
}
"""Each makes transformers' processor from a `History` and the arguments of our transform."""


def flat_and_peaked(vocab):
    """Flat rows need a search of the whole vocabulary, peaked ones do not, and a batch may hold both."""
    mixed = random_logits(vocab, np.geomspace(0.3, 8, HYPOTHESES)[:, None], seed=2)
    banned = np.random.default_rng(3).random(mixed.shape) < 0.4
    return [random_logits(vocab, 0.5), random_logits(vocab, 10.0, seed=1), mixed, np.where(banned, -np.inf, mixed)]


def assert_equals_processor(ours, processor, logits, tokens=(0,)):
    """Compares one row with the processor's. Only a token whose fate turns on rounding may differ."""
    # In float32, top-h loses most digits of a peaked row's entropy.
    dtype = torch.float64 if isinstance(processor, hf.TopHLogitsWarper) else torch.float32

    def theirs(values):
        return processor(torch.tensor([tokens]), torch.tensor(values[None], dtype=dtype))[0].numpy()

    expected = theirs(logits)
    if (differs := np.isinf(ours) != np.isinf(expected)).any():
        nudges = np.random.default_rng(0).uniform(-4e-6, 4e-6, (50, len(logits)))
        flips = np.any([np.isinf(theirs(logits + nudge)) != np.isinf(expected) for nudge in nudges], axis=0)
        assert not (differs & ~flips).any()
    assert_logits_equal(ours[~differs], expected[~differs])


@pytest.mark.parametrize("vocab", [20, 3000])
@pytest.mark.parametrize("name", PROCESSORS)
def test_equals_the_processor_on_random_logits_and_histories(name, vocab):
    past = histories()
    for logits in flat_and_peaked(vocab):
        ours = np.asarray(call(per_prompt(name), logits, past.context))
        # The last prompt's setting is mostly one that turns the rule off, which transformers' processors refuse.
        for prompt, n in np.ndindex(PROMPTS - 1, HYPOTHESES):
            history = past.rows[prompt][n]
            processor = PROCESSORS[name](history, *arguments(name, prompt))
            assert_equals_processor(ours[prompt, n], processor, logits[prompt, n], history.tokens)


@pytest.mark.parametrize(("name", "setting"), list(zip(TRUNCATIONS, [2, 0.3, 0.8, 0.3, 0.9, 0.2], strict=True)))
@pytest.mark.parametrize("keep", [3, 100])
def test_min_tokens_to_keep_equals_the_processors(name, setting, keep):
    for logits in flat_and_peaked(3000):
        ours = np.asarray(call(getattr(tx, name)(setting, keep), logits))
        for row in np.ndindex(PROMPTS, HYPOTHESES):
            assert_equals_processor(ours[row], TRUNCATIONS[name](setting, min_tokens_to_keep=keep), logits[row])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("k", [1, 64, 65, 1024, 1025, 2999, 5000])
def test_top_k_of_any_size_equals_the_processor(k, traced):
    for logits in flat_and_peaked(3000):
        ours = _with_traced_k(k, logits) if traced else call(tx.top_k(k), logits)
        np.testing.assert_array_equal(ours, hf.TopKLogitsWarper(k)(None, torch.tensor(logits)))


@jax.jit
def _with_traced_k(k, logits):
    return tx.top_k(k)(logits)


STEPS = 10
ENDS = (toys.EOS, 9)
INPUTS = [[7], [4, 11, 4, 17, 20, 6, 6, 13, 2, 21, 15, 10]]

IN_SEARCH = {
    "top_k": (4,),
    "top_p": (0.7,),
    "min_p": (0.2,),
    "epsilon": (0.04,),
    "eta": (0.2,),
    "typical": (0.5,),
    "temperature": (0.6,),
    "top_h": (0.7,),
    "repetition_penalty": (1.8,),
    "source_repetition_penalty": (1.8,),
    "no_repeat_ngram": (1,),
    "source_no_repeat_ngram": (1,),
    "bad_words": ([[3], [8], [1], [5], *([a, b] for a in range(0, 24, 2) for b in range(0, 24, 3))],),
    "sequence_bias": ({(5,): 1.5, (5, 5): -9.0, (5, 12): 4.0, (5, 12, 1): 6.0},),
    "suppress_tokens": (list(range(0, 24, 2)),),
    "suppress_at_start": (list(range(4, 20)),),
    "min_new_tokens": (7,),
    "min_length": (16,),
    "force_first": (19,),
    "force_last": ([3],),
    "exponential_length_decay": ((1, 1.7),),
    "renormalize": (),
    "remove_invalid": (),
}


class OneEach(tx.Transform):
    """Gives each run of `len(INPUTS)` prompts a transform of its own, so that one compilation serves them all."""

    transforms: list

    def __call__(self, logits, context):
        results = [transform(logits, context) for transform in self.transforms]
        size = len(INPUTS)
        return jnp.concatenate([result[size * i : size * (i + 1)] for i, result in enumerate(results)])


@functools.cache
def generated(kind, beams):
    transforms = [getattr(tx, name)(*settings) for name, settings in IN_SEARCH.items()]
    return decode.generate(
        oracle.tiny(kind).ours,
        **toys.padded(INPUTS * len(transforms), filler=6),
        max_new_tokens=STEPS,
        eos_token_id=ENDS,
        strategy=decode.Beam(beams, num_return_sequences=2) if beams > 1 else decode.Greedy(),
        transform=OneEach(transforms),
    )


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize(
    ("kind", "beams"), grid([("gpt2", 1), ("gpt2", 3), ("t5", 1), ("t5", 3)], [("gpt2", 3), ("t5", 1)])
)
def test_equals_the_processor_end_to_end(kind, beams, name):
    search = {"num_beams": beams, "num_return_sequences": min(beams, 2), "eos_token_id": list(ENDS)}
    for row, ids in enumerate(INPUTS, list(IN_SEARCH).index(name) * len(INPUTS)):
        history = History([0] if kind == "t5" else ids, [], ids, STEPS, ENDS)
        processors = transformers.LogitsProcessorList([PROCESSORS[name](history, *IN_SEARCH[name])])
        ours, theirs = toys.row(generated(kind, beams), row), oracle.tiny(kind).theirs
        oracle.assert_matches(ours, theirs, [ids], max_new_tokens=STEPS, logits_processor=processors, **search)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_each_transform_that_can_changes_those_results(kind):
    scores = np.concatenate([generated(kind, beams).scores for beams in (1, 3)], axis=1).reshape(len(IN_SEARCH), -1)
    unchanged = {name for name, row in zip(IN_SEARCH, scores, strict=True) if np.allclose(row, scores[-1])}
    assert unchanged == {"renormalize", "remove_invalid"}
