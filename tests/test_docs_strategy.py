"""The strategy that docs/search.md writes does what the page says."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import toys
from support.oracles.searches import next_logprobs

from jaxgen import decode

PAGE = (Path(__file__).parent.parent / "docs" / "search.md").read_text()
(SOURCE,) = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "(decode.Strategy)" in block]
PROMPTS = [[1], [2, 0], [0, 1, 2], [4, 4]]


@pytest.fixture(scope="module")
def pruned_beam():
    namespace = {"__name__": __name__}
    exec(SOURCE, namespace)
    return namespace["PrunedBeam"]


def test_it_is_short_and_uses_public_names_only():
    assert len(SOURCE.splitlines()) < 60
    assert not re.search(r"\b_\w", SOURCE)


def by_the_book(table, prompt, width, margin, budget):
    beams = [([], 0.0)]
    for _ in range(budget):
        rivals = [beam for beam in beams if toys.EOS in beam[0]] + [
            ([*tokens, token], total + logprob)
            for tokens, total in beams
            if toys.EOS not in tokens
            for token, logprob in enumerate(next_logprobs(table, prompt + tokens))
        ]
        rivals.sort(key=lambda beam: -beam[1])
        beams = [beam for beam in rivals[:width] if beam[1] >= rivals[0][1] - margin]
    return beams + [([], -np.inf)] * (width - len(beams))


@pytest.mark.parametrize("margin", [0.5, 2.0, 100.0])
def test_it_equals_a_plain_python_version(pruned_beam, margin):
    for seed in range(4):
        table = toys.trigram_table(8, seed)
        model = toys.trigram(table, eos_token_id=toys.EOS)
        out = decode.generate(model, PROMPTS, max_new_tokens=7, strategy=pruned_beam(3, margin))
        expected = [by_the_book(table, prompt, 3, margin, 7) for prompt in PROMPTS]
        assert out.tolist() == [[tokens for tokens, _ in beams] for beams in expected]
        np.testing.assert_allclose(out.scores, [[total for _, total in beams] for beams in expected], rtol=1e-5)


def test_it_streams_on_a_model_with_a_cache(pruned_beam):
    model = toys.transformer()
    run = decode.stream(model, PROMPTS, max_new_tokens=8, strategy=pruned_beam(3))
    steps, out = list(run), run.result()
    scores = decode.score(model, PROMPTS, out.tokens, target_mask=out.mask)
    np.testing.assert_allclose(out.logprobs, scores.logprobs, atol=1e-4)
    assert any(len(committed) for committed in steps[-2].committed)
    for step in steps:
        for committed, results in zip(step.committed, out.tolist(), strict=True):
            assert all(tokens[: len(committed)] == committed.tolist() for tokens in results if tokens)
