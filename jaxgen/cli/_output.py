"""Writes results to standard output, and warnings and errors to standard error."""

import contextlib
import json
import math
import os
import re
import sys
import threading
from collections.abc import Sequence
from typing import Any

from jaxgen._core.errors import writing_to

WRITING = threading.Lock()
"""Held during each write, so that Ctrl-C never cuts a line in half."""

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LINE_BREAK = re.compile(r"[\\\n\r\x0b\x0c\x1c-\x1e\x85\u2028\u2029]")
_COLOURS = ((0.5, 32), (0.1, 33), (0.0, 31))  # From this probability up: green, yellow, red.


def write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    with _without_bars(), WRITING, writing_to("standard output"):
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def write_json(record: dict[str, Any]) -> None:
    write(json.dumps(record) + "\n")


def complain(kind: str, message: str) -> None:
    with _without_bars():
        print(f"jaxgen: {kind}: {_escaped(_CONTROL, ' '.join(message.splitlines()))}", file=sys.stderr, flush=True)


def shown(text: str, *, one_line: bool = False) -> str:
    """Escapes control characters if the output is a terminal. With `one_line`, it also escapes line breaks."""
    text = _escaped(_LINE_BREAK, text) if one_line else text
    return _escaped(_CONTROL, text) if sys.stdout.isatty() else text


def with_scores(text: str, token_texts: Sequence[str], logprobs: Sequence[float], *, one_line: bool = False) -> str:
    """The text with each token followed by its probability; on a terminal, coloured by it too."""
    parts = [shown(text.removesuffix("".join(token_texts)), one_line=one_line)]
    coloured = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or os.environ.get("FORCE_COLOR"))
    for piece, probability in zip(token_texts, map(math.exp, logprobs), strict=True):
        piece, label = shown(piece, one_line=one_line), f"[{probability:{'.2f' if probability >= 0.01 else '.0e'}}]"
        colour = next((code for least, code in _COLOURS if probability >= least), _COLOURS[-1][1])
        parts.append(f"\x1b[{colour}m{piece}\x1b[0;2m{label}\x1b[0m" if coloured else piece + label)
    return "".join(parts)


def _escaped(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _without_bars() -> contextlib.AbstractContextManager[None]:
    """Takes progress bars off the terminal for a moment."""
    if not (sys.stderr.isatty() and "tqdm" in sys.modules):
        return contextlib.nullcontext()
    return sys.modules["tqdm"].tqdm.external_write_mode()
