"""Runs the prompts of one call on an engine of its own, in the caller's thread."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from tqdm.auto import tqdm

from jaxgen._protocols.model import Model
from jaxgen.decode._engine.job import Job
from jaxgen.decode._engine.pool import KeptPool
from jaxgen.decode._engine.runner import Runner
from jaxgen.decode._request.inputs import Batch
from jaxgen.decode._request.plan import make_plan
from jaxgen.decode._request.prefix import Prefix
from jaxgen.text._answer import Answer
from jaxgen.text._call import Call, Task
from jaxgen.text._results import GeneratedText, TextChunk
from jaxgen.text._shared_starts import shared_starts

Completed = tuple[int, list[GeneratedText]]

_SESSION_CACHES = 4
"""A cache that cannot go back needs three for a turn: where its history, its prompt and its answer end."""


def complete(call: Call, tasks: Sequence[Task], kept: KeptPool | None = None) -> Iterator[Completed]:
    """Yields each task's index and results. Tasks that share a start run together, and the longest first."""
    runner, answers = _answers(call, tasks, kept)
    starts = dict(zip(answers, shared_starts([task.ids for task in tasks]), strict=True))
    answers.sort(key=lambda answer: (answer.task.ids[: max(starts[answer], default=0)], -len(answer.task.ids)))
    return _completed(call, runner, answers, len(answers), len(answers))


def complete_lazily(call: Call, tasks: Iterable[Task], total: int | None) -> Iterator[Completed]:
    """The same for any number of tasks, in their own order. It takes at most one batch more than is running."""
    runner = _runner(call.model, min(call.batch_size, total or call.batch_size), None)
    return _completed(call, runner, (Answer(runner, task) for task in tasks), 2 * call.batch_size, total)


def stream(call: Call, tasks: Sequence[Task], kept: KeptPool | None = None) -> Iterator[TextChunk]:
    """Checks the tasks at once. A step is taken only when a chunk is asked for and there is none."""
    runner, answers = _answers(call, tasks, kept, streams=True)
    by_job = {answer.job: answer for answer in answers}

    def chunks() -> Iterator[TextChunk]:
        for job in by_job:
            runner.add(job)
        with progress_bar(call.progress, len(tasks), "prompt") as bar, contextlib.closing(runner):
            while runner.unfinished:
                runner.step()
                for job in (*runner.running, *runner.finished):
                    if job.error is not None:
                        raise job.error
                    yield from by_job[job].chunks()
                bar.update(len(runner.finished))
                runner.finished.clear()

    return chunks()


def kept_prefix(model: Model, ids: list[int], kept: KeptPool) -> Prefix:
    """Prefills tokens in a session's pool, which keeps them."""
    runner = _runner(model, 1, kept)
    job = runner.make_job(make_plan(model, max_new_tokens=0), Batch([ids], return_prefix=True))
    (prefix,) = runner.completed(iter([job]), 1, lambda job: job.result.prefix)  # type: ignore[union-attr]
    return cast(Prefix, prefix)


def progress_bar(shown: bool, total: int | None, unit: str) -> tqdm:
    return tqdm(total=total, unit=unit, disable=not shown)


def _answers(
    call: Call, tasks: Sequence[Task], kept: KeptPool | None, *, streams: bool = False
) -> tuple[Runner, list[Answer]]:
    runner = _runner(call.model, min(call.batch_size, len(tasks) or 1), kept)
    return runner, [Answer(runner, task, streams=streams) for task in tasks]


def _runner(model: Model, batch_size: int, kept: KeptPool | None) -> Runner:
    return Runner(model, batch_size, recent=0 if kept is None else _SESSION_CACHES, is_lasting=False, kept=kept)


def _completed(
    call: Call, runner: Runner, answers: Iterable[Answer], ahead: int, total: int | None
) -> Iterator[Completed]:
    by_job: dict[Job, Answer] = {}

    def jobs() -> Iterator[Job]:
        for answer in answers:
            by_job[answer.job] = answer
            yield answer.job

    def results(job: Job) -> Completed:
        completed = by_job[job].task.index, by_job[job].results()
        bar.update()
        del by_job[job]
        return completed

    with progress_bar(call.progress, total, "prompt") as bar:
        yield from runner.completed(jobs(), ahead, results)
