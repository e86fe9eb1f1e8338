"""Spreads any number of prompts over batches."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence

from tqdm.auto import tqdm

from jaxgen.decode._generate_many import generate_many_planned
from jaxgen.decode._request.plan import Plan
from jaxgen.text import _batch
from jaxgen.text._batch import Finished, Group
from jaxgen.text._call import Call, Job
from jaxgen.text._results import GeneratedText, TextChunk
from jaxgen.text._starts import Start, Starts

Completed = tuple[int, list[GeneratedText]]

_TOKENS_PER_STEP = 8  # A step for a few rows takes at least as long as reading so many tokens.


def complete(call: Call, jobs: Iterable[Job], total: int | None, starts: Starts) -> Iterator[Completed]:
    """Yields each job's index and results. Of an iterator it holds at most two batches that have not begun.

    If making a job fails, those before it are finished first. At Ctrl-C, those that have finished are yielded first.
    """
    failures: list[Exception] = []
    finished: collections.deque[Finished] = collections.deque()
    window = len(jobs) if isinstance(jobs, Sequence) else 2 * call.batch_size

    def hand_out() -> Iterator[Completed]:
        while finished:
            completed = finished[0].job.index, _batch.results(call, finished[0])
            del finished[0]  # Python raises no KeyboardInterrupt between this and the next line, as after a call.
            yield completed
            bar.update()

    work = _work(call, _groups(call, _until_failure(jobs, failures), window, starts), finished)
    with progress_bar(call.progress, total, "prompt") as bar, contextlib.closing(work):
        try:
            for _ in work:
                yield from hand_out()
        except KeyboardInterrupt:
            yield from hand_out()
            raise
    if failures:
        raise failures[0]


def stream(call: Call, jobs: Sequence[Job], starts: Starts) -> Iterator[TextChunk]:
    with progress_bar(call.progress, len(jobs), "prompt") as bar:
        for group, members in _groups(call, iter(jobs), len(jobs), starts):
            for batch in _batches(members, call.batch_size):
                yield from _batch.stream(call, group, batch)
                bar.update(len(batch))


def progress_bar(shown: bool, total: int | None, unit: str) -> tqdm:
    return tqdm(total=total, unit=unit, disable=not shown)


def _groups(call: Call, jobs: Iterator[Job], window: int, starts: Starts) -> Iterator[tuple[Group, Iterator[Job]]]:
    """The jobs that can run together. It sorts a window of them at a time, and a group may go on through many."""

    def in_order() -> Iterator[tuple[tuple[Plan, Start], Job]]:
        running: list[tuple[Plan, Start]] = []
        for some in _batches(jobs, window):
            alike = _by_plan_and_start(call, some, starts)
            for key in sorted(alike, key=lambda key: key not in running):
                yield from ((key, job) for job in alike[key])
                running[:] = [key]

    for (plan, start), members in itertools.groupby(in_order(), lambda keyed: keyed[0]):
        prefix, known = starts.read(start)
        # What had to be read now counts as read for the first job.
        cached = zip(members, itertools.chain([known], itertools.repeat(len(start.ids))), strict=False)
        counted = (dataclasses.replace(job, cached_tokens=count) for (_, job), count in cached)
        yield Group(plan, prefix, len(start.ids), starts.keep_result), counted


def _by_plan_and_start(call: Call, jobs: list[Job], starts: Starts) -> dict[tuple[Plan, Start], list[Job]]:
    def overhead(places: list[int]) -> int:
        """Jobs that cannot fill a batch by themselves take steps of their own."""
        is_free = len(places) >= min(call.batch_size, len(jobs))
        return 0 if is_free else _TOKENS_PER_STEP * max(jobs[place].budget for place in places)

    alike = collections.defaultdict(list)
    for start, places in starts.group([job.ids for job in jobs], overhead).items():
        for place in places:
            alike[jobs[place].plan, start].append(jobs[place])
    return alike


def _work(
    call: Call, groups: Iterator[tuple[Group, Iterator[Job]]], finished: collections.deque[Finished]
) -> Generator[None, None, None]:
    """Runs the jobs, and pauses whenever it has added some to `finished`."""
    for group, jobs in groups:
        first = list(itertools.islice(jobs, call.batch_size + 1))
        if len(first) > call.batch_size and (not _batch.watches_for_stops(call) or call.device_stops is not None):
            yield from _refilling(call, group, itertools.chain(first, jobs), finished)
            continue
        for batch in _batches(itertools.chain(first, jobs), call.batch_size):
            _batch.generate(call, group, batch, finished)
            yield


def _refilling(call: Call, group: Group, jobs: Iterator[Job], finished: collections.deque[Finished]) -> Iterator[None]:
    running: dict[int, Job] = {}
    has_stops = _batch.watches_for_stops(call)

    def prompts() -> Iterator[list[int]]:
        for place, job in enumerate(jobs):
            running[place] = job
            yield job.ids[group.length :]

    generations = generate_many_planned(
        call.model,
        group.plan.replace(stop_when=call.device_stops) if has_stops else group.plan,
        prompts(),
        batch_size=call.batch_size,
        budget=lambda place: running[place].budget,
        key=(lambda place: call.seeds.key(running[place].index)) if call.strategy.samples else None,
        negative_prompt_ids=call.negative_ids,
        prefix=group.prefix,
    )
    for place, generation in generations:
        one = Finished(running.pop(place), generation, 0)
        if has_stops and _batch.was_stopped_in_vain(call, one):
            _batch.generate(call, group, [one.job], finished)
        else:
            finished.append(one)
        yield


def _batches(jobs: Iterator[Job], size: int) -> Iterator[list[Job]]:
    while batch := list(itertools.islice(jobs, size)):
        yield batch


def _until_failure(jobs: Iterable[Job], failures: list[Exception]) -> Iterator[Job]:
    try:
        yield from jobs
    except Exception as error:
        failures.append(error)
