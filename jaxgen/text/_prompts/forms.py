"""The forms that a caller's prompts take, and the error that names one of them."""

import contextlib
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int]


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


def each_prompt(prompts: object, name: str = "prompts") -> tuple[Iterator[Prompt], bool]:
    """The prompts, and whether one was given by itself. Of an iterator of several, only the first is taken at once."""
    if isinstance(prompts, str) or (isinstance(prompts, Mapping) and "messages" in prompts):
        return iter([prompts]), True
    if isinstance(prompts, bytes | Mapping | set) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"{name} must be a string, a list of chat messages or of token ids, or a list of those; "
            f"got {type(prompts).__name__}"
        )
    rest = map(_without_arrays, _without_arrays(prompts))
    first = list(itertools.islice(rest, 1))
    if first and (is_id(first[0]) or (isinstance(first[0], Mapping) and "messages" not in first[0])):
        return iter([[*first, *rest]]), True
    return itertools.chain(first, rest), False


def is_id(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _without_arrays(value: object) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
