import collections

import numpy as np
import pytest
from support import toys
from support.oracles.searches import next_logprobs

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.decode import FinishReason

PROMPTS = [[1], [2, 0], [0, 1, 2], [4, 4], [5, 1]]
PENALTIES = [0.0, 0.3, 1.0, 3.0, 100.0]


def ranked(table, prompt, beams, penalty, taken):
    """One group's candidates, by total less the Hamming penalty."""
    candidates = [
        ((*tokens, token), total + logprob)
        for tokens, total in beams
        for token, logprob in enumerate(next_logprobs(table, (*prompt, *tokens)))
    ]
    return sorted(candidates, key=lambda candidate: penalty * taken[candidate[0][-1]] - candidate[1])


def the_paper(table, prompt, groups, size, penalty, budget):
    """Algorithm 1 of Vijayakumar et al. 2016. Yields the beams of all groups at each step."""
    beams = [[((), 0.0)]] * groups
    for _ in range(budget):
        taken = collections.Counter()
        for group in range(groups):
            beams[group] = ranked(table, prompt, beams[group], penalty, taken)[:size]
            taken.update(tokens[-1] for tokens, _ in beams[group])
        yield [beam for group in beams for beam in group]


@pytest.mark.parametrize(("groups", "size"), [(3, 2), pytest.param(3, 1, marks=pytest.mark.slow)])
def test_beams_and_results_are_the_papers(groups, size):
    width, compared = groups * size, 0
    for seed in range(4):
        table = toys.trigram_table(8, seed)
        strategy = decode.DiverseBeam(width, groups, PENALTIES, num_return_sequences=width, length_penalty=0.0)
        run = decode.stream(toys.trigram(table), PROMPTS, max_new_tokens=6, strategy=strategy)
        steps, out = list(run), run.result()
        for row, (prompt, penalty) in enumerate(zip(PROMPTS, PENALTIES, strict=True)):
            *before, last = the_paper(table, prompt, groups, size, penalty, 6)
            for step, beams in zip(steps[:-1], before, strict=True):
                assert step.sequences[row].tolist() == [list(tokens) for tokens, _ in beams]
                np.testing.assert_allclose(step.totals[row], [total for _, total in beams], rtol=1e-5)
            assert len(set(map(tuple, out.tolist()[row]))) == width
            assert (np.asarray(out.finish_reason)[row] == FinishReason.LENGTH).all()
            if len(set(last)) == width:
                compared += 1
                last.sort(key=lambda beam: -beam[1])
                assert out.tolist()[row] == [list(tokens) for tokens, _ in last]
                np.testing.assert_allclose(np.asarray(out.scores)[row], [total for _, total in last], rtol=1e-5)
    assert compared >= 10


def with_an_end(table, prompt, groups, size, penalty, budget, end, length_penalty, early_stopping):
    """The paper's steps, where each group keeps finished sequences and stops as transformers' beam search does."""
    beams, finished = [[((), 0.0)]] * groups, [{} for _ in range(groups)]
    for length in range(1, budget + 1):
        taken = collections.Counter()
        for group in range(groups):
            held = {tokens for earlier in finished[:group] for tokens in earlier}
            candidates = [one for one in ranked(table, prompt, beams[group], penalty, taken) if one[0] not in held]
            for tokens, total in candidates[:size]:
                if tokens[-1] == end or length == budget:
                    finished[group][tokens] = total / length**length_penalty
            finished[group] = dict(sorted(finished[group].items(), key=lambda item: -item[1])[:size])
            beams[group] = [candidate for candidate in candidates if candidate[0][-1] != end][:size]
            taken.update(tokens[-1] for tokens, _ in beams[group])
            if beams[group] and len(finished[group]) == size:
                best = max(total for _, total in beams[group]) / length**length_penalty
                if early_stopping or best <= min(finished[group].values()):
                    beams[group] = []
    return sorted((item for group in finished for item in group.items()), key=lambda item: -item[1])


@pytest.mark.parametrize("early_stopping", [False, True])
def test_groups_finish_as_beam_search_does(early_stopping):
    for seed, length_penalty in enumerate([1.0, 0.0, 2.0, -0.5] * 2):
        table = toys.trigram_table(8, seed)
        table[..., 3] += 1
        table -= np.log(np.exp(table).sum(axis=-1, keepdims=True))
        strategy = decode.DiverseBeam(6, 3, PENALTIES, 6, length_penalty, early_stopping)
        out = decode.generate(toys.trigram(table, eos_token_id=3), PROMPTS, max_new_tokens=6, strategy=strategy)
        for row, (prompt, penalty) in enumerate(zip(PROMPTS, PENALTIES, strict=True)):
            expected = with_an_end(table, prompt, 3, 2, penalty, 6, 3, length_penalty, early_stopping)
            assert out.tolist()[row] == [list(tokens) for tokens, _ in expected]
            np.testing.assert_allclose(np.asarray(out.scores)[row], [score for _, score in expected], rtol=1e-5)


def test_one_group_is_beam_search():
    model = toys.trigram(toys.trigram_table(8), eos_token_id=3)
    one_group = decode.generate(model, PROMPTS, max_new_tokens=8, strategy=decode.DiverseBeam(3, 1, 5.0, 3))
    toys.assert_same(one_group, decode.generate(model, PROMPTS, max_new_tokens=8, strategy=decode.Beam(3, 3)))


def test_groups_do_not_repeat_the_few_allowed_continuations():
    model, strategy = toys.trigram(toys.trigram_table(8)), decode.DiverseBeam(4, 2, 0.5, 4)
    out = decode.generate(model, [1], max_new_tokens=1, strategy=strategy, transform=tx.allow_tokens([2, 4, 6]))
    assert sorted(out.tolist()[0]) == [[], [2], [4], [6]]
    assert out.finish_reason.tolist() == [[FinishReason.LENGTH] * 3 + [FinishReason.ERROR]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4, 3, 1.0), r"num_beam_groups \(3\) must divide num_beams \(4\)"),
        ((4, 0, 1.0), "num_beam_groups must be at least 1"),
        ((4, 2, -1.0), "diversity_penalty must be finite and at least 0, got -1.0"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        decode.DiverseBeam(*arguments)
