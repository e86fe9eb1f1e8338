"""The Whisper recipe on synthetic speech, against transformers."""

import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import soundfile
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

WHISPER = "openai/whisper-tiny"
main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "transcribe.py"))["main"]


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
@torch.no_grad()
def test_the_words_and_their_confidence_are_those_of_transformers(tmp_path, capsys):
    speech = "Hello, my name is John, and I live in New York City."
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", tmp_path / "mono.wav", speech], check=True)
    mono, rate = soundfile.read(tmp_path / "mono.wav")
    soundfile.write(tmp_path / "stereo.flac", np.stack([mono, mono], axis=1), rate)
    main([str(tmp_path / "stereo.flac")])
    text, *lines = capsys.readouterr().out.splitlines()
    confidences, words = zip(*map(str.split, lines), strict=True)

    processor, model = AutoProcessor.from_pretrained(WHISPER), WhisperForConditionalGeneration.from_pretrained(WHISPER)
    samples = scipy.signal.resample_poly(mono, 16000, rate)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    ids = model.generate(features, language="en", num_beams=4, return_dict_in_generate=True).sequences
    assert text == " ".join(words) == processor.decode(ids[0], skip_special_tokens=True).strip()
    assert "my name is" in text

    logprobs = model(features, decoder_input_ids=ids[:, :-1]).logits[0].log_softmax(-1).gather(1, ids[0, 1:, None])
    starts = [at for at, token in enumerate(processor.tokenizer.convert_ids_to_tokens(ids[0, 4:-1])) if token[0] == "Ġ"]
    expected = np.exp(np.add.reduceat(logprobs[3:-1, 0].numpy(), starts))
    np.testing.assert_allclose(np.float64(confidences), expected, atol=0.006)


@pytest.mark.parametrize(
    ("frames", "message"),
    [(30 * 8000 + 8, "lasts 30.001 seconds; Whisper hears up to 30"), (0, "lasts 0 seconds"), (None, "No such file")],
)
def test_a_sound_that_cannot_be_heard_whole_is_an_error(frames, message, tmp_path, capsys):
    if frames is not None:
        soundfile.write(tmp_path / "sound.wav", np.zeros(frames), 8000)
    with pytest.raises(SystemExit):
        main([str(tmp_path / "sound.wav")])
    assert message in capsys.readouterr().err
