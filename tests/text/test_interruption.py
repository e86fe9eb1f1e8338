"""Ctrl-C at any line of jaxgen's own code."""

import contextlib
import itertools
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from support.text.spelling import as_joined, reciting

import jaxgen
from jaxgen import decode
from jaxgen.decode._engine.runner import Runner

SCRIPTS = {"a": " the cat sat on the mat", "b": " on", "the": " cat sat"}
PACKAGE = str(Path(jaxgen.__file__).parent)


@contextlib.contextmanager
def interrupted_at(call):
    """Raises `KeyboardInterrupt` as jaxgen enters a function for that time, and gives the count of those times."""
    calls = itertools.count()

    def trace(frame, event, _):
        # A generator may be entered to be closed, where Python would only print the exception.
        is_ours = frame.f_code.co_filename.startswith(PACKAGE) and not frame.f_code.co_flags & 0x20
        if is_ours and next(calls) == call:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        yield calls
    finally:
        sys.settrace(None)


def interruptions(run):
    """What each of many runs had yielded when it was interrupted."""
    list(run())
    items = run()
    with interrupted_at(-1) as calls:
        list(items)
    for call in np.linspace(0, next(calls) - 1, 40).astype(int):
        made, items = [], run()
        with pytest.raises(KeyboardInterrupt), interrupted_at(call):
            made.extend(items)
        items.close()
        yield made


@pytest.fixture(scope="module")
def pipe():
    return reciting("small", SCRIPTS, generation_config={"max_new_tokens": 8})


def test_a_stream_has_yielded_a_start_of_its_text_and_its_session_goes_on(pipe):
    session, expected, texts = pipe.session(), as_joined(pipe("a the")), set()

    def run():
        session.reset()
        session("a", max_new_tokens=2)
        return session.stream("a")

    for chunks in interruptions(run):
        texts.add("".join(chunk.text for chunk in chunks))
        assert as_joined(session("a the")) == expected
    assert all(SCRIPTS["a"].startswith(text) for text in texts)
    assert len(texts) > 4


@pytest.fixture
def finished(monkeypatch):
    """Every job that has been given to an engine and has got its result."""
    jobs, original = [], Runner.add
    monkeypatch.setattr(Runner, "add", lambda self, job: jobs.append(job) or original(self, job))

    def indices():
        found = [index for index, job in enumerate(jobs) if job.result is not None]
        jobs.clear()
        return found

    return indices


@pytest.mark.parametrize("options", [{}, {"batch_size": 2}, {"stop": "mat"}], ids=["batch", "refilled", "watched"])
def test_as_completed_yields_each_result_that_was_finished(pipe, options, finished):
    prompts = list(SCRIPTS)
    expected = pipe(prompts, **options).generations
    counts = set()
    for made in interruptions(lambda: (finished(), pipe.as_completed(prompts, **options))[1]):
        assert sorted(index for index, _ in made) == finished()
        assert all(results[0].text == expected[index][0].text for index, results in made)
        counts.add(len(made))
    assert {0, 3} <= counts
    assert counts - {0, 3}, "results that end early are not held back by those that have not"


def test_generate_many_yields_every_result_that_was_finished(pipe, finished):
    def run():
        finished()
        return decode.generate_many(pipe.model, [[1]] * 6, batch_size=3, max_new_tokens=2, eos_token_id=())

    counts = set()
    for made in interruptions(run):
        assert [index for index, _ in made] == finished()
        counts.add(len(made))
    assert {0, 3, 6} <= counts


def test_tokens_are_not_lost_on_their_way_into_an_update(pipe):
    engine, updates = decode.Engine(pipe.model, batch_size=2), []
    engine.submit([1], max_new_tokens=3, eos_token_id=())
    engine.step()
    with mock.patch.object(engine, "_empty_update", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        engine.step()
    while engine.pending:
        updates += engine.step()
    assert [token for update in updates for token in update.tokens[0]] == updates[-1].result.tolist()[0][0]


@pytest.mark.parametrize("points", [60, pytest.param(None, marks=pytest.mark.slow, id="all")])
def test_an_engine_goes_on_after_it_and_loses_and_repeats_nothing(pipe, points):
    prompts, options = (
        [[1], [1, 5, 6], [1, 7]],
        {"eos_token_id": (), "strategy": decode.Sample(2), "key": jax.random.key(0)},
    )
    expected = [decode.generate(pipe.model, ids, max_new_tokens=len(ids) + 2, **options).tolist()[0] for ids in prompts]

    def run(call):
        engine, updates = decode.Engine(pipe.model, batch_size=2), []
        for ids in prompts:
            engine.submit(ids, max_new_tokens=len(ids) + 2, **options)
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(call) as calls:
            while engine.pending:
                updates += engine.step()
        while engine.pending:
            updates += engine.step()
        for ticket, tokens in enumerate(expected):
            own = [update for update in updates if update.ticket == ticket]
            assert [update.result.tolist()[0] for update in own if update.result is not None] == [tokens]
            assert [[token for update in own for token in update.tokens[n]] for n in range(2)] == tokens
        return next(calls)

    run(-1)
    count = run(-1)
    for call in np.linspace(0, count - 1, points or count).astype(int):
        run(call)
