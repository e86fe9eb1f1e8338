"""Streams and stop strings, on models that spell a known text."""

import concurrent.futures
import contextlib
import gc
from itertools import chain

import jax
import pytest
from support.text.spelling import as_joined, ids, joined, pipeline, reciting, tokenizer

from jaxgen.decode._engine.weights import NOTHING, Weights

ANSWER = " the cat END. sat on the mat"


@pytest.fixture
def steps(monkeypatch):
    """For each pass of the model after the prefill, how many hypotheses it feeds."""
    taken, original = [], Weights.run

    def run(weights, model, layers, feed, *rest):
        if layers is not None:
            taken.append(int((feed[:, 1] != NOTHING).sum()))
        return original(weights, model, layers, feed, *rest)

    monkeypatch.setattr(Weights, "run", run)
    return taken


@pytest.mark.parametrize("name", ["gpt2", "small"])
def test_characters_that_span_tokens_arrive_whole(name):
    answer = " 😀 龘靐 the 👩‍👩‍👧"
    chunks = list(reciting(name, {"a": answer}).stream("a", max_new_tokens=40))
    assert "".join(chunk.text for chunk in chunks) == answer
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert max(len(chunk.tokens) for chunk in chunks) > 1
    assert len(chunks) > 6


def test_sentencepiece_spaces_are_kept_after_the_prompt_and_between_chunks():
    pipe = reciting("t5", [(ids("t5", "The cat"), "sat on the mat")])
    chunks = pipe.stream("The cat", max_new_tokens=12)
    assert [chunk.text for chunk in chunks] == [" s", "at", " on", " the", " mat", ""]


def test_an_answer_in_a_chat_is_a_text_of_its_own():
    chat = [{"role": "user", "content": "a"}]
    prompt = tokenizer("small").apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert [chunk.text for chunk in reciting("small", [(prompt, " the cat")]).stream(chat, max_new_tokens=4)] == [
        "the", " cat", "",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("END", " the cat ", 3),  # One string, though the text holds none of its letters before it.
        ("cat END.", " the ", 4),  # Spans tokens.
        ("t EN", " the ca", 3),  # Starts and ends inside tokens.
        (" the", "", 1),
        (["mat", ". sat"], " the cat END", 5),
        ("END!", ANSWER, 9),  # Held back, and then let go.
        ("mat!", ANSWER, 9),  # Held back until the end.
        ("a the", ANSWER, 9),  # The prompt is not searched.
    ],
)
def test_a_stop_string_ends_the_text_and_the_work(stop, text, tokens, steps):
    pipe = reciting("small", {"a": ANSWER})
    out = pipe("a", max_new_tokens=40, stop=stop)
    [[result]] = out.generations
    assert (result.text, len(result.tokens), result.finish_reason, result.finished) == (text, tokens, "stop", True)
    assert result.score == pytest.approx(sum(result.logprobs), abs=1e-6)
    assert len(steps) == tokens + 1  # The next pass was sent off before the host read the stop.
    assert joined(pipe.stream("a", max_new_tokens=40, stop=stop)) == as_joined(out)
    assert len(steps) == 2 * (tokens + 1)


def test_stop_is_one_string_and_not_its_letters():
    assert (
        reciting("small", {"a": " N E D END"})("a", max_new_tokens=40, stop="END").generations[0][0].text == " N E D "
    )


def test_text_that_is_held_back_is_let_go_when_the_budget_ends():
    chunks = reciting("small", {"a": ANSWER}).stream("a", max_new_tokens=3, stop="END.")
    assert [(chunk.text, chunk.finish_reason) for chunk in chunks] == [
        (" the", None),
        (" cat", None),
        (" END", "length"),
    ]


def test_a_stop_string_ends_only_its_own_row(steps):
    out = reciting("small", {"a": ANSWER, "b": " on the mat the cat sat"})(["a", "b"], max_new_tokens=16, stop="cat")
    assert [results[0].text for results in out.generations] == [" the ", " on the mat the "]
    assert steps == [2, 2, 2, 1, 1, 1]


def test_stop_strings_come_from_the_call_then_the_config():
    pipe = reciting("small", {"a": ANSWER}, generation_config={"stop_strings": ["sat"], "max_new_tokens": 40})
    texts = [pipe("a", **call).generations[0][0].text for call in ({}, {"stop": "mat"}, {"stop_strings": "cat"})]
    assert texts == [" the cat END. ", " the cat END. sat on the ", " the "]


