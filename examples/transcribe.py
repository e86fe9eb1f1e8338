"""Transcribes a sound file with Whisper and beam search, and gives each word's confidence."""

import argparse
import math
from collections.abc import Sequence

import soundfile

import jaxgen


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="WAV, FLAC, Ogg or MP3, of any length and sampling rate")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", help="by default it is detected")
    parser.add_argument("--num-beams", type=int, default=4)
    args = parser.parse_args(argv)

    channels, rate = soundfile.read(args.file, always_2d=True)
    pipe = jaxgen.Pipeline.from_pretrained(args.model)
    result = pipe.transcribe(
        channels.mean(axis=1), sampling_rate=rate, language=args.language, num_beams=args.num_beams
    )
    print(result.text)

    for segment in result.segments:
        words: list[list[tuple[int, float]]] = []
        for token, logprob in zip(segment.tokens, segment.logprobs, strict=True):
            if token < pipe.tokenizer.eos_token_id:  # The later ids are timestamps.
                if not words or pipe.tokenizer.decode(token).startswith(" "):
                    words.append([])
                words[-1].append((token, logprob))
        for word in words:
            tokens, logprobs = zip(*word, strict=True)
            print(f"{math.exp(sum(logprobs)):5.2f}  {pipe.tokenizer.decode(list(tokens)).strip()}")


if __name__ == "__main__":
    main()
