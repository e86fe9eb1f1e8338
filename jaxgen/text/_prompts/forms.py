"""The forms that a caller's prompts take, and the error that names one of them."""

import contextlib
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

from jaxgen._core.errors import TooLongError
from jaxgen.text._prompts.episodes import Episode

Prompt: TypeAlias = str | Episode | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int]


class PromptError(ValueError):
    """One of the prompts cannot be used.

    Attributes:
        index: Its place among the caller's prompts, from 0.
        reason: What is wrong with it.
    """

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason

    @property
    def is_too_long(self) -> bool:
        """Whether it does not fit, with its budget, in the model's context or the cache."""
        return isinstance(self.__cause__, TooLongError)

    def __str__(self) -> str:
        return f"prompt {self.index}: {self.reason}"


@contextlib.contextmanager
def blame(index: int) -> Iterator[None]:
    """Makes an error name the prompt that it is about."""
    try:
        yield
    except ValueError as error:
        raise PromptError(index, str(error)) from error


def each_prompt(prompts: object, name: str = "prompts") -> tuple[Iterator[Prompt], bool]:
    """The prompts, and whether one was given by itself. Of an iterator of several, only the first is taken at once."""
    if isinstance(prompts, str | Episode) or _has_settings(prompts):
        return iter([cast(Prompt, prompts)]), True
    if isinstance(prompts, bytes | Mapping | set) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"{name} must be a string, a list of chat messages or of token ids, or a list of those; "
            f"got {type(prompts).__name__}"
        )
    rest = map(_without_arrays, _without_arrays(prompts))
    first = list(itertools.islice(rest, 1))
    if first and (is_id(first[0]) or (isinstance(first[0], Mapping) and not _has_settings(first[0]))):
        return iter([[*first, *rest]]), True
    return itertools.chain(first, rest), False


def one_prompt(prompt: object) -> Prompt:
    each, is_one = each_prompt(prompt, "prompt")
    if not is_one:
        raise TypeError("a request is one prompt: a string, a list of chat messages or a list of token ids")
    return next(each)


def without_settings(prompt: Prompt) -> tuple[Prompt, dict[str, Any]]:
    """A prompt, and the arguments that it brings for itself. Its template's arguments stay with a chat."""
    if not (isinstance(prompt, Mapping) and _has_settings(prompt)):
        return prompt, {}
    if "prompt" in prompt and "messages" in prompt:
        raise ValueError('it has both "prompt" and "messages"')
    settings = dict(prompt)
    content = _without_arrays(settings.pop("messages" if "messages" in prompt else "prompt"))
    template: dict[str, Any] = {
        name: settings.pop(name) for name in ("tools", "chat_template_kwargs") if name in settings
    }
    if isinstance(content, Episode):
        return content, settings | template
    is_plain = isinstance(content, str) or (isinstance(content, Sequence) and all(map(is_id, content)))
    if "messages" in prompt or not is_plain:
        return {"messages": content, **template}, settings
    return content, settings | {name: value for name, value in template.items() if value is not None}


def _has_settings(value: object) -> bool:
    """Whether it is a prompt in a dict, and not a message of a chat."""
    return isinstance(value, Mapping) and ("messages" in value or ("prompt" in value and "role" not in value))


def is_id(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def _without_arrays(value: object) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
