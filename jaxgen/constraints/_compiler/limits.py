"""How large a constraint may get. Each stage checks as it goes, so that an error comes before the cost does."""

import contextlib
import contextvars
import time
from collections.abc import Iterator

MAX_PATTERN_STATES = 50_000
MAX_STATES = 2**17
MAX_TABLE_BYTES = 2**28
MAX_ALTERNATIVES = 2_000
MAX_DEPTH = 1_000
BUILD_CPU_SECONDS = 10


def too_large(reason: str) -> ValueError:
    return ValueError(
        f"the constraint is too large: {reason}. Lower its counts (such as {{m,n}}, minLength and minItems), "
        r"or narrow its character classes ([A-Za-z] takes one state, and \w, which covers Unicode, hundreds)"
    )


def check_table_size(size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise too_large(f"its table would take more than {MAX_TABLE_BYTES >> 20} MiB")


class _Clock:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + BUILD_CPU_SECONDS
        self._next_look = 0.0

    def is_out(self) -> bool:
        # Reading a thread's CPU time is a system call. It cannot pass faster than wall time, which is cheap to read.
        if time.monotonic() < self._next_look:
            return False
        left = self._deadline - time.thread_time()
        self._next_look = time.monotonic() + left
        return left < 0


_clock = contextvars.ContextVar[_Clock | None]("clock", default=None)


@contextlib.contextmanager
def within_limits(name: str) -> Iterator[None]:
    """Starts this thread's clock for `check_time`, and turns too deep a recursion into an error about `name`."""
    token = _clock.set(_Clock())
    try:
        yield
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None
    finally:
        _clock.reset(token)


def check_time() -> None:
    if (clock := _clock.get()) and clock.is_out():
        raise too_large(f"it could not be built in {BUILD_CPU_SECONDS} CPU seconds")
