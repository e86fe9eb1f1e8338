"""The message of one result as it grows. Streams and plain calls both use it, which is why they agree."""

import copy
import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from jaxgen.text._messages.template import CALLS, CONTENT, REASONING, ResponseTemplate, Thought
from jaxgen.text._messages.tools import Schemas, parse_calls
from jaxgen.text._tokens.transcript import ThoughtTracker

_AFTER_A_CALL = "\0"
"""A parser that goes on after a call reads this first, so that nothing counts as the start of the answer."""


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read the answers to one prompt.

    Attributes:
        schemas: Those of the tools that a call may name; `None` for any name. What is no such call is content.
        prefix: What the prompt holds of the answer.
        reasoning: That of a message that is continued.
        special: The text of each special token.
        ends: The tokens that end an answer.
        thought: Where the prompt ends.
    """

    template: ResponseTemplate
    schemas: Schemas | None
    prefix: str
    reasoning: str
    special: Mapping[int, str]
    ends: Container[int]
    thought: Thought = "after"

    def tracker(self) -> ThoughtTracker | None:
        """For stop strings, if the answer may have a thought."""
        if self.template.tags is None or self.thought == "after":
            return None
        return ThoughtTracker(self.template.tags, self.thought == "inside", self.special)


class Reader:
    """Feeds transformers' parser, and builds the message from its events.

    Attributes:
        message: What has been read so far.
        open_call: The text from the start of a call on, while its end has not been found.
    """

    def __init__(self, reading: Reading) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._reading, self._template = reading, reading.template
        self.message: dict[str, Any] = copy.deepcopy(reading.template.defaults)
        self._parser = ResponseParser(self._template.splitter, prefix=reading.prefix)
        self._delta: dict[str, Any] = {}
        self._blanks: dict[str, str] = {}  # The white space that a field ends with so far, which may yet be stripped.
        self._hidden: set[str] = set()
        self._end, self._follows_special, self._newest_field = "", False, CONTENT
        self.open_call: str | None = None
        self._tried = 0  # The call is known not to end before this place.
        self._add(REASONING, reading.reasoning)
        self._handle(self._parser.initial_events)
        self._take_calls()

    def read(self, tokens: Sequence[int], texts: Sequence[str]) -> None:
        """Takes tokens and their parts of the text. A special token may be a delimiter, even if it has no part."""
        for token, text in zip(tokens, texts, strict=True):
            special = self._reading.special.get(token, "")
            if special and token in self._reading.ends:
                self._end = special
            if special and (special == self._end or not text):
                self._hidden.add(special)
            if self._follows_special and (broken := text.removesuffix(text.lstrip("\ufffd"))):
                # A character that a special token has broken off shows only now, and would split a delimiter.
                self._add_text(self._newest_field, broken)
                text = text.removeprefix(broken)
            self._follows_special = bool(special)
            self._feed(text or special)
            self._take_calls()

    def close(self, stop_string: str | None) -> None:
        while True:
            if self.open_call is None:
                self._handle(self._parser.finalize()[1])
            if self.open_call is None:
                return
            self._go_on(self._last_call(self.open_call, stop_string or ""))

    def take_delta(self) -> dict[str, Any]:
        """What has been added to the message since the last time."""
        delta, self._delta = self._delta, {}
        return delta

    def _feed(self, text: str) -> None:
        if self.open_call is None:
            self._handle(self._parser.feed(text))
        else:
            self.open_call += text

    def _go_on(self, rest: str) -> None:
        """Reads what follows a call."""
        self._parser, self.open_call, self._tried = type(self._parser)(self._template.splitter, prefix=""), None, 0
        self._parser.feed(_AFTER_A_CALL)
        self._feed(rest)

    def _take_calls(self) -> None:
        while self.open_call is not None and (end := self._take_call(self.open_call, is_whole=False)) is not None:
            self._go_on(self.open_call[end:])

    def _take_call(self, text: str, *, is_whole: bool) -> int | None:
        """Adds the calls that a text begins with, and says where they end: at the first delimiter where they parse."""
        opening, schemas = self._template.call_opening.search(text), self._reading.schemas
        if opening is None or (opening.end() == len(text) and not is_whole):  # A name at the end may yet grow.
            return None
        if schemas is not None and not (schemas and opening.groupdict().get("name") in (*schemas, None)):
            self._add_text(CONTENT, self._visible(text[: opening.end()]))
            return opening.end()
        start = opening.end() if is_whole else max(opening.end(), self._tried)
        for closing in self._template.call_closing.finditer(text, start):
            if closing.end() == len(text) and not is_whole:  # It may yet grow.
                return None
            if calls := parse_calls(self._template, schemas, opening[0], text[opening.end() : closing.start()]):
                self._add(CALLS, calls)
                return closing.end()
            self._tried = closing.start() + 1
        return None

    def _last_call(self, text: str, stop_string: str) -> str:
        """Settles a call that is open when the answer ends, and returns what follows it."""
        own = text.removesuffix(self._end)
        # An end token or a stop string is often the closing delimiter.
        for whole in dict.fromkeys([text, own + stop_string]):
            if (end := self._take_call(whole, is_whole=True)) is not None:
                return text[end:]
        opening = self._template.call_opening.search(own)
        start = len(own) if opening is None else opening.end()
        is_json = self._template.fields[CALLS].get("content") == "json"  # Which shows by itself that it is whole.
        if (
            opening
            and is_json
            and (calls := parse_calls(self._template, self._reading.schemas, opening[0], own[start:]))
        ):
            self._add(CALLS, calls)
            return ""
        closing = self._template.call_closing.search(own, start)
        end = len(own) if closing is None else closing.end()
        self._add_text(CONTENT, own[:end])
        return own[end:]

    def _visible(self, text: str) -> str:
        for special in self._hidden:
            text = text.replace(special, "")
        return text

    def _handle(self, events: Iterable[dict[str, Any]]) -> None:
        for event in events:
            name = event["field"]
            if name in self._template.texts and event["type"] == "region_chunk":
                self._add_text(name, self._visible(event["text"]))
            elif name == CALLS:
                if event["type"] == "region_chunk":
                    self.open_call = (self.open_call or "") + event["text"]
            elif name not in self._template.texts and event["type"] == "region_close":
                self._add_region(name, *event["value"])

    def _add_text(self, name: str, text: str) -> None:
        self._newest_field = name
        if self._template.fields.get(name, {}).get("content_args", {}).get("strip", True):
            whole = self._blanks.get(name, "") + text if self.message.get(name) else text.lstrip()
            text = whole.rstrip()
            self._blanks[name] = whole[len(text) :]
        self._add(name, text)

    def _add_region(self, name: str, opening: str, body: str, closing: str) -> None:
        body = body if closing else body.removesuffix(self._end)
        value = self._template.parse(name, opening + body + closing)
        if value is None:
            self._add_text(CONTENT, (opening + body + closing).removesuffix(self._end))
        elif self._template.fields[name].get("repeats"):
            self._add(name, value)
        else:
            self.message[name] = self._delta[name] = value

    def _add(self, name: str, more: str | list[Any]) -> None:
        if more:
            for target in (self.message, self._delta):
                target[name] = target[name] + more if target.get(name) else copy.copy(more)
