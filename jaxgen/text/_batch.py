"""Runs a few prompts together: as a stream of text, or to the end."""

import math
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxgen import decode
from jaxgen.decode._generate import generate_planned
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._stream import stream_planned
from jaxgen.text._call import Call, Job
from jaxgen.text._results import Ending, GeneratedText, TextChunk
from jaxgen.text._tokens.detokenize import texts_in_place
from jaxgen.text._tokens.transcript import Likeliest, Transcript


class Group(NamedTuple):
    """What some jobs have in common.

    Attributes:
        prefix: The start of all their prompts, if that has been read.
        length: Its number of tokens.
        keep_result: For a session's one job: what is given the prefix of its result.
    """

    plan: Plan
    prefix: decode.Prefix | None
    length: int
    keep_result: Callable[[decode.Prefix], None] | None


class Finished(NamedTuple):
    """A job, and its row of a `Generation`."""

    job: Job
    generation: decode.Generation
    row: int


def generate(call: Call, group: Group, jobs: Sequence[Job], finished: MutableSequence[Finished]) -> None:
    """Adds each job to `finished`. If it is interrupted, it adds those that had ended."""
    if not watches_for_stops(call):
        generation = _on_host(group, generate_planned(**_arguments(call, group, jobs)))
        finished += [Finished(job, generation, row) for row, job in enumerate(jobs)]
        return
    with _Watched(call, group, jobs) as watched:
        try:
            while watched.advance():
                pass
        finally:
            if watched.has_ended.any():
                generation = watched.generation()
                finished += [Finished(job, generation, row) for row, job in enumerate(jobs) if watched.has_ended[row]]


def watches_for_stops(call: Call) -> bool:
    """Whether stop strings end the work. Beams are only cut afterwards, so that their scores stay the search's."""
    return bool(call.stops) and not call.strategy.reorders


def was_stopped_in_vain(call: Call, finished: Finished) -> bool:
    """Whether the device found a stop string that the text lacks, since the tokenizer tidied a space away."""
    generation = jax.device_get(finished.generation)
    for n in np.flatnonzero(generation.finish_reason[finished.row] == decode.FinishReason.STOP).tolist():
        _complete(transcript := call.transcript(finished.job), generation, finished.row, n)
        if not transcript.stopped:
            return True
    return False


def results(call: Call, finished: Finished) -> list[GeneratedText]:
    job, generation, row = finished.job, jax.device_get(finished.generation), finished.row
    return [_result(call, job, generation, row, n) for n in range(generation.lengths.shape[1])]


def _result(call: Call, job: Job, generation: decode.Generation, row: int, n: int) -> GeneratedText:
    transcript = call.transcript(job)
    _complete(transcript, generation, row, n)
    kept = row, n, slice(len(transcript.tokens))
    token_scores = generation.token_scores[kept].tolist()
    keeps_score = len(transcript.tokens) == generation.lengths[row, n] or call.strategy.reorders
    return GeneratedText(
        text=job.lead + "".join(transcript.texts),
        score=float(generation.scores[row, n]) if keeps_score else math.fsum(token_scores),
        finish_reason=_finish_reason(transcript, generation, row, n),
        tokens=transcript.tokens,
        token_texts=transcript.texts,
        logprobs=transcript.logprobs,
        token_scores=token_scores,
        logits=None if generation.logits is None else np.array(generation.logits[kept]),
        hidden=None if generation.hidden is None else np.array(generation.hidden[kept], np.float32),
        cached_tokens=job.cached_tokens,
        **_top_fields(call, job, transcript, slice(0, len(transcript.tokens))),
    )


def stream(call: Call, group: Group, jobs: Sequence[Job]) -> Iterator[TextChunk]:
    """The text of every result of the jobs, as it becomes final."""
    with _Watched(call, group, jobs) as watched:
        outlets = {
            (row, n): _Outlet(call, job, n, transcript)
            for row, job in enumerate(jobs)
            for n, transcript in enumerate(watched.transcripts[row])
        }
        while watched.advance() and not watched.has_ended.all():
            for outlet in outlets.values():
                yield from outlet.drain("stop" if outlet.transcript.stopped else None)
        # Before the last chunks, after which a caller need not come back, so that a session keeps the result.
        generation = watched.generation()
    for row, n in np.ndindex(len(jobs), generation.lengths.shape[1]):
        outlet = outlets.get((row, n)) or _Outlet(call, jobs[row], n, call.transcript(jobs[row]))
        _complete(outlet.transcript, generation, row, n)
        yield from outlet.drain(_finish_reason(outlet.transcript, generation, row, n))


