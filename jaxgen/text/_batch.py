"""Runs a few prompts together: as a stream of text, or to the end."""

import math
from collections.abc import Iterator, MutableSequence, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxgen import decode
from jaxgen.text._call import Call, Job
from jaxgen.text._detokenize import texts_in_place
from jaxgen.text._results import Ending, GeneratedText, TextChunk
from jaxgen.text._transcript import Transcript


class Finished(NamedTuple):
    """A job, and its row of a `Generation`."""

    job: Job
    generation: decode.Generation
    row: int


def generate(call: Call, jobs: Sequence[Job], rows: int, finished: MutableSequence[Finished]) -> None:
    """Adds each job to `finished`. If it is interrupted, it adds those that had ended."""
    if not watches_for_stops(call):
        generation = jax.device_get(decode.generate(call.model, **_arguments(call, jobs)))
        finished += [Finished(job, generation, row) for row, job in enumerate(jobs)]
        return
    watched = _Watched(call, jobs, rows)
    try:
        with watched:
            while watched.advance():
                pass
    finally:
        generation = watched.generation()
        finished += [Finished(job, generation, row) for row, job in enumerate(jobs) if watched.has_ended[row]]


def watches_for_stops(call: Call) -> bool:
    """Whether the host must read each token. Beams are only cut afterwards, so that their scores stay the search's."""
    return bool(call.stops) and not call.strategy.reorders


def results(call: Call, finished: Finished) -> list[GeneratedText]:
    job, generation, row = finished.job, jax.device_get(finished.generation), finished.row
    return [_result(call, job, generation, row, n) for n in range(generation.lengths.shape[1])]


def _result(call: Call, job: Job, generation: decode.Generation, row: int, n: int) -> GeneratedText:
    transcript = call.transcript(job)
    _complete(transcript, generation, row, n)
    kept = row, n, slice(len(transcript.tokens))
    token_scores = generation.token_scores[kept].tolist()
    keeps_score = len(transcript.tokens) == generation.lengths[row, n] or call.strategy.reorders
    top = None if generation.top_tokens is None else generation.top_tokens[kept].tolist()
    return GeneratedText(
        text=job.lead + "".join(transcript.texts),
        score=float(generation.scores[row, n]) if keeps_score else math.fsum(token_scores),
        finish_reason=_finish_reason(transcript, generation, row, n),
        tokens=transcript.tokens,
        token_texts=transcript.texts,
        logprobs=transcript.logprobs,
        token_scores=token_scores,
        logits=None if generation.logits is None else np.array(generation.logits[kept]),
        top_tokens=top,
        top_texts=None if top is None else texts_in_place(call.tokenizer, top, transcript.tokens, job.context),
        top_logprobs=None if generation.top_logprobs is None else generation.top_logprobs[kept].tolist(),
    )


def stream(call: Call, jobs: Sequence[Job], rows: int) -> Iterator[TextChunk]:
    """The text of every result of the jobs, as it becomes final."""
    with _Watched(call, jobs, rows) as watched:
        outlets = {
            (row, n): _Outlet(job, n, transcript)
            for row, job in enumerate(jobs)
            for n, transcript in enumerate(watched.transcripts[row])
        }
        while watched.advance():
            for outlet in outlets.values():
                yield from outlet.drain("stop" if outlet.transcript.stopped else None)
        generation = watched.generation()
    for row, n in np.ndindex(len(jobs), generation.lengths.shape[1]):
        outlet = outlets.get((row, n)) or _Outlet(jobs[row], n, call.transcript(jobs[row]))
        _complete(outlet.transcript, generation, row, n)
        yield from outlet.drain(_finish_reason(outlet.transcript, generation, row, n))


class _Watched:
    """A stream whose final tokens go into transcripts, and whose hypotheses end when those meet a stop string.

    Where results are ranked at the end, each prompt has one transcript, for the start of its best result. The others
    share that start, unless they turn out to be spare slots, so nothing is final about them until the end.

    Attributes:
        has_ended: For each job, whether its results are final.
    """

    def __init__(self, call: Call, jobs: Sequence[Job], rows: int) -> None:
        strategy = call.strategy
        self._ranked = strategy.reorders or type(strategy).results is not decode.Strategy.results
        self.transcripts = [
            [call.transcript(job) for _ in range(1 if self._ranked else strategy.width)] for job in jobs
        ]
        self.has_ended = np.zeros(len(jobs), bool)
        # A short last batch is filled with rows that have ended, so that it needs no compilation of its own.
        self._steps = decode.stream(call.model, **_arguments(call, [*jobs, *[jobs[0]] * (rows - len(jobs))]))
        if rows > len(jobs):
            self._steps.finish(np.repeat(np.arange(rows)[:, None] >= len(jobs), strategy.width, axis=1))

    def advance(self) -> bool:
        """Takes a step, if there is one left."""
        if (step := next(self._steps, None)) is None:
            self.has_ended[:] = True
            return False
        stopped = np.zeros_like(step.finished)
        for row, transcripts in enumerate(self.transcripts):
            for n, transcript in enumerate(transcripts):
                if self._ranked:
                    known = len(transcript.tokens)
                    transcript.extend(step.committed[row][known:], step.committed_logprobs[row][known:])
                elif step.mask[row, n]:
                    transcript.extend([step.tokens[row, n]], [step.logprobs[row, n]])
            stopped[row] = [transcript.stopped for transcript in transcripts]
        if (stopped & ~step.finished).any():
            self._steps.finish(stopped)
        self.has_ended = (stopped | step.finished).all(axis=1)[: len(self.has_ended)]
        return True

    def generation(self) -> decode.Generation:
        return jax.device_get(self._steps.result())

    def __enter__(self) -> "_Watched":
        return self

    def __exit__(self, *exception: object) -> None:
        self._steps.close()


class _Outlet:
    """Hands out each part of a transcript once."""

    def __init__(self, job: Job, sequence_index: int, transcript: Transcript) -> None:
        self.transcript, self._place, self._lead = transcript, (job.index, sequence_index), job.lead
        self._sent, self._read, self._closed = 0, 0, False

    def drain(self, finish_reason: Ending | None) -> Iterator[TextChunk]:
        """The next chunk, if there is new text or this is the end."""
        if self._lead:
            yield TextChunk(self._lead, *self._place, [], [], [])
            self._lead = ""
        source = self.transcript
        has_text, self._read = any(source.texts[self._read :]), len(source.texts)
        if not self._closed and (has_text or finish_reason):
            new, self._sent, self._closed = slice(self._sent, self._read), self._read, bool(finish_reason)
            texts = source.texts[new]
            yield TextChunk(
                "".join(texts), *self._place, source.tokens[new], texts, source.logprobs[new], finish_reason
            )


def _arguments(call: Call, jobs: Sequence[Job]) -> dict[str, Any]:
    keys = np.stack([call.seeds.key(job.index) for job in jobs]) if call.strategy.samples else None
    return {"input_ids": [job.ids for job in jobs], "key": keys, **call.lengths, **jobs[0].decoding.arguments}


def _complete(transcript: Transcript, generation: decode.Generation, row: int, n: int) -> None:
    rest = row, n, slice(len(transcript.tokens), generation.lengths[row, n])
    transcript.extend(generation.tokens[rest].tolist(), generation.logprobs[rest].tolist())
    transcript.close()


def _finish_reason(transcript: Transcript, generation: decode.Generation, row: int, n: int) -> Ending:
    reason = decode.FinishReason(int(generation.finish_reason[row, n]))
    return "stop" if transcript.stopped else cast(Ending, reason.name.lower())
