"""Runs the prompts of one call on an engine of its own, in the caller's thread."""

from collections.abc import Iterable, Iterator, Sequence

from tqdm.auto import tqdm

from jaxgen.decode._engine.job import Job
from jaxgen.decode._engine.runner import Runner
from jaxgen.decode._engine.store import Store, common_start, shared_starts
from jaxgen.text._answer import Answer
from jaxgen.text._call import Call, Task
from jaxgen.text._results import GeneratedText, TextChunk

Completed = tuple[int, list[GeneratedText]]


def complete(call: Call, tasks: Sequence[Task], store: Store | None = None) -> Iterator[Completed]:
    """Yields each task's index and results. Tasks that share a start run together, and the longest first."""
    runner, answers = _answers(call, tasks, store)
    starts = dict(zip(answers, shared_starts([task.ids for task in tasks]), strict=True))
    answers.sort(key=lambda answer: (answer.task.ids[: max(starts[answer], default=0)], -len(answer.task.ids)))
    return _completed(call, runner, answers, len(answers), len(answers))


def complete_lazily(call: Call, tasks: Iterable[Task], total: int | None) -> Iterator[Completed]:
    """The same for any number of tasks, in their own order. It takes at most one batch more than is running."""
    runner = Runner(call.model, min(call.batch_size, total or call.batch_size))
    return _completed(call, runner, (Answer(runner, task) for task in tasks), 2 * call.batch_size, total)


def stream(call: Call, tasks: Sequence[Task], store: Store | None = None) -> Iterator[TextChunk]:
    """Checks the tasks at once. A step is taken only when a chunk is asked for and there is none."""
    runner, answers = _answers(call, tasks, store, streams=True)
    by_job = {answer.job: answer for answer in answers}

    def chunks() -> Iterator[TextChunk]:
        for job in by_job:
            runner.add(job)
        with progress_bar(call.progress, len(tasks), "prompt") as bar:
            while runner.unfinished:
                runner.dispatch()
                runner.collect()
                for job in (*runner.running, *runner.finished):
                    if job.error is not None:
                        raise job.error
                    yield from by_job[job].chunks()
                bar.update(len(runner.finished))
                runner.finished.clear()

    return chunks()


def progress_bar(shown: bool, total: int | None, unit: str) -> tqdm:
    return tqdm(total=total, unit=unit, disable=not shown)


def _answers(
    call: Call, tasks: Sequence[Task], store: Store | None, *, streams: bool = False
) -> tuple[Runner, list[Answer]]:
    """A session's `store` keeps the call's one result, or else the start that all of its prompts share."""
    runner, starts = Runner(call.model, min(call.batch_size, len(tasks) or 1), store=store), []
    if store is not None and sum(task.plan.strategy.width for task in tasks) > 1:
        starts = [common_start([task.ids for task in tasks])]
    return runner, [Answer(runner, task, streams=streams, starts=starts) for task in tasks]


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
