"""Runs the prompts of one call on an engine of its own, in the caller's thread."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

from jaxgen._core.progress import progress_bar
from jaxgen._protocols.model import Model
from jaxgen.decode._engine.job import Job
from jaxgen.decode._engine.pool import KeptPool
from jaxgen.decode._engine.runner import Runner
from jaxgen.decode._request.inputs import PromptArguments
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
        with _progress(call.progress, runner, len(tasks)) as show, contextlib.closing(runner):
            while runner.unfinished:
                runner.step()
                for job in (*runner.running, *runner.finished):
                    if job.error is not None:
                        raise job.error
                    yield from by_job[job].chunks()
                show(len(tasks) - runner.unfinished)
                runner.finished.clear()

    return chunks()


def kept_prefix(model: Model, ids: list[int], kept: KeptPool) -> Prefix:
    """Prefills tokens in a session's pool, which keeps them."""
    runner = _runner(model, 1, kept)
    job = runner.make_job(make_plan(model, max_new_tokens=0), PromptArguments([ids], return_prefix=True))
    (prefix,) = runner.completed(iter([job]), 1, lambda job: job.result.prefix)  # type: ignore[union-attr]
    return cast(Prefix, prefix)


@contextlib.contextmanager
def _progress(shown: bool, runner: Runner, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call after each step, with the prompts that are done. The bar moves with every token."""
    form = (
        "{desc} [{elapsed}{postfix}]"
        if total is None
        else "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}{postfix}]"
    )
    with progress_bar(shown, total, "prompt", bar_format=form, miniters=0, smoothing=0) as bar:

        def show(done: int) -> None:
            if bar.disable:
                return
            tokens, of = runner.generated_tokens, "" if total is None else f"/{total}"
            rate = tokens / max(bar.format_dict["elapsed"], 1e-9)
            bar.set_description_str(f"{done}{of} prompts, {tokens:,} tokens, {rate:.1f} tokens/s", refresh=False)
            begun = sum(min(job.steps / max(job.budget, 1), 1) for job in runner.running)
            bar.update(max(done + begun - bar.n, 0))

        show(0)
        yield show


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
    done = 0

    def jobs() -> Iterator[Job]:
        for answer in answers:
            by_job[answer.job] = answer
            yield answer.job

    def results(job: Job) -> Completed:
        nonlocal done
        completed = by_job[job].task.index, by_job[job].results()
        done += 1
        del by_job[job]
        return completed

    with _progress(call.progress, runner, total) as show:
        yield from runner.completed(jobs(), ahead, results, lambda: show(done))
