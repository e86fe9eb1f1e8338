"""`jaxgen score`."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxgen.cli._flags import SHARED_FLAGS, UsageError
from jaxgen.cli._input import Entry, naming_lines, read_entries
from jaxgen.cli._json_flags import template_arguments
from jaxgen.cli._loading import given, load_pipeline
from jaxgen.cli._output import shown, with_scores, write, write_json
from jaxgen.cli._results_file import results_file

if TYPE_CHECKING:
    from jaxgen.text import Pipeline, ScoredText

_LINES_AT_ONCE = 256  # Enough to group lines by length, and few enough that results keep coming.


def score(args: argparse.Namespace) -> None:
    entries = _with_prompts(read_entries(args), args)
    options = given(args, "window", "stride", *SHARED_FLAGS) | template_arguments(args)
    with contextlib.ExitStack() as stack:
        file = None if args.output is None else stack.enter_context(results_file(args, entries, options))
        pipe, indices = load_pipeline(args), list(range(len(entries)))
        if file is not None:
            file.begin(pipe, args, len(entries))
            indices = file.missing(len(entries))
        from tqdm import tqdm

        progress = len(entries) > 1 and sys.stderr.isatty() if args.progress is None else args.progress
        bar = stack.enter_context(tqdm(total=len(indices), unit="text", disable=not progress))
        for index, result in zip(indices, _scores(pipe, [entries[i] for i in indices], options), strict=True):
            record = {"prompt_index": index, **entries[index].labels(), **result.to_dict()}
            if file is not None:
                file.write([record])
            elif args.json:
                write_json(record)
            else:
                write(_line(result, args.show_scores))
            bar.update()


def _with_prompts(entries: list[Entry], args: argparse.Namespace) -> list[Entry]:
    """Applies --prompt and --chat, and checks that every entry has a continuation or that none has."""
    paired = args.prompt is None and entries[0].continuation is not None
    for entry in entries:
        if args.prompt is not None and (entry.continuation is not None or not isinstance(entry.prompt, str)):
            raise ValueError(f"{entry.place}: it has a prompt of its own, so --prompt cannot be used")
        if (entry.continuation is not None) != paired:
            raise ValueError(f"{entry.place}: either every line has a continuation or none has, and this one differs")
    if args.prompt is not None:
        entries = [dataclasses.replace(entry, prompt=args.prompt, continuation=entry.prompt) for entry in entries]
    elif args.chat and not paired:
        raise UsageError("--chat scores an answer to a message: pass the message as --prompt")
    return [entry.as_chat() for entry in entries] if args.chat else entries


def _scores(pipe: "Pipeline", entries: Sequence[Entry], options: dict[str, Any]) -> Iterator["ScoredText"]:
    """Yields the results in order. At a bad line, it yields the earlier results and then raises."""
    from jaxgen.text import PromptError

    def run(group: Sequence[Entry]) -> list["ScoredText"]:
        continuations: Any = None if entries[0].continuation is None else [entry.continuation for entry in group]
        return pipe.score([entry.for_pipeline() for entry in group], continuations, **options)

    for start in range(0, len(entries), _LINES_AT_ONCE):
        with naming_lines(group := entries[start : start + _LINES_AT_ONCE]):
            try:
                yield from run(group)
            except PromptError as error:
                yield from run(group[: error.index])
                raise


def _line(result: "ScoredText", show_scores: bool) -> str:
    if show_scores:
        text = with_scores(result.text, result.token_texts, result.logprobs, one_line=True)
    else:
        text = shown(result.text, one_line=True)
    figures = f"logprob {result.total_logprob:.3f}\tperplexity {result.perplexity:.2f}\ttokens {len(result.tokens)}"
    return f"{figures}\t{text}\n"
