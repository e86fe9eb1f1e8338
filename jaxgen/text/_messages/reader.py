"""The message of one result as it grows. Streams and plain calls both use it, which is why they agree."""

import copy
import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from jaxgen.text._messages.template import CALLS, CONTENT, REASONING, ResponseTemplate
from jaxgen.text._messages.tools import Schemas, parse_calls


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read the answers to one prompt.

    Attributes:
        prefix: What the prompt holds of the answer.
        reasoning: That of a message that is continued.
        special: The text of each special token.
        ends: The tokens that end an answer.
        has_calls: False where a constraint has made all of the answer content, whatever it looks like.
    """

    template: ResponseTemplate
    schemas: Schemas
    prefix: str
    reasoning: str
    special: Mapping[int, str]
    ends: Container[int]
    has_calls: bool


class Reader:
    """Feeds transformers' parser, and builds the message from its events.

    Attributes:
        message: What has been read so far.
    """

    def __init__(self, reading: Reading) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._reading, self._template = reading, reading.template
        self.message: dict[str, Any] = copy.deepcopy(reading.template.defaults)
        self._parser = ResponseParser(self._template.splitter, prefix=reading.prefix)
        self._delta: dict[str, Any] = {}
        self._blanks: dict[str, str] = {}  # The white space that a field ends with so far, which may yet be stripped.
        self._hidden: set[str] = set()
        self._end = self._stop_string = ""
        self._add(REASONING, reading.reasoning)
        self._handle(self._parser.initial_events)

    def read(self, tokens: Sequence[int], texts: Sequence[str]) -> None:
        """Takes tokens and their parts of the text. A special token may be a delimiter, even if it has no part."""
        for token, text in zip(tokens, texts, strict=True):
            special = self._reading.special.get(token, "")
            if special and token in self._reading.ends:
                self._end = special
            if special and (special == self._end or not text):
                self._hidden.add(special)
            self._handle(self._parser.feed(text or special))

    def close(self, stop_string: str | None) -> None:
        self._stop_string = stop_string or ""
        self._handle(self._parser.finalize()[1])

    def take_delta(self) -> dict[str, Any]:
        """What has been added to the message since the last time."""
        delta, self._delta = self._delta, {}
        return delta

    def _handle(self, events: Iterable[dict[str, Any]]) -> None:
        for event in events:
            name = event["field"]
            if name in self._template.texts and event["type"] == "region_chunk":
                text = event["text"]
                for special in self._hidden:
                    text = text.replace(special, "")
                self._add_text(name, text)
            elif name not in self._template.texts and event["type"] == "region_close":
                self._add_region(name, *event["value"])

    def _add_text(self, name: str, text: str) -> None:
        if self._template.fields.get(name, {}).get("content_args", {}).get("strip", True):
            whole = self._blanks.get(name, "") + text if self.message.get(name) else text.lstrip()
            text = whole.rstrip()
            self._blanks[name] = whole[len(text) :]
        self._add(name, text)

    def _add_region(self, name: str, opening: str, body: str, closing: str) -> None:
        body = body if closing else body.removesuffix(self._end)
        value: Any = None
        if name != CALLS:
            value = self._template.parse(name, opening + body + closing)
        elif self._reading.has_calls:
            # A stop string is often the closing tag, which is then left out of the text.
            endings = [closing] if closing else dict.fromkeys([self._stop_string, ""])
            values = (parse_calls(self._template, self._reading.schemas, opening, body, end) for end in endings)
            value = next(filter(None, values), None)
        if value is None:
            self._add_text(CONTENT, (opening + body + closing).removesuffix(self._end))
        elif name == CALLS or self._template.fields[name].get("repeats"):
            self._add(name, value)
        else:
            self.message[name] = self._delta[name] = value

    def _add(self, name: str, more: str | list[Any]) -> None:
        for target in (self.message, self._delta) if more else ():
            target[name] = target[name] + more if target.get(name) else copy.copy(more)
