"""`jaxgen transcribe`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from jaxgen.cli._loading import given, load_pipeline
from jaxgen.cli._output import complain, shown, write

if TYPE_CHECKING:
    from jaxgen.text import Segment


def transcribe(args: argparse.Namespace) -> None:
    try:
        import soundfile
    except ModuleNotFoundError:
        raise ImportError("reading a sound needs soundfile: pip install '.[sound]' in jaxgen's folder") from None
    try:
        with Path(args.file).expanduser().open("rb") as file:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{args.file} cannot be read as a sound: {error.error_string}") from None
    options = given(args, "language", "task", "num_beams")
    options["progress"] = sys.stderr.isatty()
    result = load_pipeline(args).transcribe(channels.mean(axis=1), sampling_rate=rate, **options)
    for segment in result.segments:
        if segment.finish_reason != "stop":
            complain("warning", f"speech may be missing after {_time(segment.start)} ({segment.finish_reason})")
    if args.srt:
        spoken = (segment for segment in result.segments if segment.text)
        write("".join(_subtitle(number, segment) for number, segment in enumerate(spoken, 1)))
    else:
        write(f"{shown(result.text)}\n")


def _subtitle(number: int, segment: "Segment") -> str:
    return f"{number}\n{_time(segment.start)} --> {_time(segment.end)}\n{shown(' '.join(segment.text.split()))}\n\n"


def _time(seconds: float) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{milliseconds:03}"
