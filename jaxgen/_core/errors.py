"""Errors that callers tell apart, or that need a name added."""

import contextlib
from collections.abc import Iterator


class TooLongError(ValueError):
    """A prompt and its budget do not fit the model's positions or the cache."""


@contextlib.contextmanager
def writing_to(name: object) -> Iterator[None]:
    """Makes a write that fails name its file."""
    try:
        yield
    except OSError as error:
        error.filename = str(name)
        raise
