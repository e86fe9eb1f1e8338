"""Results and chunks as a response of OpenAI's Responses API, and as its events."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator, Mapping

from jaxgen._openai.request import ApiRequest
from jaxgen.server import _logprobs
from jaxgen.server._echo import Echo
from jaxgen.server._replies import Fields, call_id, require_no_error
from jaxgen.text import GeneratedText, TextChunk

_ECHOED: Fields = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": {"effort": None, "summary": None},
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}
"""The fields of a request that its response repeats, with their defaults."""

_KINDS = {"reasoning": ("rs", "reasoning_text"), "message": ("msg", "output_text")}
"""For each kind of item with text: the start of its id, and the type of its one part."""


class ResponsesReply:
    """Like a `Reply`. A whole response is what the events of one chunk would build."""

    def __init__(
        self, request: ApiRequest, body: Fields, model: str, prompt: Echo, pieces: Mapping[int, bytes]
    ) -> None:
        self._top, self._prompt, self._pieces = request.top_logprobs, prompt, pieces
        self._numbers = itertools.count()
        self._output: list[Fields] = []
        self._open: Fields | None = None  # The item whose text is being written.
        self._texts: list[str] = []
        self._logprobs: list[Fields] = []
        self._head: Fields = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "incomplete_details": None,
            "previous_response_id": None,
            "store": False,
            **{name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()},
        }

    def whole(self, results: list[list[GeneratedText]]) -> Fields:
        list(self._taking(results[0][0], results[0][0].message or {}))
        return self.closing(results)[-1]["response"]

    def opening(self) -> list[Fields]:
        response: Fields = {**self._head, "status": "in_progress", "output": [], "usage": None}
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def events(self, chunk: TextChunk) -> list[Fields]:
        return list(self._taking(chunk, chunk.delta or {}))

    def closing(self, results: list[list[GeneratedText]]) -> list[Fields]:
        result = results[0][0]
        status = "completed" if result.finished else "incomplete"
        events = [] if self._output or self._open else list(self._writing("message", ""))
        events += self._closing_item(status)
        read, made = len(self._prompt.ids), len(result.tokens)
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": _reasoning_tokens(result)},
            "total_tokens": read + made,
        }
        response = {**self._head, "status": status, "output": self._output, "usage": usage}
        if not result.finished:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*events, self._event(status, response=response)]

    def _taking(self, part: GeneratedText | TextChunk, added: Fields) -> Iterator[Fields]:
        require_no_error(part)
        if thought := added.get("reasoning_content"):
            yield from self._writing("reasoning", thought)
        if text := added.get("content"):
            logprobs = [] if self._top is None else _logprobs.for_chat(part, self._top, self._pieces)["content"]
            yield from self._writing("message", text, logprobs)
        for call in added.get("tool_calls") or ():
            yield from self._calling(call)

    def _writing(self, kind: str, text: str, logprobs: list[Fields] | None = None) -> Iterator[Fields]:
        prefix, part = _KINDS[kind]
        if self._open is None or self._open["type"] != kind:
            yield from self._closing_item("completed")
            own: Fields = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._open = {
                "id": f"{prefix}_{uuid.uuid4().hex}",
                "type": kind,
                **own,
                "status": "in_progress",
                "content": [],
            }
            yield self._event("output_item.added", output_index=len(self._output), item=self._open)
            yield self._event("content_part.added", **self._place(), part=self._part())
        self._texts.append(text)
        self._logprobs += logprobs or ()
        extra = {"logprobs": logprobs or []} if kind == "message" else {}
        yield self._event(f"{part}.delta", **self._place(), delta=text, **extra)

    def _closing_item(self, status: str) -> Iterator[Fields]:
        if self._open is not None:
            part = self._part()
            yield self._event(
                f"{part['type']}.done", **self._place(), **{x: part[x] for x in ("text", "logprobs") if x in part}
            )
            yield self._event("content_part.done", **self._place(), part=part)
            yield self._done({**self._open, "status": status, "content": [part]})
            self._open, self._texts, self._logprobs = None, [], []

    def _calling(self, call: Fields) -> Iterator[Fields]:
        yield from self._closing_item("completed")
        name, arguments = call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)
        item = {"id": f"fc_{uuid.uuid4().hex}", "type": "function_call", "call_id": call_id(call), "name": name}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        begun = {**item, "arguments": "", "status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._output), item=begun)
        yield self._event("function_call_arguments.delta", **place, delta=arguments)
        yield self._event("function_call_arguments.done", **place, name=name, arguments=arguments)
        yield self._done({**item, "arguments": arguments, "status": "completed"})

    def _done(self, item: Fields) -> Fields:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _place(self) -> Fields:
        assert self._open is not None
        return {"item_id": self._open["id"], "output_index": len(self._output), "content_index": 0}

    def _part(self) -> Fields:
        assert self._open is not None
        extra = {"annotations": [], "logprobs": list(self._logprobs)} if self._open["type"] == "message" else {}
        return {"type": _KINDS[self._open["type"]][1], "text": "".join(self._texts), **extra}

    def _event(self, kind: str, **fields: object) -> Fields:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _reasoning_tokens(result: GeneratedText) -> int:
    """The number of tokens up to the end of the thought."""
    thought = ((result.message or {}).get("reasoning_content") or "").strip()
    if not thought or (start := result.text.find(thought)) < 0:
        return 0
    return sum(begin < start + len(thought) for begin, _ in result.spans)
