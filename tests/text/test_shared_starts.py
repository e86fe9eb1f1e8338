"""One call reads a start that its prompts share once, and gives what each prompt gives alone."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.text import families
from support.text.counted import counted, fed
from support.text.spelling import as_joined, joined

from jaxgen import decode
from jaxgen._core.sequences import common_length
from jaxgen.text._shared_starts import SHORTEST_START, shared_starts

NEW = 4
RNG = np.random.default_rng(0)
SHOTS, OTHER_SHOTS, TOPIC = (RNG.integers(4, 300, size).tolist() for size in (60, 50, 40))


def questions(start, count):
    return [[*start, 300 + n, 20 + n, 7] for n in range(count)]


@pytest.fixture(scope="module")
def pipe():
    return counted(families.pipeline("llama", {"max_new_tokens": NEW, "eos_token_id": []}))


def assert_as_alone(pipe, prompts, generations):
    expected = decode.generate(pipe.model.inner, prompts, max_new_tokens=NEW, eos_token_id=())
    assert [[result.tokens for result in results] for results in generations] == expected.tolist()
    np.testing.assert_allclose([results[0].logprobs for results in generations], expected.logprobs[:, 0], atol=1e-4)


def distinct_tokens(rows):
    return len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})


CASES = {
    "few-shot": questions(SHOTS, 4),
    "two tasks": [row for pair in zip(questions(SHOTS, 4), questions(OTHER_SHOTS, 4), strict=True) for row in pair],
    "nested": questions(SHOTS + TOPIC, 4) + questions(SHOTS + OTHER_SHOTS, 4) + questions(SHOTS, 3) + [[5, 6]],
    "a prompt that is the start": [SHOTS, SHOTS, *questions(SHOTS, 2)],
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("options", [{}, {"batch_size": 3}, {"stop": "never"}], ids=["batch", "refilled", "watched"])
def test_generating(pipe, case, options):
    prompts = CASES[case]
    out, count = fed(pipe, prompts, **options)
    assert_as_alone(pipe, prompts, out.generations)
    read = sum(len(row) - results[0].cached_tokens for row, results in zip(prompts, out.generations, strict=True))
    assert read == distinct_tokens(prompts)
    # A result's last token is never fed. Each row feeds the last token of its start, for its logits.
    assert read + len(prompts) * (NEW - 1) <= count <= read + len(prompts) * NEW


def test_streams_samples_and_beams(pipe):
    prompts = CASES["two tasks"]
    streamed, count = fed(lambda: joined(pipe.stream(prompts)))
    assert streamed == as_joined(pipe(prompts))
    assert count <= distinct_tokens(prompts) + len(prompts) * NEW
    for search in ({"do_sample": True, "seed": list(range(8))}, {"num_beams": 2}):
        together = pipe(prompts, **search).generations
        assert any(results[0].cached_tokens for results in together)
        for index in (0, 7):
            alone = pipe(prompts[index], **search | ({"seed": [index]} if "seed" in search else {}))
            assert alone.generations[0][0].tokens == together[index][0].tokens


def test_an_endless_source_is_read_lazily_and_its_starts_once(pipe):
    taken = []
    source = (taken.append(row) or row for row in itertools.cycle(CASES["two tasks"]))
    done, count = fed(lambda: dict(itertools.islice(pipe.as_completed(source, batch_size=4), 40)))
    assert len(taken) <= 40 + 3 * 4
    assert count <= len(SHOTS) + len(OTHER_SHOTS) + len(taken) * (3 + NEW)
    assert_as_alone(pipe, [taken[index] for index in done], done.values())


@pytest.mark.parametrize("case", CASES)
def test_scoring_four_answers_to_each_question(pipe, case):
    answers = [" yes", " no", " the house", " the river is wide"]
    prompts, texts = zip(*itertools.product(CASES[case], answers), strict=True)
    scored, count = fed(pipe.score, prompts, texts)
    expected = decode.score(pipe.model.inner, list(prompts), [one.tokens for one in scored])
    np.testing.assert_allclose([one.total_logprob for one in scored], expected.total_logprob, atol=1e-3)
    assert count <= distinct_tokens(prompts) + sum(len(one.tokens) for one in scored) + len(CASES[case])


def test_whole_texts_have_their_start_scored_once(pipe):
    texts = questions(SHOTS, 8)
    scored, count = fed(pipe.score, texts)
    expected = decode.score(pipe.model.inner, texts).logprobs[:, 1:]
    np.testing.assert_allclose([one.logprobs for one in scored], expected, atol=1e-4)
    assert [one.tokens for one in scored] == [text[1:] for text in texts]
    assert count <= 2 * len(SHOTS) + 8 * 3


@pytest.mark.filterwarnings("ignore:.*changes its rotation")
def test_a_start_is_not_shared_where_what_follows_changes_how_it_is_read(pipe, monkeypatch):
    def cached(pipe):
        return sum(results[0].cached_tokens for results in pipe(questions(SHOTS, 4)).generations)

    assert cached(families.pipeline("t5", {"max_new_tokens": NEW})) == 0
    for limit, expected in ((62, 0), (63, 3 * 60)):
        monkeypatch.setattr(type(pipe.model), "rope_switch_length", limit)
        assert cached(pipe) == expected


PARTS = [np.random.default_rng(size).integers(4, 8, size).tolist() for size in (60, 50, 40)] + [[1], [2]]
ROWS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=4).map(lambda parts: [*itertools.chain(*parts)])


@given(st.lists(ROWS, max_size=20))
def test_a_start_is_shared_and_no_long_one_is_missed(rows):
    for index, starts in enumerate(shared_starts(rows)):
        common = {0} | {common_length(rows[index], other) for at, other in enumerate(rows) if at != index}
        assert set(starts) <= common
        assert max(common) - max(starts, default=0) < SHORTEST_START
        assert all(later - earlier >= SHORTEST_START for earlier, later in itertools.pairwise((0, *starts)))
