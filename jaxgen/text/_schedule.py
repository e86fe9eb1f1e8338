"""Spreads any number of prompts over batches."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence

from tqdm.auto import tqdm

from jaxgen import decode
from jaxgen.text import _batch
from jaxgen.text._batch import Finished
from jaxgen.text._call import Call, Job
from jaxgen.text._results import GeneratedText, TextChunk
from jaxgen.transforms._context import UNLIMITED

Completed = tuple[int, list[GeneratedText]]


def complete(call: Call, jobs: Iterable[Job], total: int | None) -> Iterator[Completed]:
    """Yields each job's index and results.

    If making a job fails, those before it are finished first. At Ctrl-C, those that have finished are yielded first.
    """
    failures: list[Exception] = []
    finished: collections.deque[Finished] = collections.deque()
    window = len(jobs) if isinstance(jobs, Sequence) else 2 * call.batch_size

    def hand_out() -> Iterator[Completed]:
        while finished:
            completed = finished[0].job.index, _batch.results(call, finished[0])
            del finished[
                0
            ]  # Python raises no KeyboardInterrupt between this and the next line, as it may after a call.
            yield completed
            bar.update()

    work = _work(call, _until_failure(jobs, failures), window, finished)
    with progress_bar(call.progress, total, "prompt") as bar, contextlib.closing(work):
        try:
            for _ in work:
                yield from hand_out()
        except KeyboardInterrupt:
            yield from hand_out()
            raise
    if failures:
        raise failures[0]


def stream(call: Call, jobs: Sequence[Job]) -> Iterator[TextChunk]:
    with progress_bar(call.progress, len(jobs), "prompt") as bar:
        for group in _groups(iter(jobs), len(jobs)):
            for batch in _batches(group, call.batch_size):
                yield from _batch.stream(call, batch, min(len(jobs), call.batch_size))
                bar.update(len(batch))


def progress_bar(shown: bool, total: int | None, unit: str) -> tqdm:
    return tqdm(total=total, unit=unit, disable=not shown)


def _groups(jobs: Iterator[Job], window: int) -> Iterator[Iterator[Job]]:
    """Jobs that can run together. It looks at a window of them at a time, and a group may go on through many."""

    def in_order() -> Iterator[Job]:
        for some in _batches(jobs, window):
            yield from sorted(some, key=lambda job: job.decoding is not some[0].decoding)

    return (group for _, group in itertools.groupby(in_order(), lambda job: job.decoding))


def _work(
    call: Call, jobs: Iterator[Job], window: int, finished: collections.deque[Finished]
) -> Generator[None, None, None]:
    """Runs the jobs, and pauses whenever it has added some to `finished`."""
    for group in _groups(jobs, window):
        first = list(itertools.islice(group, call.batch_size + 1))
        if len(first) > call.batch_size and not _batch.watches_for_stops(call):
            yield from _refilling(call, first[0].decoding.arguments, itertools.chain(first, group), finished)
            continue
        for batch in _batches(itertools.chain(first, group), call.batch_size):
            _batch.generate(call, batch, min(len(first), call.batch_size), finished)
            yield


def _refilling(
    call: Call, arguments: dict, jobs: Iterator[Job], finished: collections.deque[Finished]
) -> Iterator[None]:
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
        **arguments,
    )
    for place, generation in generations:
        finished.append(Finished(running.pop(place), generation, 0))
        yield


def _batches(jobs: Iterator[Job], size: int) -> Iterator[list[Job]]:
    while batch := list(itertools.islice(jobs, size)):
        yield batch


def _until_failure(jobs: Iterable[Job], failures: list[Exception]) -> Iterator[Job]:
    try:
        yield from jobs
    except Exception as error:
        failures.append(error)
