"""Synthetic speech, for the benchmarks and the tests. It needs the program espeak-ng."""

import functools
import io
import subprocess

import numpy as np
import scipy.signal
import soundfile

RATE = 16000
_PEOPLE = ("My brother", "The teacher", "A young doctor", "Our neighbour", "The old captain")
_DEEDS = ("walked to the station in the morning", "bought three books about history", "painted the kitchen door green")
_DAYS = ("On Monday", "Last winter", "After the long meeting", "A few days later")


def spoken(text: str, voice: str = "en-us") -> np.ndarray:
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    samples, rate = soundfile.read(io.BytesIO(subprocess.run(command, check=True, capture_output=True).stdout))
    return scipy.signal.resample_poly(samples, RATE, rate).astype(np.float32)


@functools.cache
def story(seconds: int) -> np.ndarray:
    sentences = (f"{_DAYS[n % 4]}, {_PEOPLE[n % 5].lower()} {_DEEDS[n % 3]}." for n in range(seconds // 3))
    return spoken(" ".join(sentences))[: seconds * RATE]
