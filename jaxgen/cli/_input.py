"""Reads prompts or texts from an argument, a file or standard input: plain text, JSON Lines or JSON."""

import argparse
import contextlib
import dataclasses
import hashlib
import io
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from jaxgen._core.json import Json
from jaxgen._openai.request import ApiRequest
from jaxgen.cli._flags import UsageError
from jaxgen.cli._line_settings import batch_request, is_batch_line, take_settings

_FORMATS = {".txt": "text", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_LINE_END = re.compile(r"\r*\n|\r")
_LIKE_JSON = re.compile(r'\s*(\[\s*)*[\[{]\s*"')
_PROMPT_KEYS = ("prompt", "messages", "text")
_TEMPLATE_KEYS = ("tools", "chat_template_kwargs")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One prompt or text.

    Attributes:
        place: Where it was found, for errors.
        prompt: A string or a list of chat messages.
        continuation: What to score after it.
        metadata: The other keys of its JSON object.
        settings: Its own arguments of the pipeline.
        request: The request that it is a prompt of, if it is from one of OpenAI's batch files.
        index: Its place among that request's prompts.
    """

    place: str
    prompt: Json
    continuation: str | None = None
    metadata: dict[str, Json] = dataclasses.field(default_factory=dict)
    settings: dict[str, Json] = dataclasses.field(default_factory=dict)
    request: ApiRequest | None = None
    index: int = 0

    def as_chat(self) -> "Entry":
        if _is_ids(self.prompt):
            raise ValueError(f"{self.place}: it is token ids, which --chat cannot put in a message")
        if not isinstance(self.prompt, str):
            return self
        return dataclasses.replace(self, prompt=[{"role": "user", "content": self.prompt}])

    def after_images(self, paths: list[str]) -> "Entry":
        """The chat, with these images at the start of its last message."""
        *before, last = self.prompt
        if not isinstance(last, dict):
            return self  # The pipeline says what is wrong with it.
        own = (
            last["content"]
            if isinstance(last.get("content"), list)
            else [{"type": "text", "text": last.get("content")}]
        )
        images = [{"type": "image", "image": path} for path in paths]
        return dataclasses.replace(self, prompt=[*before, {**last, "content": [*images, *own]}])

    def for_pipeline(self) -> Json:
        """The prompt, with the line's own settings, and its arguments for the template if it is a chat."""
        own = {key: self.metadata[key] for key in _TEMPLATE_KEYS if self.metadata.get(key) is not None}
        key, own = ("messages", own | self.settings) if _is_chat(self.prompt) else ("prompt", self.settings)
        return {key: self.prompt, **own} if own else self.prompt

    def content(self) -> Json:
        """All that its results depend on."""
        own = self.prompt, self.continuation, self.metadata, self.settings, self.request and repr(self.request.fields)
        return *own, *(hashlib.sha256(_read_file(path)).hexdigest() for path in _image_paths(self.prompt))

    def labels(self) -> dict[str, Json]:
        """The fields of the input that are copied to its line of JSON output."""
        return {"prompt": self.prompt, **({"metadata": self.metadata} if self.metadata else {})}


def _image_paths(prompt: Json) -> list[str]:
    messages = [message for message in prompt if isinstance(message, dict)] if isinstance(prompt, list) else []
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    sources = (part.get(key) for part in parts if isinstance(part, dict) for key in ("image", "path", "url"))
    return [source for source in sources if isinstance(source, str) and not source.startswith("data:")]


def read_entries(args: argparse.Namespace) -> list[Entry]:
    noun = "prompt" if args.command == "generate" else "text"
    if args.text not in (None, "-"):
        if args.input is not None:
            raise UsageError(f"pass a {noun} or --input, not both")
        return [Entry(f"the {noun}", args.text)]

    if args.input in (None, "-"):
        if "-" not in (args.input, args.text) and (sys.stdin is None or sys.stdin.isatty()):
            raise UsageError(f"there is no {noun}: pass one as an argument, with --input, or on standard input")
        name, content = "standard input", sys.stdin.buffer.read()
    else:
        name, content = args.input, _read_file(args.input)
    lines = list(_lines(name, content))
    if not lines:
        raise ValueError(f"{name} holds no {noun}")
    whole = "\n".join(line for _, line in lines)
    by_content = "jsonl" if _LIKE_JSON.match(whole) else "text"
    if (args.input_format or _FORMATS.get(Path(name).suffix.lower(), by_content)) == "text":
        return [Entry(place, line) for place, line in lines]
    records = _as_one_document(name, whole, len(lines)) or [(place, _parsed(place, line)) for place, line in lines]
    entries = []
    for place, record in records:
        with naming(place):
            entries += _json_entries(place, record, scoring=args.command == "score")
    return entries


def arriving_lines() -> Iterator[str]:
    """Each line of standard input that is not blank, as soon as it is there."""
    if not (start := cast(io.BufferedReader, sys.stdin.buffer).peek(4)):
        raise ValueError("standard input holds no message")
    encoding = json.detect_encoding(start)
    try:
        yield from (line.rstrip("\n") for line in io.TextIOWrapper(sys.stdin.buffer, encoding) if line.strip())
    except UnicodeDecodeError as error:
        problem = f"the byte {error.object[error.start]:#x} is not {error.encoding.upper()}"
        raise ValueError(f"standard input: {problem}; save the file as UTF-8") from None


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


@contextlib.contextmanager
def naming_lines(entries: Sequence[Entry]) -> Iterator[None]:
    """Makes an error about a prompt name its line instead of its index."""
    from jaxgen.text import PromptError

    try:
        yield
    except PromptError as error:
        raise ValueError(f"{entries[error.index].place}: {error.reason}") from error


def _read_file(name: str) -> bytes:
    try:
        return Path(name).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"--input {name} cannot be read: {error.strerror}") from None


