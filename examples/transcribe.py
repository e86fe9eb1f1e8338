"""Transcribes a sound file of up to 30 seconds with Whisper and beam search, and gives each word's confidence."""

import argparse
from collections.abc import Sequence

import numpy as np
import scipy.signal
import soundfile
from transformers import AutoProcessor

import jaxgen
from jaxgen import decode


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="WAV, FLAC, Ogg or MP3, at any sample rate")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en")
    parser.add_argument("--num-beams", type=int, default=4)
    args = parser.parse_args(argv)

    processor = AutoProcessor.from_pretrained(args.model, clean_up_tokenization_spaces=False)
    extractor, tokenizer = processor.feature_extractor, processor.tokenizer
    try:
        with open(args.file, "rb") as file, soundfile.SoundFile(file) as sound:
            # The feature extractor would cut a longer sound without a word.
            if not 0 < (seconds := sound.frames / sound.samplerate) <= extractor.chunk_length:
                parser.error(f"{args.file} lasts {seconds:g} seconds; Whisper hears up to {extractor.chunk_length}")
            mono = sound.read(always_2d=True).mean(axis=1)
            samples = scipy.signal.resample_poly(mono, extractor.sampling_rate, sound.samplerate)
    except (OSError, soundfile.SoundFileError) as error:
        parser.error(f"cannot read {args.file}: {error}")
    features = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="np").input_features

    model = jaxgen.load_model(args.model)
    config, language = model.generation_config, f"<|{args.language}|>"
    if language not in config.get("lang_to_id", ["<|en|>"]):
        parser.error(f"{args.model} has no language {args.language!r}; give a code such as en, de or ja")
    task = [config["lang_to_id"][language], config["task_to_id"]["transcribe"]] if "lang_to_id" in config else []
    out = decode.generate(
        model,
        source=features,
        decoder_input_ids=[model.decoder_start_token_id, *task, config["no_timestamps_token_id"]],
        generation_config=config,  # Its suppressed tokens and its length limit.
        strategy=decode.Beam(args.num_beams),
    )

    words: list[list[tuple[int, float]]] = []
    for token, logprob in zip(out.tolist()[0][0], out.logprobs[0, 0].tolist(), strict=False):
        if token not in tokenizer.all_special_ids:
            if not words or tokenizer.decode(token).startswith(" "):
                words.append([])
            words[-1].append((token, logprob))

    print(tokenizer.decode(out.tolist()[0][0], skip_special_tokens=True).strip())
    for word in words:
        tokens, logprobs = zip(*word, strict=True)
        print(f"{np.exp(sum(logprobs)):5.2f}  {tokenizer.decode(list(tokens)).strip()}")
    if out.finish_reason[0, 0] != decode.FinishReason.STOP:
        print("The transcript reached the model's length limit, and may be incomplete.")


if __name__ == "__main__":
    main()