def test_a_special_token_can_be_a_stop_string_and_can_be_shown():
    pipe = reciting("small", {"a": [*ids("small", "the"), 3, *ids("small", "cat")]})
    calls = {}, {"stop": "<tool>"}, {"skip_special_tokens": False}, {"stop": "<tool>", "skip_special_tokens": False}
    texts = ["".join(chunk.text for chunk in pipe.stream("a", max_new_tokens=8, **call)) for call in calls]
    assert texts == [" the cat", " the", " the<tool> cat</s>", " the"]


def test_beam_search_streams_text_as_it_becomes_final(steps):
    pipe = pipeline("small", {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 16, "eos_token_id": []})
    chunks, when = zip(*((chunk, len(steps)) for chunk in pipe.stream(["the cat", "b"])), strict=True)
    assert when[0] < 16 == when[-1]
    assert joined(chunks) == as_joined(pipe(["the cat", "b"]))


def test_under_beam_search_a_stop_string_cuts_and_does_not_steer():
    pipe = pipeline("small", {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 16, "eos_token_id": []})
    whole = pipe(["the cat", "b"])
    stop = next(piece for piece in whole.generations[0][0].token_texts[3:] if piece and piece.isascii())
    cut = pipe(["the cat", "b"], stop=stop)
    for before, after in zip(chain(*whole.generations), chain(*cut.generations), strict=True):
        assert (after.text, after.score) == (before.text.partition(stop)[0], before.score)
        assert after.finish_reason == ("stop" if stop in before.text else "length")
    assert joined(pipe.stream(["the cat", "b"], stop=stop)) == as_joined(cut)


def test_a_spare_beam_streams_no_text():
    pipe = pipeline("small", {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 4})
    only = {"suppress_tokens": [token for token in range(pipe.model.vocab_size) if token not in ids("small", "cat")]}
    streamed = joined(pipe.stream("a", **only))
    assert [(text, reason) for text, _, _, reason in streamed.values()] == [(" cat" * 4, "length"), ("", "error")]


@pytest.mark.parametrize("extra", [{}, {"stop": ["a", "e", "t"], "include_prompt": True}])
def test_samples_of_many_prompts_stream_the_text_of_the_plain_call(extra):
    prompts = ["the cat", "b", "sat on the mat", "a", "é"]
    call = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 16, "seed": 1, **extra}
    pipe = pipeline("small")
    assert joined(pipe.stream(prompts, batch_size=2, **call)) == as_joined(pipe(prompts, **call))


def test_greedy_copies_all_stream():
    pipe = reciting("small", {"a": ANSWER}, generation_config={"num_return_sequences": 2, "max_new_tokens": 40})
    with pytest.warns(UserWarning, match="copies"):
        assert [text for text, *_ in joined(pipe.stream("a", stop="END")).values()] == [" the cat "] * 2


@pytest.mark.parametrize("how", ["break", "raise"])
def test_leaving_a_stream_stops_the_work_and_frees_its_arrays(how, steps):
    pipe = reciting("small", {"a": ANSWER})

    def consume():
        for _ in pipe.stream("a", max_new_tokens=40):
            if how == "raise":
                raise KeyError
            break

    counts = []
    for _ in range(2):
        with contextlib.suppress(KeyError):
            consume()
        gc.collect()
        counts.append(len(jax.live_arrays()))
    assert len(steps) == 2 * 2  # That for the first token, and the one that was sent off ahead.
    assert counts[0] == counts[1]


def test_interleaved_streams_and_threads_share_nothing():
    scripts = {"a": " the 😀 cat sat", "b": " on the é mat"}
    pipe = reciting("small", scripts, generation_config={"max_new_tokens": 40})
    texts = ["", ""]
    for pair in zip(pipe.stream("a"), pipe.stream("b"), strict=True):
        texts = [text + chunk.text for text, chunk in zip(texts, pair, strict=True)]
    assert texts == list(scripts.values())
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        texts = pool.map(lambda prompt: "".join(chunk.text for chunk in pipe.stream(prompt)), "ab" * 4)
    assert list(texts) == list(scripts.values()) * 4


def test_a_stream_checks_its_arguments_before_it_is_read():
    with pytest.raises(ValueError, match="prompt 1: its 61 tokens and 8 new ones"):
        reciting("small", {}).stream(["a", "a " * 59 + "a"], max_new_tokens=8)
