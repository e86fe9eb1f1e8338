"""Ctrl-C at any line of jaxgen's own code."""

import contextlib
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from support.spelling import as_joined, reciting

import jaxgen
from jaxgen import decode
from jaxgen.decode._decoding import loop as _loop
from jaxgen.text import _batch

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
        session("a", max_new_tokens=2)
        return session.stream("a")

    for chunks in interruptions(run):
        texts.add("".join(chunk.text for chunk in chunks))
        assert as_joined(session("a the")) == expected
    assert all(SCRIPTS["a"].startswith(text) for text in texts)
    assert len(texts) > 4


@pytest.mark.parametrize("options", [{}, {"batch_size": 2}, {"stop": "mat"}], ids=["batch", "refilled", "watched"])
def test_as_completed_yields_each_result_that_was_finished(pipe, options, monkeypatch):
    prompts, finished, original = list(SCRIPTS), [], _batch.results
    expected = pipe(prompts, **options).generations
    monkeypatch.setattr(_batch, "results", lambda call, one: finished.append(one.job.index) or original(call, one))
    counts = set()
    for made in interruptions(lambda: finished.clear() or pipe.as_completed(prompts, **options)):
        assert sorted(index for index, _ in made) == sorted(set(finished))
        assert all(results[0].text == expected[index][0].text for index, results in made)
        counts.add(len(made))
    assert {0, 3} <= counts
    assert not options or counts - {0, 3}, "results that end early are not held back by those that have not"


def test_generate_many_yields_every_row_that_its_loop_has_finished(pipe, monkeypatch):
    loops, original = [], _loop.run
    monkeypatch.setattr(_loop, "run", lambda *arguments: (original(*arguments), loops.append(None))[0])

    def run():
        loops.clear()
        return decode.generate_many(pipe.model, [[1]] * 6, batch_size=3, max_new_tokens=2, eos_token_id=())

    counts = set()
    for made in interruptions(run):
        assert [index for index, _ in made] == list(range(3 * len(loops)))
        counts.add(len(made))
    assert counts == {0, 3, 6}
