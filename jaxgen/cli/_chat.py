"""`jaxgen chat`."""

import argparse
import contextlib
import select
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from jaxgen.cli._flags import UsageError
from jaxgen.cli._generate import generation_arguments, warn_if_failed
from jaxgen.cli._input import arriving_lines
from jaxgen.cli._interrupt import exit_on_interrupt
from jaxgen.cli._loading import load_draft, load_pipeline
from jaxgen.cli._output import complain, shown, with_scores, write

if TYPE_CHECKING:
    from jaxgen.text import TextChunk

_PASTE_SECONDS = 0.05
"""Lines that arrive within this time of each other count as one paste."""


def chat(args: argparse.Namespace) -> None:
    if args.num_return_sequences not in (None, 1):
        raise UsageError("a chat has one answer to each message, so it takes no --num-return-sequences")
    with exit_on_interrupt():
        arguments = generation_arguments(args) | {"num_return_sequences": 1}
        pipe = load_pipeline(args)
        if args.draft_model is not None:
            arguments["draft"] = load_draft(args)
        from jaxgen.text import PromptError

        session = pipe.session()
        history = [] if args.system is None else [{"role": "system", "content": args.system}]
        try:  # Opening a stream checks its arguments, so a bad flag is reported before the user types anything.
            session.stream([*history, {"role": "user", "content": "Hello"}], **arguments)
        except PromptError as error:
            raise ValueError(f"the chat cannot start: {error.reason}") from error

    for message in _typed_messages() if sys.stdin.isatty() else arriving_lines():
        asked = [*history, {"role": "user", "content": message}]
        try:
            answer = _write_answer(session.stream(asked, **arguments), args.show_scores)
        except PromptError as error:
            if not sys.stdin.isatty():
                raise ValueError(f"the chat cannot take {message!r:.40}: {error.reason}") from error
            complain("error", f"the chat goes on without this message: {error.reason}")
        else:
            history = [*asked, {"role": "assistant", "content": answer}]


def _typed_messages() -> Iterator[str]:
    """Each message that is not blank, until Ctrl-D. Lines that arrive together are one message."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` the arrow keys and a history.
    print("Ctrl-C ends an answer, and Ctrl-D the chat.", file=sys.stderr)
    has_ended = False
    while not has_ended:
        lines = []
        try:
            lines.append(input("> "))
            while _input_is_waiting():
                lines.append(input("  "))
        except EOFError:
            has_ended = True
        if (message := "\n".join(lines).strip("\n")).strip():
            yield message
    print(file=sys.stderr)


def _input_is_waiting() -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])
    except OSError:  # Windows can select only on sockets.
        return False


def _write_answer(chunks: Iterable["TextChunk"], show_scores: bool) -> str:
    """Prints the answer as it arrives, and returns it. Ctrl-C cuts it short."""
    answer = ""
    with exit_on_interrupt(spare_first=True) as interrupted:
        for chunk in chunks:
            if interrupted.is_set():
                break
            write(with_scores(chunk.text, chunk.token_texts, chunk.logprobs) if show_scores else shown(chunk.text))
            warn_if_failed("the chat", [chunk.finish_reason])
            answer += chunk.text
        write("\n")
    return answer
