"""How large a constraint may get. Each stage checks as it goes, so that an error comes before the cost does.

A loop whose length depends on the input calls `check_time`, and one that allocates much calls `reserve`. A call into a
library, such as a parser, cannot be interrupted, so the size of its input is limited instead.
"""

import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

MAX_SCHEMA_CHARACTERS = 2**24
MAX_SCHEMA_VALUES = 500_000
MAX_PATTERN_CHARACTERS = 500_000
MAX_PATTERN_STATES = 50_000
MAX_STATES = 2**17
MAX_TABLE_BYTES = 2**28
MAX_ALTERNATIVES = 2_000
MAX_DEPTH = 1_000
BUILD_CPU_SECONDS = 10
BUILD_BYTES = 2**30

_ADVICE = (
    "Lower its counts (such as {m,n}, minLength and minItems), "
    r"or narrow its character classes ([A-Za-z] takes one state, and \w, which covers Unicode, hundreds)"
)


def too_large(reason: str, advice: str = _ADVICE) -> ValueError:
    return ValueError(f"the constraint is too large: {reason}. {advice}")


def check_table_size(size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise too_large(f"its table would take more than {MAX_TABLE_BYTES >> 20} MiB")


class _Budget:
    """What is left to one build. It counts only its own thread's time and its own structures."""

    def __init__(self) -> None:
        self.bytes_left = BUILD_BYTES
        self._deadline = time.thread_time() + BUILD_CPU_SECONDS
        self._next_look = 0.0

    def is_out_of_time(self) -> bool:
        # Reading a thread's CPU time is a system call. It cannot pass faster than wall time, which is cheap to read.
        if time.monotonic() < self._next_look:
            return False
        left = self._deadline - time.thread_time()
        self._next_look = time.monotonic() + left
        return left < 0


class _Caches:
    """The caches that all builds share. They count entries and not bytes, so a server's could grow very large."""

    def __init__(self) -> None:
        self.functions: list[Any] = []
        self._size, self._lock = 0, threading.Lock()

    def grow(self, size: int) -> None:
        """Counts the memory of a finished build, and empties the caches once they may hold more than one build may."""
        with self._lock:
            self._size += size
            if self._size > BUILD_BYTES:
                self._size = 0
                for function in self.functions:
                    function.cache_clear()


_budget = contextvars.ContextVar[_Budget | None]("budget", default=None)
_caches = _Caches()


def cached(entries: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`functools.lru_cache`, for a function whose arguments or results grow with the input."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        _caches.functions.append(wrapper := functools.lru_cache(entries)(function))
        return wrapper

    return decorate


@contextlib.contextmanager
def within_limits(name: str) -> Iterator[None]:
    """Gives this thread's build its budget, and turns too deep a recursion into an error about `name`."""
    token = _budget.set(budget := _Budget())
    try:
        yield
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None
    finally:
        _budget.reset(token)
        _caches.grow(BUILD_BYTES - budget.bytes_left)


def check_time() -> None:
    if (budget := _budget.get()) and budget.is_out_of_time():
        raise too_large(f"it could not be built in {BUILD_CPU_SECONDS} CPU seconds")


def reserve(size: int) -> None:
    """Counts about `size` more bytes of working memory against the build, and checks its time."""
    if budget := _budget.get():
        budget.bytes_left -= size
        if budget.bytes_left < 0:
            raise too_large(f"it could not be built in {BUILD_BYTES >> 20:,} MiB of memory")
        check_time()