def _lines(name: str, content: bytes) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its location for error messages."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        number = len(_LINE_END.findall(error.object[: error.start].decode(error.encoding, "replace"))) + 1
        problem = f"the byte {error.object[error.start]:#x} is not {error.encoding.upper()}"
        raise ValueError(f"{name}, line {number}: {problem}; save the file as UTF-8") from None
    for number, line in enumerate(_LINE_END.split(text), 1):
        if "\0" in line:
            raise ValueError(f"{name}, line {number}: it holds a zero byte, so it is not text; save the file as UTF-8")
        # Concatenated files have a byte-order mark at the start of each part.
        if (line := line.lstrip("\ufeff")).strip():
            yield f"{name}, line {number}", line


def _as_one_document(name: str, text: str, lines: int) -> list[tuple[str, Json]] | None:
    """The records of a file that is ordinary JSON: a list of them, or one that is spread over lines."""
    try:
        content = json.loads(text)
    except json.JSONDecodeError:
        return None
    if isinstance(content, list) and not (_is_chat(content) or _is_ids(content)):
        return [(f"{name}, item {number}", record) for number, record in enumerate(content, 1)]
    return [(name, content)] if lines > 1 else None


def _parsed(place: str, line: str) -> Json:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        advice = "each line must be one JSON value, or pass --input-format text"
        raise ValueError(f"{place}: not valid JSON ({error.msg}, column {error.colno}); {advice}") from None


def _is_chat(value: Json) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) and "role" in one for one in value)


def _is_ids(value: Json) -> bool:
    return isinstance(value, list) and bool(value) and all(type(one) is int for one in value)


def _json_entries(place: str, record: Json, scoring: bool) -> list[Entry]:
    record = record if isinstance(record, dict) else {"prompt": record}
    keys = [key for key in _PROMPT_KEYS if key in record]
    if not keys and not scoring and is_batch_line(record):
        request = batch_request(record)
        return [Entry(place, one, metadata=record, request=request, index=i) for i, one in enumerate(request.prompts)]
    if len(keys) != 1:
        found = ", ".join(map(json.dumps, record)) or "no key"
        raise ValueError(f'it needs exactly one of "prompt", "messages" and "text", and has {found}')
    prompt = record.pop(keys[0])
    if not (isinstance(prompt, str) or _is_chat(prompt) or _is_ids(prompt)):
        got = json.dumps(prompt, ensure_ascii=False)[:60]
        raise ValueError(f"{keys[0]} must be a string or a list of chat messages or of token ids, got {got}")
    for key in record:
        if key not in _TEMPLATE_KEYS and (meant := key.strip().lower().replace("-", "_")) in _TEMPLATE_KEYS:
            raise ValueError(f'it has the key {json.dumps(key)}; write "{meant}"')

    if scoring:
        if not isinstance(record.get("continuation", ""), str):
            raise ValueError(f"continuation must be a string, got {json.dumps(record['continuation'])[:60]}")
        return [Entry(place, prompt, record.pop("continuation", None), record)]
    settings = take_settings(record)
    return [Entry(place, prompt, None, record, settings)]
