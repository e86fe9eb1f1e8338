"""The text of one prompt's results: in chunks while the engine makes them, and whole at the end."""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from jaxgen.decode._engine.job import Client, NewTokens
from jaxgen.decode._engine.runner import Runner
from jaxgen.decode._request.inputs import PromptArguments
from jaxgen.strategies._hypotheses import FinishReason
from jaxgen.text._call import Task
from jaxgen.text._messages.reader import Reader
from jaxgen.text._prompts.forms import blame
from jaxgen.text._results import ARRAYS, Ending, GeneratedText, TextChunk
from jaxgen.text._tokens.detokenize import texts_in_place
from jaxgen.text._tokens.transcript import Likeliest, Transcript
from jaxgen.transforms._unhurried import may_cut_short


class Answer:
    """Makes a task into a job of the engine, and listens to it for stop strings and for text to stream.

    Args:
        streams: Whether `chunks` will be called while the job runs.
    """

    def __init__(self, runner: Runner, task: Task, *, streams: bool = False) -> None:
        call, strategy = task.call, task.plan.strategy
        self.task, self._outlets = task, dict[int, _Outlet]()
        self._may_be_cut = may_cut_short(task.plan.transform)  # Only the result then says why a text has stopped.
        # Beams are cut at a stop string only afterwards, so that their scores stay those of the search.
        listens = streams or (bool(call.stops) and not strategy.reorders)
        # The likeliest tokens along a ranked result are known only at the end.
        listens &= not (strategy.ranks and task.plan.recording.top_logprobs)
        batch = PromptArguments(
            np.array([task.ids]), key=task.key, negative_prompt_ids=call.negative_ids, images=task.images
        )
        with blame(task.index):
            client = Client(self._listen if listens else None, task.turn_start)
            self.job = runner.make_job(task.plan, batch, client, task.rules, call.variant)

    def chunks(self) -> Iterator[TextChunk]:
        """The text that has become final since the last time. Once the job has a result, that is all the rest."""
        if self.job.result is None:
            for outlet in self._outlets.values():
                if not (outlet.transcript.stopped and self._may_be_cut):
                    yield from outlet.drain("stop" if outlet.transcript.stopped else None)
            return
        for n in range(self.job.result.lengths.shape[1]):
            outlet = self._outlet(n)
            yield from outlet.drain(self._complete(outlet.transcript, n))

    def results(self) -> list[GeneratedText]:
        assert self.job.result is not None
        return [self._result(n) for n in range(self.job.result.lengths.shape[1])]

    def _outlet(self, n: int) -> "_Outlet":
        if n not in self._outlets:
            self._outlets[n] = _Outlet(self.task, n)
        return self._outlets[n]

    def _listen(self, n: int, new: NewTokens) -> bool:
        transcript = self._outlet(n).transcript
        transcript.extend(new.tokens, new.logprobs, map(Likeliest, new.top_tokens, new.top_logprobs))
        return transcript.stopped

    def _complete(self, transcript: Transcript, n: int) -> Ending:
        """Adds the tokens of a result that the transcript lacks, and says why the text has ended."""
        generation: Any = self.job.result
        rest = 0, n, slice(len(transcript.tokens), generation.lengths[0, n])
        tops: Any = [
            [] if top is None else top[rest].tolist() for top in (generation.top_tokens, generation.top_logprobs)
        ]
        transcript.extend(generation.tokens[rest].tolist(), generation.logprobs[rest].tolist(), map(Likeliest, *tops))
        transcript.close()
        is_whole = len(transcript.tokens) == generation.lengths[0, n]
        if transcript.stopped and not (self._may_be_cut and is_whole):
            return "stop"
        return cast(Ending, FinishReason(generation.finish_reason[0, n]).name.lower())

    def _result(self, n: int) -> GeneratedText:
        generation: Any = self.job.result
        task, transcript = self.task, self.task.transcript()
        ending = self._complete(transcript, n)
        kept = 0, n, slice(len(transcript.tokens))
        token_scores = generation.token_scores[kept].tolist()
        keeps_score = len(transcript.tokens) == generation.lengths[0, n] or task.plan.strategy.reorders
        reader = None if task.reading is None else Reader(task.reading)
        if reader is not None:
            reader.read(transcript.tokens, transcript.texts)
            reader.close(transcript.stop_string)
        arrays: Any = {name: np.array(x[kept]) for name in ARRAYS if (x := getattr(generation, name)) is not None}
        return GeneratedText(
            text=task.lead + "".join(transcript.texts),
            score=float(generation.scores[0, n]) if keeps_score else math.fsum(token_scores),
            finish_reason=ending,
            tokens=transcript.tokens,
            token_texts=transcript.texts,
            logprobs=transcript.logprobs,
            token_scores=token_scores,
            **arrays,
            cached_tokens=self.job.cached_tokens or 0,
            message=None if reader is None else reader.message,
            stop_string=task.call.stop_string(transcript),
            prompt_tokens=list(task.ids),
            **_top_fields(task, transcript, slice(0, len(transcript.tokens))),
        )


class _Outlet:
    """Hands out each part of one result's text once."""

    def __init__(self, task: Task, sequence_index: int) -> None:
        self.transcript, self._task, self._indices = task.transcript(), task, (task.index, sequence_index)
        self._lead, self._sent, self._seen, self._is_closed = task.lead, 0, 0, False
        self._reader = None if task.reading is None else Reader(task.reading)

    def drain(self, finish_reason: Ending | None) -> Iterator[TextChunk]:
        """The next chunk, if there is new text or this is the end."""
        source = self.transcript
        if self._lead:
            top = _top_fields(self._task, source, slice(0, 0))
            yield TextChunk(self._lead, *self._indices, [], [], [], delta=None if self._reader is None else {}, **top)
            self._lead = ""
        has_text, self._seen = any(source.texts[self._seen :]), len(source.texts)
        if not self._is_closed and (has_text or finish_reason):
            new, self._sent, self._is_closed = slice(self._sent, self._seen), self._seen, bool(finish_reason)
            tokens, texts, top = source.tokens[new], source.texts[new], _top_fields(self._task, source, new)
            logprobs, delta = source.logprobs[new], self._delta(tokens, texts)
            yield TextChunk("".join(texts), *self._indices, tokens, texts, logprobs, finish_reason, delta=delta, **top)

    def _delta(self, tokens: list[int], texts: list[str]) -> dict[str, Any] | None:
        if self._reader is None:
            return None
        self._reader.read(tokens, texts)
        if self._is_closed:
            self._reader.close(self.transcript.stop_string)
        return self._reader.take_delta()


def _top_fields(task: Task, transcript: Transcript, part: slice) -> dict[str, Any]:
    """The likeliest tokens at some positions of a result, if they were asked for."""
    if not task.plan.recording.top_logprobs:
        return {}
    tokens, before = [top.tokens for top in transcript.likeliest[part]], transcript.tokens[: part.start]
    return {
        "top_tokens": tokens,
        "top_texts": texts_in_place(task.call.tokenizer, tokens, transcript.tokens[part], [*task.context, *before]),
        "top_logprobs": [top.logprobs for top in transcript.likeliest[part]],
    }
