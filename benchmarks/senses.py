"""Pictures and long sounds, against transformers. Preparing the input is timed too."""

from typing import Any

import numpy as np
import transformers
from PIL import Image

import jaxgen
from benchmarks.features import speedup
from benchmarks.report import Row
from benchmarks.speech import RATE, story
from jaxgen._core.programs import wait_for_compilations

_SMOLVLM, _WHISPER = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny"


def images() -> list[Row]:
    pipe = jaxgen.Pipeline.from_pretrained(_SMOLVLM, vision=True)
    pipe.processor.image_processor.do_image_splitting = False
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(_SMOLVLM, dtype="float32").eval()
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(384, 512, 3), dtype=np.uint8))
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Describe it."}]}]

    def lead(tokens: int, **settings: Any) -> float:
        settings |= {"max_new_tokens": tokens, "min_new_tokens": tokens}
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return speedup(
            lambda: theirs.generate(**pipe.processor.apply_chat_template(chat, **options), **settings).tolist(),
            lambda: pipe(chat, **settings).generations[0][0].tokens,
            3,
        )

    sampled = {"do_sample": True, "num_return_sequences": 8}
    return [
        Row("SmolVLM-256M against transformers; the first token for a picture of one tile", lead(1)),
        Row("The same; 8 samples of 32 tokens", lead(32, **sampled)),
    ]


def long_sound() -> list[Row]:
    pipe, sound = jaxgen.Pipeline.from_pretrained(_WHISPER), story(120)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(_WHISPER).eval()

    def their_tokens() -> list[int]:
        options = {"sampling_rate": RATE, "truncation": False, "padding": "longest", "return_tensors": "pt"}
        return theirs.generate(**transformers.WhisperFeatureExtractor()(sound, **options), return_timestamps=True)[
            0
        ].tolist()

    def our_tokens() -> list[int]:
        segments = pipe.transcribe(sound, sampling_rate=RATE).segments
        wait_for_compilations()
        return [token for segment in segments for token in segment.tokens]

    if their_tokens() != our_tokens():
        raise RuntimeError("the two transcripts differ")
    return [Row("Whisper-tiny against transformers; two minutes of speech", speedup(their_tokens, our_tokens, 3))]
