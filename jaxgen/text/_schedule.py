"""Spreads any number of prompts over batches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from tqdm.auto import tqdm

from jaxgen import decode
from jaxgen.text import _batch
from jaxgen.text._call import Call, Job
from jaxgen.text._results import GeneratedText, TextChunk
from jaxgen.transforms._context import UNLIMITED

Completed = tuple[int, list[GeneratedText]]


def complete(call: Call, jobs: Iterable[Job], total: int | None) -> Iterator[Completed]:
    """Yields each job's index and results. If making a job fails, those before it are finished first."""
    failures: list[Exception] = []
    with progress_bar(call.progress, total, "prompt") as bar:
        for completed in _run(call, _until_failure(jobs, failures)):
            bar.update()
            yield completed
    if failures:
        raise failures[0]


def stream(call: Call, jobs: Sequence[Job]) -> Iterator[TextChunk]:
    with progress_bar(call.progress, len(jobs), "prompt") as bar:
        for batch in _batches(iter(jobs), call.batch_size):
            yield from _batch.stream(call, batch, min(len(jobs), call.batch_size))
            bar.update(len(batch))


def progress_bar(shown: bool, total: int | None, unit: str) -> Any:
    return tqdm(total=total, unit=unit, disable=not shown)


def _run(call: Call, jobs: Iterator[Job]) -> Iterator[Completed]:
    first = list(itertools.islice(jobs, call.batch_size + 1))
    jobs = itertools.chain(first, jobs)
    if len(first) > call.batch_size and not _batch.watches_for_stops(call):
        yield from _refilling(call, jobs)
        return
    for batch in _batches(jobs, call.batch_size):
        results = _batch.generate(call, batch, min(len(first), call.batch_size))
        yield from zip((job.index for job in batch), results, strict=True)


def _refilling(call: Call, jobs: Iterator[Job]) -> Iterator[Completed]:
    running: dict[int, Job] = {}

    def prompts() -> Iterator[list[int]]:
        for place, job in enumerate(jobs):
            running[place] = job
            yield job.ids

    generations = decode.generate_many(
        call.model,
        prompts(),
        batch_size=call.batch_size,
        # Past its trained length a model with no position table warns and goes on, however many prompts there are.
        capacity=call.model.max_positions or UNLIMITED,
        max_new_tokens=lambda place: running[place].budget,
        key=(lambda place: call.seeds.key(running[place].index)) if call.strategy.samples else None,
        **call.arguments,
    )
    for place, generation in generations:
        job = running.pop(place)
        yield job.index, _batch.results(call, job, jax.device_get(generation), 0)


def _batches(jobs: Iterator[Job], size: int) -> Iterator[list[Job]]:
    while batch := list(itertools.islice(jobs, size)):
        yield batch


def _until_failure(jobs: Iterable[Job], failures: list[Exception]) -> Iterator[Job]:
    try:
        yield from jobs
    except Exception as error:
        failures.append(error)
