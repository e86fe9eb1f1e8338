"""Greedy and beam search against transformers, which gets each prompt alone and unpadded."""

import collections
import functools

import jax
import numpy as np
import pytest
import torch
import transformers
from support import oracle, toys
from support.grids import grid

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.decode import FinishReason

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(0, toys.VOCAB, length).tolist() for length in (1, 4, 9, 14, 2, 7)]
PENALTIES = [1.0, 0.0, 2.0, -1.0, 0.6, -0.3]
PADDINGS = [("left", 0), ("right", toys.EOS), ("left", 10**6)]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_greedy(kind):
    pair, reasons = oracle.tiny(kind), set()
    for (side, filler), ends in zip(PADDINGS, ([3, 11], [5, 17], [20, 8]), strict=True):
        settings = {"max_new_tokens": 12, "eos_token_id": ends}
        out = decode.generate(pair.ours, **toys.padded(PROMPTS, side, filler), **settings)
        oracle.assert_matches(out, pair.theirs, PROMPTS, **settings)
        reasons.update(np.ravel(out.finish_reason))
    assert reasons == {FinishReason.STOP, FinishReason.LENGTH}


@functools.cache
def common_tokens(kind):
    """The model's favourite tokens, which as end ids really occur."""
    runs = [oracle.generate_alone(oracle.tiny(kind).theirs, prompt, max_new_tokens=8)[0] for prompt in PROMPTS]
    return [token for token, _ in collections.Counter(token for run in runs for token in run.tokens).most_common()]


@pytest.mark.parametrize(
    ("kind", "beams", "results", "early_stopping", "ends"),
    [
        ("llama", 2, 1, False, 1),
        ("llama", 4, 4, True, 1),
        ("llama", 3, 2, "never", 3),
        pytest.param("llama", 10, 10, False, 2, marks=pytest.mark.slow),
        ("gpt2", 4, 3, False, 3),
        pytest.param("gpt2", 2, 2, "never", 1, marks=pytest.mark.slow),
        ("gpt2", 9, 4, True, 1),
    ],
)
def test_beam(kind, beams, results, early_stopping, ends):
    pair, reasons = oracle.tiny(kind), set()
    search = {"num_beams": beams, "num_return_sequences": results, "early_stopping": early_stopping}
    for turn in range(3):
        penalties = np.roll(PENALTIES, turn + beams).tolist()
        settings = {"max_new_tokens": 12 - turn, "eos_token_id": common_tokens(kind)[2 * turn :][:ends]}
        inputs = toys.padded(PROMPTS, *PADDINGS[turn])
        out = decode.generate(pair.ours, **inputs, **settings, strategy=decode.Beam(**search, length_penalty=penalties))
        for index, (prompt, penalty) in enumerate(zip(PROMPTS, penalties, strict=True)):
            row = toys.row(out, index)
            oracle.assert_matches(row, pair.theirs, [prompt], **settings, **search, length_penalty=penalty)
        reasons.update(np.ravel(out.finish_reason))
    assert reasons == {FinishReason.STOP, FinishReason.LENGTH}


@pytest.mark.parametrize(("beams", "kind"), [(1, "processed"), (3, "raw"), (3, "processed")])
def test_logits_follow_each_results_own_path(beams, kind):
    pair = oracle.tiny("llama")
    out = decode.generate(
        pair.ours,
        PROMPTS,
        max_new_tokens=10,
        strategy=decode.Beam(beams, beams) if beams > 1 else decode.Greedy(),
        transform=tx.chain(tx.repetition_penalty(1.4), tx.no_repeat_ngram(2)),
        return_logits=kind,
        top_logprobs=3,
    )
    out = jax.device_get(out)
    settings = {"max_new_tokens": 10, "num_beams": beams, "num_return_sequences": beams}
    settings |= {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2}
    oracle.assert_matches(out, pair.theirs, PROMPTS, **settings)
    outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    for row, prompt in enumerate(PROMPTS):
        ids = torch.tensor([prompt])
        theirs = pair.theirs.generate(ids, attention_mask=torch.ones_like(ids), **settings, **outputs)
        for n, at in np.argwhere(out.mask[row]):
            beam = theirs.beam_indices[n, at] if beams > 1 else 0
            expected = (theirs.logits if kind == "raw" else theirs.scores)[at][beam]
            np.testing.assert_allclose(out.logits[row, n, at], expected, atol=1e-4, rtol=1e-4)
            top = theirs.logits[at][beam].log_softmax(-1).topk(3)
            np.testing.assert_array_equal(out.top_tokens[row, n, at], top.indices)
            np.testing.assert_allclose(out.top_logprobs[row, n, at], top.values, atol=1e-4)
    assert not out.logits[~out.mask].any() and not out.top_logprobs[~out.mask].any()


