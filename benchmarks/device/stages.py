"""Runs a stage in a process of its own, so that it has the device's memory and its failure ends nothing else."""

import multiprocessing
import pkgutil
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

FAILED = "**failed**"
Rows = Iterable[list[str]]


def rows_of(stage: str, arguments: tuple[Any, ...], deadline: float) -> Iterator[list[str]]:
    """The stage's rows as they come, and one more if it raises, crashes or passes the deadline.

    `stage` is `"module:function"`, so that this process need not import JAX, which claims most of a GPU's memory.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(theirs, stage, arguments))
    process.start()
    theirs.close()
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            if (row := ours.recv()) is None:
                return
            yield row
        yield [stage, f"{FAILED}: it ran out of time"]
    except EOFError:
        yield [stage, f"{FAILED}: its process crashed"]
    finally:
        process.kill()
        process.join()


def guarded(name: str, measure: Callable[..., str], *arguments: Any) -> list[str]:
    """A row with what `measure` says, or with its error."""
    try:
        return [name, measure(*arguments)]
    except Exception as error:
        traceback.print_exc()
        return [name, f"{FAILED}: {type(error).__name__}: {' '.join(str(error).replace('|', ' ').split()):.200}"]


def _send(pipe: Any, stage: str, arguments: tuple[Any, ...]) -> None:
    def send_all() -> str:
        for row in pkgutil.resolve_name(stage)(*arguments):
            pipe.send(row)
        return ""

    if (last := guarded(stage, send_all))[1]:
        pipe.send(last)
    pipe.send(None)