class _Watched:
    """A stream whose final tokens go into transcripts, and whose hypotheses end when those meet a stop string.

    Where results are ranked at the end, each prompt has one transcript, for the start of its best result. The others
    share that start, unless they turn out to be spare lanes, so nothing is final about them until the end.

    Attributes:
        has_ended: For each job, whether its results are final.
    """

    def __init__(self, call: Call, group: Group, jobs: Sequence[Job]) -> None:
        self._group, self._ranks = group, call.strategy.ranks
        width = 1 if self._ranks else call.strategy.width
        self.transcripts = [[call.transcript(job) for _ in range(width)] for job in jobs]
        self.has_ended = np.zeros(len(jobs), bool)
        self._steps = stream_planned(**_arguments(call, group, jobs))

    def advance(self) -> bool:
        """Takes a step, if there is one left."""
        if (step := next(self._steps, None)) is None:
            self.has_ended[:] = True
            return False
        stopped = np.zeros_like(step.finished)
        for row, transcripts in enumerate(self.transcripts):
            for n, transcript in enumerate(transcripts):
                if not self._ranks and step.mask[row, n]:
                    at = row, slice(n, n + 1)
                    transcript.extend(step.tokens[at], step.logprobs[at], _likeliest(step, at))
                elif self._ranks and step.top_tokens is None:  # Those of committed tokens come only with the results.
                    known = len(transcript.tokens)
                    transcript.extend(step.committed[row][known:], step.committed_logprobs[row][known:])
            stopped[row] = [transcript.stopped for transcript in transcripts]
        if (stopped & ~step.finished).any():
            self._steps.finish(stopped)
        self.has_ended = (stopped | step.finished).all(axis=1)
        return True

    def generation(self) -> decode.Generation:
        """What has been made. No more steps are taken."""
        self._steps.close()
        return _on_host(self._group, self._steps.result())

    def __enter__(self) -> "_Watched":
        return self

    def __exit__(self, *exception: object) -> None:
        self._steps.close()


class _Outlet:
    """Hands out each part of a transcript once."""

    def __init__(self, call: Call, job: Job, sequence_index: int, transcript: Transcript) -> None:
        self.transcript, self._call, self._job, self._place = transcript, call, job, (job.index, sequence_index)
        self._lead, self._sent, self._read, self._closed = job.lead, 0, 0, False

    def drain(self, finish_reason: Ending | None) -> Iterator[TextChunk]:
        """The next chunk, if there is new text or this is the end."""
        if self._lead:
            yield TextChunk(self._lead, *self._place, [], [], [], **self._top(slice(0, 0)))
            self._lead = ""
        source = self.transcript
        has_text, self._read = any(source.texts[self._read :]), len(source.texts)
        if not self._closed and (has_text or finish_reason):
            new, self._sent, self._closed = slice(self._sent, self._read), self._read, bool(finish_reason)
            tokens, texts, logprobs = source.tokens[new], source.texts[new], source.logprobs[new]
            yield TextChunk("".join(texts), *self._place, tokens, texts, logprobs, finish_reason, **self._top(new))

    def _top(self, part: slice) -> dict[str, Any]:
        return _top_fields(self._call, self._job, self.transcript, part)


def _arguments(call: Call, group: Group, jobs: Sequence[Job]) -> dict[str, Any]:
    return {
        "model": call.model,
        "plan": group.plan.with_limits(max_new_tokens=tuple(job.budget for job in jobs)),
        "input_ids": [job.ids[group.length :] for job in jobs],
        "key": np.stack([call.seeds.key(job.index) for job in jobs]) if call.strategy.samples else None,
        "negative_prompt_ids": call.negative_ids,
        "prefix": group.prefix,
        "return_prefix": group.keep_result is not None,
    }


def _on_host(group: Group, generation: decode.Generation) -> decode.Generation:
    # Fetching the results first brings out any error of the run, after which its cache must not be kept.
    results = jax.device_get(generation.replace(prefix=None))
    if group.keep_result is not None and generation.prefix is not None:
        group.keep_result(generation.prefix)
    return results


def _likeliest(source: decode.Step | decode.Generation, at: tuple[int | slice, ...]) -> list[Likeliest]:
    if source.top_tokens is None or source.top_logprobs is None:
        return []
    return list(map(Likeliest, source.top_tokens[at].tolist(), source.top_logprobs[at].tolist()))


def _top_fields(call: Call, job: Job, transcript: Transcript, part: slice) -> dict[str, Any]:
    """The likeliest tokens in the place of some of a result's, if they were asked for."""
    if not job.plan.recording.top_logprobs:
        return {}
    tokens, before = [top.tokens for top in transcript.likeliest[part]], transcript.tokens[: part.start]
    return {
        "top_tokens": tokens,
        "top_texts": texts_in_place(call.tokenizer, tokens, transcript.tokens[part], [*job.context, *before]),
        "top_logprobs": [top.logprobs for top in transcript.likeliest[part]],
    }


def _complete(transcript: Transcript, generation: decode.Generation, row: int, n: int) -> None:
    rest = row, n, slice(len(transcript.tokens), generation.lengths[row, n])
    transcript.extend(
        generation.tokens[rest].tolist(), generation.logprobs[rest].tolist(), _likeliest(generation, rest)
    )
    transcript.close()


def _finish_reason(transcript: Transcript, generation: decode.Generation, row: int, n: int) -> Ending:
    reason = decode.FinishReason(int(generation.finish_reason[row, n]))
    return "stop" if transcript.stopped else cast(Ending, reason.name.lower())
