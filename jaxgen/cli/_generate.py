"""`jaxgen generate`."""

import argparse
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxgen._core.json import Json
from jaxgen.cli._flags import CONFIG_FLAGS, SHARED_FLAGS, UsageError
from jaxgen.cli._input import Entry, naming, naming_lines, read_entries
from jaxgen.cli._json_flags import json_schema, template_arguments
from jaxgen.cli._loading import given, load_draft, load_pipeline
from jaxgen.cli._output import complain, shown, with_scores, write, write_json
from jaxgen.cli._results_file import results_file
from jaxgen.config._read import read_config

if TYPE_CHECKING:
    from jaxgen.text import GeneratedText, Pipeline, TextChunk

    Completed = tuple[int, list[GeneratedText]]

_PASSED_ON = ("seed", "stop", "bad_words", "choices", "regex", "skip_special_tokens")


def generation_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The pipeline's arguments from the flags, except the draft model. Call it first, so a bad file fails early."""
    if args.num_assistant_tokens is not None and args.draft_model is None:
        raise UsageError("--num-assistant-tokens needs --draft-model")
    config = {} if args.config is None else read_config(args.config)
    arguments = {"generation_config": config, **given(args, *CONFIG_FLAGS, *_PASSED_ON), **template_arguments(args)}
    if args.json_schema is not None:
        arguments["json_schema"] = json_schema(args.json_schema)
    if args.grammar is not None:
        try:
            arguments["grammar"] = Path(args.grammar).expanduser().read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"--grammar must be a file of UTF-8 text: {error}") from None
    if args.negative_prompt is not None:
        negative = Entry("--negative-prompt", args.negative_prompt)
        arguments["negative_prompt"] = (negative.as_chat() if args.command == "chat" or args.chat else negative).prompt
    return arguments


def generate(args: argparse.Namespace) -> None:
    arguments = generation_arguments(args) | given(args, "include_prompt", *SHARED_FLAGS)
    entries = read_entries(args)
    asked = [entry.as_chat() for entry in entries] if args.chat else entries
    if args.image:
        asked = [entry.after_images(args.image) for entry in asked]
    progress = len(entries) > 1 and sys.stderr.isatty() if args.progress is None else args.progress
    if args.output is not None:
        with results_file(args, asked, arguments) as file:
            pipe, prompts = _load(args, asked, arguments)
            file.begin(pipe, args, len(prompts))
            with naming_lines(entries):
                for index, results in _complete(pipe, prompts, file.missing(len(prompts)), arguments, progress):
                    file.write(_records(entries, index, results))
        return

    pipe, prompts = _load(args, asked, arguments)
    own = prompts[0] if isinstance(prompts[0], dict) else {}
    sources = own, arguments, arguments["generation_config"], pipe.model.generation_config
    counts = (source.get("num_return_sequences") for source in sources)
    with naming_lines(entries):
        if len(entries) == 1 and next(filter(None, counts), 1) == 1 and not args.json:
            _write_stream(entries[0], pipe.stream(prompts, progress=progress, **arguments), args.show_scores)
            return
        completed = pipe.as_completed(prompts, progress=progress, **arguments)
        if not args.json:
            _write_lines(entries, _in_order(completed), args.show_scores)
            return
        for index, results in completed:
            for record in _records(entries, index, results):
                write_json(record)


def _load(
    args: argparse.Namespace, entries: Sequence[Entry], arguments: dict[str, Any]
) -> tuple["Pipeline", list[Json]]:
    """The pipeline, and the prompts as it takes them. It adds the draft model to the arguments."""
    pipe = load_pipeline(args)
    if args.draft_model is not None:
        arguments["draft"] = load_draft(args)
    return pipe, [_with_request(entry, pipe, arguments).for_pipeline() for entry in entries]


def _with_request(entry: Entry, pipe: "Pipeline", arguments: dict[str, Any]) -> Entry:
    from jaxgen.text._seeds import NthSeed

    if (request := entry.request) is None:
        return entry
    with naming(entry.place):
        settings = request.settings(pipe, arguments)
    echo = {"include_prompt": request.fields["echo"]} if "echo" in request.fields else {}
    seed = {"seed": NthSeed(request.fields["seed"], entry.index)} if request.seed else {}
    return dataclasses.replace(entry, settings=settings | seed | echo)


def _complete(
    pipe: "Pipeline", prompts: Sequence[Json], indices: Sequence[int], arguments: dict[str, Any], progress: bool
) -> Iterator["Completed"]:
    """Runs some of the prompts, each with the random key of its index among them all."""
    from jaxgen.text._running import complete_lazily

    call = pipe._call(None, {**arguments, "progress": progress})
    # Mending a line makes it another input, which cannot be resumed. So a bad one must be found before any work.
    for index in indices:
        call.task(index, prompts[index])
    return complete_lazily(call, (call.task(index, prompts[index]) for index in indices), len(indices))


def _write_stream(entry: Entry, chunks: Iterable["TextChunk"], show_scores: bool) -> None:
    for chunk in chunks:
        write(with_scores(chunk.text, chunk.token_texts, chunk.logprobs) if show_scores else shown(chunk.text))
    write("\n")
    warn_if_failed(entry.place, [chunk.finish_reason])


def _records(entries: Sequence[Entry], index: int, results: Sequence["GeneratedText"]) -> list[dict[str, Any]]:
    return [
        {"prompt_index": index, "sequence_index": n, **entries[index].labels(), **result.to_dict()}
        for n, result in enumerate(results)
    ]


def _write_lines(entries: Sequence[Entry], completed: Iterable["Completed"], show_scores: bool) -> None:
    """One line for each result. Where a prompt has several, each comes after its rank and its score."""
    for index, results in completed:
        for rank, result in enumerate(results, 1):
            label = f"{rank}. ({result.score:.3f}) " if len(results) > 1 else ""
            if show_scores:
                text = with_scores(result.text, result.token_texts, result.logprobs, one_line=True)
            else:
                text = shown(result.text, one_line=True)
            write(f"{label}{text}\n")
        warn_if_failed(entries[index].place, [result.finish_reason for result in results])


def _in_order(completed: Iterable["Completed"]) -> Iterator["Completed"]:
    waiting, due = {}, 0
    for index, results in completed:
        waiting[index] = results
        while due in waiting:
            yield due, waiting.pop(due)
            due += 1


def warn_if_failed(place: str, finish_reasons: Sequence[str | None]) -> None:
    if "error" in finish_reasons:
        complain("warning", f"{place}: a result ended early, as no token was allowed or the logits held NaN")
