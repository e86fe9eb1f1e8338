"""Results and chunks as OpenAI's responses and events."""

import abc
import collections
import json
import time
import uuid
from collections.abc import Mapping
from typing import Any, ClassVar

from jaxgen._openai.request import ApiRequest
from jaxgen._openai.values import RequestError
from jaxgen.server import _logprobs
from jaxgen.server._echo import Echo
from jaxgen.text import GeneratedText, TextChunk

Fields = dict[str, Any]


class Reply(abc.ABC):
    """The response to one request: `whole`, or else `opening`, `events` for each chunk, and `closing`."""

    _PREFIX: ClassVar[str]
    _OBJECTS: ClassVar[tuple[str, str]]  # The `object` field of a whole response, and of an event.

    def __init__(self, request: ApiRequest, model: str, prompts: list[Echo]) -> None:
        self._request, self._prompts, self._top = request, prompts, request.top_logprobs
        self._has_ids = request.fields.get("return_token_ids", False)
        self._head: Fields = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "object": self._OBJECTS[request.streams],
            "created": int(time.time()),
            "model": model,
        }
        if request.fields.get("stream_options"):
            self._head["usage"] = None

    def whole(self, results: list[list[GeneratedText]]) -> Fields:
        choices = [self._choice(index, result) for index, result in enumerate(one for some in results for one in some)]
        return {**self._head, "choices": choices, "usage": self._usage(results)}

    @abc.abstractmethod
    def opening(self) -> list[Fields]: ...

    def events(self, chunk: TextChunk) -> list[Fields]:
        index = chunk.prompt_index * self._request.n + chunk.sequence_index
        return [{**self._head, "choices": [self._choice(index, chunk)]}]

    def closing(self, results: list[list[GeneratedText]]) -> list[Fields]:
        return [{**self._head, "choices": [], "usage": self._usage(results)}] if "usage" in self._head else []

    def _choice(self, index: int, part: GeneratedText | TextChunk) -> Fields:
        require_no_error(part)
        ids = {"token_ids": part.tokens} if self._has_ids else {}
        reason = "length" if part.finish_reason == "pruned" else part.finish_reason  # OpenAI's word for a cut answer.
        return {"index": index, "finish_reason": reason, **self._content(index, part), **ids}

    @abc.abstractmethod
    def _content(self, index: int, part: GeneratedText | TextChunk) -> Fields: ...

    def _about(self, prompt: Echo) -> Fields:
        """What vLLM's fields add about a prompt."""
        fields: Fields = {"prompt_token_ids": prompt.ids} if self._has_ids else {}
        if (count := self._request.fields.get("prompt_logprobs")) is not None:
            fields["prompt_logprobs"] = _logprobs.for_prompt(prompt, count)
        return fields

    def _usage(self, results: list[list[GeneratedText]]) -> Fields:
        read = sum(len(prompt.ids) for prompt in self._prompts)
        made = sum(len(result.tokens) for some in results for result in some)
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(some[0].cached_tokens for some in results)},
        }


class CompletionReply(Reply):
    _PREFIX, _OBJECTS = "cmpl", ("text_completion", "text_completion")

    def __init__(self, request: ApiRequest, model: str, prompts: list[Echo]) -> None:
        super().__init__(request, model, prompts)
        self._lengths = collections.Counter[int]()  # Of each choice's text so far.

    def opening(self) -> list[Fields]:
        if not (self._has_ids or self._request.echoing_field):
            return []
        indices = range(len(self._prompts) * self._request.n)
        return [{**self._head, "choices": [{"index": i, "finish_reason": None, **self._start(i)}]} for i in indices]

    def _start(self, index: int) -> Fields:
        """What a choice has before its first new token."""
        prompt, text, logprobs = self._prompts[index // self._request.n], "", None
        if self._request.fields.get("echo"):
            text, self._lengths[index] = prompt.text, len(prompt.text)
            logprobs = None if self._top is None else _logprobs.for_echo(prompt, self._top)
        return {"text": text, "logprobs": logprobs, **self._about(prompt)}

    def _content(self, index: int, part: GeneratedText | TextChunk) -> Fields:
        start: Fields = {"text": "", "logprobs": None} if isinstance(part, TextChunk) else self._start(index)
        logprobs = None if self._top is None else _logprobs.for_completion(part, self._top, self._lengths[index])
        if logprobs and (before := start["logprobs"]):
            logprobs = {name: [*before[name], *more] for name, more in logprobs.items()}
        self._lengths[index] += len(part.text)
        return {**start, "text": start["text"] + part.text, "logprobs": logprobs}


class ChatReply(Reply):
    _PREFIX, _OBJECTS = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, request: ApiRequest, model: str, prompts: list[Echo], pieces: Mapping[int, bytes]) -> None:
        super().__init__(request, model, prompts)
        self._pieces = pieces
        self._calls = collections.Counter[int]()  # Of each choice so far.

    def whole(self, results: list[list[GeneratedText]]) -> Fields:
        return super().whole(results) | self._about(self._prompts[0])

    def opening(self) -> list[Fields]:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        first, *others = ({**self._head, "choices": [{"index": index, **start}]} for index in range(self._request.n))
        return [first | self._about(self._prompts[0]), *others]

    def _content(self, index: int, part: GeneratedText | TextChunk) -> Fields:
        is_chunk = isinstance(part, TextChunk)
        parsed = (part.delta if isinstance(part, TextChunk) else part.message) or {}
        message: Fields = {"content": parsed["content"]} if "content" in parsed else {}
        if reasoning := parsed.get("reasoning_content"):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}  # Clients know it by either name.
        if calls := parsed.get("tool_calls"):
            message["tool_calls"] = [self._call(index, call, is_chunk) for call in calls]
        if not is_chunk:
            message = {"role": "assistant", **message, "refusal": None}
            message["content"] = message.get("content") or (None if calls else "")
        fields: Fields = {"delta" if is_chunk else "message": message}
        fields["logprobs"] = None if self._top is None else _logprobs.for_chat(part, self._top, self._pieces)
        return fields | ({"finish_reason": "tool_calls"} if part.finish_reason == "stop" and self._calls[index] else {})

    def _call(self, index: int, call: Fields, is_chunk: bool) -> Fields:
        function, place = call["function"], {"index": self._calls[index]} if is_chunk else {}
        self._calls[index] += 1
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        written = {"name": function["name"], "arguments": arguments}
        return {**place, "id": call_id(call), "type": "function", "function": written}


def call_id(call: Fields) -> str:
    return call.get("id") or uuid.uuid4().hex[:9]  # Mistral's templates refuse any but nine letters and digits.


def require_no_error(part: GeneratedText | TextChunk) -> None:
    if part.finish_reason == "error":
        raise RequestError("a result ended early, as no token was allowed or the logits held NaN", status=500)
