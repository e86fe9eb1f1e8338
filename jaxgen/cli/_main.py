"""Runs a command, and turns whatever goes wrong into one line and an exit status."""

import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from jaxgen.cli._chat import chat
from jaxgen.cli._flags import UsageError, flag_of, parse
from jaxgen.cli._generate import generate
from jaxgen.cli._interrupt import INTERRUPTED, exit_on_interrupt
from jaxgen.cli._output import complain
from jaxgen.cli._program_cache import after_repair
from jaxgen.cli._score import score
from jaxgen.cli._serve import serve
from jaxgen.cli._transcribe import transcribe

_FAILED, _MISUSED, _PIPE_CLOSED = 1, 2, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `jaxgen` with the given arguments, by default the process's, and returns the exit status."""
    given: dict[str, Any] = {}
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            args = parse(sys.argv[1:] if argv is None else argv)
            given = vars(args)
            if args.command in ("chat", "serve"):  # Ctrl-C does not end these at once.
                {"chat": chat, "serve": serve}[args.command](args)
            else:
                with exit_on_interrupt():
                    {"generate": generate, "score": score, "transcribe": transcribe}[args.command](args)
    except UsageError as error:
        complain("error", str(error))
        return _MISUSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output as it exits, and would report the closed pipe then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        if os.environ.get("JAXGEN_TRACEBACK"):
            raise
        complain("error", _described(error, given))
        return _FAILED
    return 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if text := after_repair(str(message)):
        complain("warning", text)


def _described(error: Exception, given: dict[str, Any]) -> str:
    """The error's message. Where it names a Python argument, the matching flag is added."""
    if not isinstance(error, ValueError | TypeError | OSError | ImportError):
        return f"{type(error).__name__}: {error} (set JAXGEN_TRACEBACK=1 for the traceback)"
    message = str(error)
    named = [name for name in re.findall(r"\w+", message) if "_" in name and given.get(name) is not None]
    flags = [flag for flag in map(flag_of, dict.fromkeys(named)) if flag not in message]
    return f"{message} ({', '.join(flags)})" if flags else message
