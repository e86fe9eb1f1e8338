"""Whisper on synthetic speech, against transformers."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import soundfile
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.text.spelling import pipeline
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

import jaxgen
from benchmarks.speech import RATE, spoken, story
from jaxgen import transforms as tx
from jaxgen.cli import main
from jaxgen.text._transcribe import _parts

WHISPER = "openai/whisper-tiny"
HELLO = "Hello, my name is John, and I live in New York City."


@pytest.fixture(scope="module")
def pipe():
    return jaxgen.Pipeline.from_pretrained(WHISPER)


@pytest.fixture(scope="module")
def theirs():
    return transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()


def their_segments(theirs, sound, **settings):
    options = {"truncation": False, "padding": "longest"} if len(sound) > 30 * RATE else {}
    inputs = transformers.WhisperFeatureExtractor()(sound, sampling_rate=RATE, return_tensors="pt", **options)
    (segments,) = theirs.generate(**inputs, return_timestamps=True, return_segments=True, **settings)["segments"]
    return [(round(float(x["start"]), 2), round(float(x["end"]), 2), x["tokens"].tolist()) for x in segments]


def segments_of(result):
    return [(segment.start, segment.end, segment.tokens) for segment in result.segments]


def test_two_minutes_and_a_short_sound_in_another_language_share_a_batch(pipe, theirs):
    sounds = [story(120), spoken("Guten Tag, ich wohne in Berlin und ich habe zwei Kinder.", "de")]
    long, short = pipe.transcribe(sounds, sampling_rate=RATE)
    assert [segments_of(long), segments_of(short)] == [their_segments(theirs, sound) for sound in sounds]
    assert (long.language, short.language) == ("en", "de")
    assert len(long.segments) > 8
    assert long.segments[-1].end > 110
    assert long.text == " ".join(segment.text for segment in long.segments)


@pytest.mark.slow
def test_beams_and_translation(pipe, theirs):
    asked = {"language": "de", "task": "translate", "num_beams": 3}
    assert segments_of(pipe.transcribe(story(40), sampling_rate=RATE, **asked)) == their_segments(
        theirs, story(40), **asked
    )


def test_the_command_resamples_and_writes_subtitles(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxgen.cli._loading._set_up_environment", lambda: None)
    mono = scipy.signal.resample_poly(spoken(HELLO), 44100, RATE)
    soundfile.write(file := tmp_path / "stereo.flac", np.stack([mono, mono], axis=1), 44100)
    assert main(["transcribe", str(file), "--srt", "--language", "en"]) == 0
    number, times, text, *_ = capsys.readouterr().out.splitlines()
    assert (number, times[:24]) == ("1", "00:00:00,000 --> 00:00:0")
    assert "my name is" in text

    file.write_text("no sound")
    assert main(["transcribe", str(file)]) == 1
    assert "cannot be read as a sound" in capsys.readouterr().err


@pytest.mark.slow
def test_the_recipe_gives_each_words_confidence(tmp_path, capsys):
    soundfile.write(file := tmp_path / "hello.wav", spoken(HELLO), RATE)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "transcribe.py"))["main"]([str(file)])
    text, *lines = capsys.readouterr().out.splitlines()
    confidences, words = zip(*map(str.split, lines), strict=True)
    assert text == " ".join(words)
    assert "my name is" in text
    assert all(0 < float(confidence) <= 1 for confidence in confidences)


@settings(max_examples=150)
@given(st.lists(st.sampled_from([-1, -2, 0, 3, 9]), min_size=1, max_size=9), st.sampled_from([3000, 1235]))
def test_a_window_is_cut_as_in_transformers(stamps, frames):
    arguments = torch.tensor(stamps) + 10, [None], torch.zeros(1), 10, torch.tensor([frames]), 0.02, 0.01, 2, 0, 0
    segments, offset = WhisperGenerationMixin._retrieve_segment(*arguments, False, torch.zeros(1, 3))
    parts, heard = _parts(stamps, frames)
    assert [(stamps[part], start, end) for part, start, end in parts] == [
        ((x["tokens"] - 10).tolist(), round(100 * float(x["start"])), round(100 * float(x["end"]))) for x in segments
    ]
    assert (frames if heard is None else heard) == offset


def test_the_rules_for_timestamps_are_those_of_transformers():
    config = transformers.GenerationConfig(no_timestamps_token_id=7, eos_token_id=4, max_initial_timestamp_index=3)
    theirs, ours = transformers.WhisperTimeStampLogitsProcessor(config, 2), tx.whisper_timestamps(7, 4, 3)
    rng = np.random.default_rng(0)
    for count in range(5):
        tokens, logits = rng.integers(0, 16, (300, 2 + count)), rng.normal(0, 3, (300, 16)).astype(np.float32)
        stamps = tokens[:, 2:] > 7  # They never go back.
        tokens[:, 2:] = np.where(stamps, np.maximum.accumulate(tokens[:, 2:], axis=1), tokens[:, 2:])
        lengths = jnp.full(300, 2 + count)
        context = tx.Context(jnp.pad(tokens, ((0, 0), (0, 4 - count))), lengths, lengths - 2, lengths, jnp.array([4]))
        np.testing.assert_array_equal(
            ours(jnp.asarray(logits), context), theirs(torch.tensor(tokens), torch.tensor(logits))
        )


def test_a_window_that_the_budget_has_cut_says_so(pipe):
    result = pipe.transcribe(spoken(HELLO), sampling_rate=RATE, language="en", max_new_tokens=3)
    assert [segment.finish_reason for segment in result.segments] == ["length"]


@pytest.mark.parametrize(
    ("sound", "arguments", "message"),
    [
        (np.zeros((9, 2)), {}, "one channel of floats"),
        ([np.zeros(9), np.zeros(9, np.int16)], {}, "sound 1 must be one channel"),
        (np.zeros(0), {}, "one channel of floats"),
        (np.full(9, np.nan), {}, "NaN"),
        (np.zeros(9), {"language": "english"}, "a code such as en"),
        (np.zeros(9), {"task": "sing"}, "task must be"),
        (np.zeros(9), {"num_beams": 2, "num_return_sequences": 2}, "one text for a sound"),
    ],
)
def test_bad_arguments(pipe, sound, arguments, message):
    with pytest.raises(ValueError, match=message):
        pipe.transcribe(sound, sampling_rate=RATE, **arguments)


def test_another_model_is_refused():
    with pytest.raises(ValueError, match="needs a Whisper model"):
        pipeline("small").transcribe(np.zeros(9), sampling_rate=RATE)
