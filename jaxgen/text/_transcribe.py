"""Takes Whisper through sounds of any length. Each window begins where the last one's text ended."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen._core.arguments import whole_number
from jaxgen._core.progress import progress_bar
from jaxgen._protocols.model import Model
from jaxgen.config._read import read_config
from jaxgen.decode._prefilling.feed import cache_maker
from jaxgen.decode._request.plan import make_plan
from jaxgen.text._results import Segment, Transcription
from jaxgen.text._seeds import Seeds
from jaxgen.text._settings import given_config
from jaxgen.text._tokens.tokenizer import Tokenizer
from jaxgen.transforms._base import as_transform

_RATE, _FRAMES_PER_SECOND, _FRAMES_PER_STAMP = 16000, 100, 2


@dataclasses.dataclass(eq=False)
class _Sound:
    """A sound's spectrogram, of which `frames` are its own, and how far it has been heard."""

    index: int
    features: np.ndarray
    frames: int
    language: int | None
    heard: int = 0
    segments: list[Segment] = dataclasses.field(default_factory=list)


class Transcriber:
    """One call of `Pipeline.transcribe`, which describes the arguments."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        config: object,
        *,
        language: str | None,
        task: str = "transcribe",
        transform: Any = None,
        strategy: decode.Strategy | None = None,
        seed: int | Iterable[int] | None = None,
        generation_config: object = None,
        batch_size: int = 8,
        progress: bool = False,
        **fields: object,
    ) -> None:
        own, origin = model.generation_config, getattr(cache_maker(model), "origin", None)
        if origin is None or "no_timestamps_token_id" not in own:
            raise ValueError("transcribe needs a Whisper model, with its generation_config.json")
        sizes = json.loads(origin.config)
        self._bands, self._window = sizes.get("num_mel_bins", 80), 2 * sizes.get("max_source_positions", 1500)
        self._model, self._tokenizer, self._seeds, self._progress = model, tokenizer, Seeds(seed, model), progress
        self._batch_size = whole_number("batch_size", batch_size, 1)

        self._codes = {token: name.strip("<|>") for name, token in (own.get("lang_to_id") or {}).items()}
        tasks = (own.get("task_to_id") if self._codes else None) or {"transcribe": None}
        if task not in tasks:
            raise ValueError(f"task must be {' or '.join(map(repr, tasks))} for this model, got {task!r}")
        if language not in (None, *(self._codes.values() or ["en"])):
            raise ValueError(f"this model has no language {language!r}; give a code such as en, de or ja")
        self._task = tasks[task]
        self._language = next((token for token, code in self._codes.items() if code == language), None)

        self._zero, self._end = own["no_timestamps_token_id"] + 1, tokenizer.wrapped.eos_token_id
        stamps = tx.whisper_timestamps(self._zero - 1, self._end, own.get("max_initial_timestamp_index"))
        given = given_config(model, config, {**read_config(fields), "generation_config": generation_config})
        if given.get("num_return_sequences", 1) != 1:
            raise ValueError("transcribe gives one text for a sound, so it takes no num_return_sequences")
        rules = tx.chain(as_transform("transform", transform), stamps)
        self._options: dict[str, Any] = {"generation_config": given, "strategy": strategy, "transform": rules}
        self._samples = make_plan(model, **self._options).strategy.samples

    def __call__(self, sounds: Sequence[np.ndarray], rate: int) -> list[Transcription]:
        """Each sound's next window joins the batch as soon as its last has ended."""
        self._seeds.require_count(len(sounds))
        engine = decode.Engine(self._model, batch_size=min(self._batch_size, max(len(sounds), 1)))
        waiting = (self._prepared(index, samples, rate) for index, samples in enumerate(sounds))
        running: dict[int, _Sound] = {}
        results: dict[int, Transcription] = {}
        with progress_bar(self._progress, round(sum(map(len, sounds)) / rate), "s") as bar:
            while len(results) < len(sounds):
                for sound in itertools.islice(waiting, self._batch_size - len(running)):
                    running[self._submit(engine, sound)] = sound
                for update in engine.step():
                    if update.error is not None:
                        raise update.error
                    if update.result is None:
                        continue
                    before = (sound := running.pop(update.ticket)).heard
                    self._take(sound, jax.device_get(update.result))
                    bar.update(sound.heard // _FRAMES_PER_SECOND - before // _FRAMES_PER_SECOND)
                    if sound.heard < sound.frames:
                        running[self._submit(engine, sound)] = sound
                    else:
                        results[sound.index] = self._whole(sound)
        return [results[index] for index in range(len(sounds))]

    def _prepared(self, index: int, samples: np.ndarray, rate: int) -> _Sound:
        from transformers import WhisperFeatureExtractor

        if rate != _RATE:
            import scipy.signal

            samples = scipy.signal.resample_poly(samples, _RATE, rate)
        per_frame = _RATE // _FRAMES_PER_SECOND
        # As in transformers, a short sound is followed by silence, and a long one's last window by a blank spectrogram.
        padded = np.pad(samples, (0, max(0, self._window * per_frame - len(samples)))).astype(np.float32)
        options: dict[str, Any] = {"sampling_rate": _RATE, "truncation": False, "padding": "longest"}
        features = WhisperFeatureExtractor(self._bands)(padded, **options, return_tensors="np").input_features
        return _Sound(index, features, max(len(samples) // per_frame, 1), self._language)

    def _submit(self, engine: decode.Engine, sound: _Sound) -> int:
        window = sound.features[..., sound.heard : sound.heard + self._window]
        window = np.pad(window, ((0, 0), (0, 0), (0, self._window - window.shape[-1])))
        if self._codes and sound.language is None:
            return engine.submit(source=window, max_new_tokens=1, transform=tx.allow_tokens(list(self._codes)))
        start = [self._model.decoder_start_token_id, *([sound.language, self._task] if self._codes else [])]
        key = jax.random.fold_in(self._seeds.key(sound.index), sound.heard) if self._samples else None
        return engine.submit(source=window, decoder_input_ids=start, key=key, **self._options)

    def _take(self, sound: _Sound, result: decode.Generation) -> None:
        tokens, logprobs = result.tolist()[0][0], result.logprobs[0, 0].tolist()
        if self._codes and sound.language is None:
            sound.language = tokens[0]
            return
        tokens = tokens[:-1] if tokens[-1:] == [self._end] else tokens
        frames = min(self._window, sound.frames - sound.heard)
        parts, heard = _parts([token - self._zero for token in tokens], frames)
        ending: Any = decode.FinishReason(int(result.finish_reason[0, 0])).name.lower() if heard is None else "stop"
        for part, start, end in parts:
            begins, ends = ((sound.heard + frame) / _FRAMES_PER_SECOND for frame in (start, end))
            reason: Any = ending if part.stop == len(tokens) else "stop"
            sound.segments.append(Segment(begins, ends, self._text(tokens[part]), tokens[part], logprobs[part], reason))
        sound.heard = min(sound.heard + (heard or frames), sound.frames)

    def _text(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._end]).strip()

    def _whole(self, sound: _Sound) -> Transcription:
        text = self._text(token for segment in sound.segments for token in segment.tokens)
        return Transcription(text, self._codes.get(sound.language, "en"), sound.segments)


def _parts(stamps: list[int], frames: int) -> tuple[list[tuple[slice, int, int]], int | None]:
    """Cuts a window's tokens where one timestamp follows another. In `stamps`, a token of text is negative.

    It returns each part with its first and last frame, and the frame to go on from if speech goes on past the last.
    """
    cuts = [at for at in range(1, len(stamps)) if min(stamps[at - 1 : at + 1]) >= 0]
    if not cuts:
        last = next((stamp for stamp in reversed(stamps) if stamp >= 0), 0)
        return [(slice(0, len(stamps)), 0, _FRAMES_PER_STAMP * last or frames - frames % _FRAMES_PER_STAMP)], None
    is_over = stamps[-2] < 0 <= stamps[-1]
    edges = [0, *cuts, *[len(stamps)] * is_over]
    parts = [
        (slice(first, end), _FRAMES_PER_STAMP * stamps[first], _FRAMES_PER_STAMP * stamps[end - 1])
        for first, end in itertools.pairwise(edges)
    ]
    if is_over:
        return parts, None
    part, start, end = parts.pop()  # As in transformers, it keeps the timestamp that begins the unfinished speech.
    return [*parts, (slice(part.start, part.stop + 1), start, end)], end


def checked_sounds(sound: Any) -> tuple[list[np.ndarray], bool]:
    """The sounds, and whether one was given by itself."""
    is_one = not isinstance(sound, Sequence) or isinstance(sound, str | bytes) or bool(sound and np.ndim(sound[0]) == 0)
    sounds = [np.asarray(each) for each in ([sound] if is_one else sound)]
    for index, samples in enumerate(sounds):
        name = "the sound" if is_one else f"sound {index}"
        if samples.dtype.kind != "f" or samples.ndim != 1 or not samples.size:
            raise ValueError(
                f"{name} must be one channel of floats from -1 to 1, as from soundfile.read(path)[0]; "
                f"got {samples.dtype} of shape {samples.shape}"
            )
        if not np.isfinite(samples).all():
            raise ValueError(f"{name} holds NaN or an infinity")
    return sounds, is_one
