"""Turns the caller's strings and chats into token ids."""

import contextlib
import dataclasses
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jaxgen.text._tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_ROLES = ("system", "user", "assistant", "tool")


class PromptError(ValueError):
    """One of the prompts cannot be used.

    Attributes:
        index: Its place among the caller's prompts, from 0.
        reason: What is wrong with it.
    """

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason

    def __str__(self) -> str:
        return f"prompt {self.index}: {self.reason}"


@contextlib.contextmanager
def blame(index: int) -> Iterator[None]:
    """Makes an error name the prompt that it is about."""
    try:
        yield
    except ValueError as error:
        raise PromptError(index, str(error)) from error


def each_prompt(prompts: Any, name: str = "prompts") -> Iterator[Any]:
    """Tells one prompt from several. Of an iterator, it takes only the first item before it is asked to."""
    if isinstance(prompts, str):
        return iter([prompts])
    if isinstance(prompts, bytes | Mapping | set) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"{name} must be a string, a list of chat messages, or a list of those; got {type(prompts).__name__}"
        )
    rest = iter(prompts)
    first = list(itertools.islice(rest, 1))
    return iter([[*first, *rest]]) if first and isinstance(first[0], Mapping) else itertools.chain(first, rest)


@dataclasses.dataclass(frozen=True)
class Rendered:
    """A prompt as one string.

    Attributes:
        text: The string, after any chat template.
        is_chat: Whether a template made it, and so has written the special tokens.
        is_continued: Whether the new text goes on from it, rather than being a message of its own.
    """

    text: str
    is_chat: bool
    is_continued: bool

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        """The ids, without any that would mark the end of the text."""
        return tokenizer.encode(self.text) if self.is_chat else tokenizer.encode_from_start(self.text)


def render(tokenizer: Tokenizer, prompt: Any) -> Rendered:
    if isinstance(prompt, str):
        return Rendered(require_unicode(prompt), is_chat=False, is_continued=True)
    if not (isinstance(prompt, Sequence) and prompt and all(isinstance(message, Mapping) for message in prompt)):
        raise ValueError(f"it must be a string or a list of chat messages, got {prompt!r:.60}")
    for message in prompt:
        if "role" not in message or not (isinstance(message.get("content"), str) or "tool_calls" in message):
            raise ValueError(f"a chat message needs a role and a string as its content, got {message!r:.60}")
        # Most templates copy any role into the prompt, so a misspelt one would only make the answer worse.
        meant = unicodedata.normalize("NFKC", str(message["role"])).casefold().strip(" .:")
        if meant in _ROLES and message["role"] != meant:
            raise ValueError(f"a chat message has the role {message['role']!r}; write {meant!r}")
    if not tokenizer.wrapped.chat_template:
        raise ValueError("it is a chat, and this model has no chat template; give it plain text")

    import jinja2

    is_continued = prompt[-1]["role"] == "assistant"
    try:
        text = tokenizer.wrapped.apply_chat_template(
            list(prompt), tokenize=False, add_generation_prompt=not is_continued, continue_final_message=is_continued
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template refuses it: {error}") from error
    return Rendered(require_unicode(text), is_chat=True, is_continued=is_continued)


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start} is {text[error.start]!r}, which is not valid Unicode") from None
    return str(text)