def sums_to_a_multiple(modulus, context):
    return (context.tokens * context.mask).sum(axis=-1) % modulus == 0


class SumsToAMultiple(transformers.StoppingCriteria):
    def __init__(self, modulus):
        self.modulus = modulus

    def __call__(self, input_ids, scores, **_):
        return input_ids.sum(-1) % self.modulus == 0


@pytest.mark.parametrize("beams", [1, 3])
def test_stop_when_is_a_stopping_criterion(beams):
    pair, stopped = oracle.tiny("llama"), 0
    for modulus in (5, 11, 17):
        out = decode.generate(
            pair.ours,
            **toys.padded(PROMPTS, filler=7),
            max_new_tokens=10,
            strategy=decode.Beam(beams, beams) if beams > 1 else decode.Greedy(),
            stop_when=jax.tree_util.Partial(sums_to_a_multiple, modulus),
        )
        out = jax.device_get(out)
        for row, prompt in enumerate(PROMPTS):
            criteria = transformers.StoppingCriteriaList([SumsToAMultiple(modulus)])
            settings = {"max_new_tokens": 10, "num_beams": beams, "num_return_sequences": beams}
            references = oracle.generate_alone(pair.theirs, prompt, **settings, stopping_criteria=criteria)
            for n, reference in enumerate(references):
                stops = [
                    length
                    for length in range(1, len(reference.tokens) + 1)
                    if sum(prompt + reference.tokens[:length]) % modulus == 0
                    or reference.tokens[length - 1] == toys.EOS
                ]
                assert out.tolist()[row][n] == reference.tokens[: min(stops, default=10)]
                assert out.finish_reason[row, n] == (FinishReason.STOP if stops else FinishReason.LENGTH)
                np.testing.assert_allclose(out.scores[row, n], reference.score, atol=1e-4)
                stopped += bool(stops) and toys.EOS not in reference.tokens
    assert stopped >= 6


@pytest.mark.filterwarnings("ignore:.*past the")
@pytest.mark.parametrize(
    "strategy",
    [
        decode.Greedy(),
        decode.Beam(3, 3),
        *(pytest.param(s, marks=pytest.mark.slow) for s in (decode.Sample(2), decode.Beam(9, 2))),
    ],
    ids=["greedy", "beam", "sample", "wide_beam"],
)
def test_a_prompt_read_in_chunks_and_a_budget_that_outgrows_the_first_spans(strategy):
    pair = oracle.tiny("llama")
    prompts = [np.random.default_rng(length).integers(0, toys.VOCAB, length).tolist() for length in (600, 321, 3)]
    arguments = {"max_new_tokens": 270, "strategy": strategy, "eos_token_id": (), "key": jax.random.key(0)}
    out = decode.generate(pair.ours, **toys.padded(prompts), **arguments)
    for row, prompt in enumerate(prompts):
        tokens = torch.tensor(out.tolist()[row])
        with torch.no_grad():
            logits = pair.theirs(torch.cat([torch.tensor([prompt] * len(tokens)), tokens], dim=1)).logits
        expected = logits[:, len(prompt) - 1 : -1].log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        np.testing.assert_allclose(np.asarray(out.logprobs)[row], expected, atol=5e-4)


@pytest.mark.filterwarnings("ignore:.*past the")
@pytest.mark.parametrize(
    ("name", "held", "length"),
    grid(
        [(name, *lengths) for name in ("llama", "mistral", "qwen3_5") for lengths in ((15, 505), (0, 1030))],
        [("mistral", 15, 505), ("qwen3_5", 0, 1030)],
    ),
)
def test_long_chunks(name, held, length):
    pair, prompt = oracle.tiny(name), np.random.default_rng(0).integers(0, toys.VOCAB, (1, length))
    prefix = decode.prefill(pair.ours, prompt[:, :held]) if held else None
    out = decode.generate(pair.ours, prompt[:, held:], prefix=prefix, max_new_tokens=4, eos_token_id=())
    tokens = torch.tensor(out.tolist()[0])
    with torch.no_grad():
        logits = pair.theirs(torch.cat([torch.tensor(prompt), tokens], dim=1)).logits
    expected = logits[:, length - 1 : -1].log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    np.testing.assert_allclose(np.asarray(out.logprobs)[0], expected, atol=5e-4)
