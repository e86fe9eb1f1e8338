"""`Engine` and `Update`: the engine for token ids."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxgen._core.arguments import whole_number
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.results import Generation, resized
from jaxgen.decode._engine.group import result_shapes
from jaxgen.decode._engine.job import Client, Job, NewTokens
from jaxgen.decode._engine.runner import EngineStats, Runner
from jaxgen.decode._request.request import split_arguments


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """News of one request. A request's updates, joined, give the tokens of its results.

    Attributes:
        ticket: What `Engine.submit` returned for it.
        tokens: For each of its results, the tokens that have newly become final. Under beam search, the best result
            gets those that every beam that can still win begins with, and all else comes with the last update.
        logprobs: The model's own log-probabilities of those.
        version: How often `update_weights` had been called before the step that chose them.
        result: In its last update: what `generate` returns for that prompt alone.
        error: In its last update, in place of a result: the exception that its transform or other code has raised.
    """

    ticket: int
    tokens: list[list[int]]
    logprobs: list[list[float]]
    version: int
    result: Generation | None = None
    error: Exception | None = None


def lasting_runner(model: Model, batch_size: int, cache_tokens: int | None) -> Runner:
    """An engine's runner. It keeps the last turn of every running request, and as many more."""
    return Runner(model, batch_size, cache_tokens, recent=8 + 2 * whole_number("batch_size", batch_size, 1))


def generation_of(job: Job) -> Generation:
    """A finished job's result, with the shapes and the arrays that `generate` gives."""
    assert job.result is not None
    result = resized(job.result.replace(prefix=None), 1, job.request.steps, job.rules.plan.pad_token_id)
    # A copy, or each small result would keep the arrays of its whole group alive.
    return jax.device_put(jax.tree.map(lambda field: field.copy(), result)).replace(prefix=job.result.prefix)


class Engine:
    """Runs requests of any length and any settings together, as they arrive. It has no thread: you call `step`.

    A request joins the running ones as soon as there is room, and frees its row and its cache when it ends. Requests
    share the pages of a common start, and recent ones are kept, so a later turn is prefilled from where it differs.

    Args:
        model: As for `generate`. The engine keeps the weights that it has now, until `update_weights`.
        batch_size: The most prompts that run at a time.
        cache_tokens: The most tokens in all caches together; by default, what the device has room for. When they are
            full, the newest request gives up its cache and is prefilled again later, with the same result.

    Example:
        ```python
        engine = decode.Engine(model, batch_size=8)
        engine.submit([464, 3139, 286], max_new_tokens=8)
        engine.submit([40], max_new_tokens=4, strategy=decode.Sample(2), key=jax.random.key(0))
        while engine.pending:
            for update in engine.step():
                if update.result is not None:
                    print(update.ticket, update.result.tolist())
        ```
    """

    def __init__(self, model: Model, *, batch_size: int, cache_tokens: int | None = None) -> None:
        self._runner = lasting_runner(model, batch_size, cache_tokens)
        self._jobs: dict[int, Job] = {}
        self._tickets: dict[Job, int] = {}
        self._submitted = 0
        # Updates wait here until `step` returns them, so an interruption loses none.
        self._open: dict[int, Update] = {}

    @property
    def pending(self) -> int:
        """How many requests have not had their last update."""
        return len(self._jobs)

    def submit(self, input_ids: Any = None, *, model: Model | None = None, **arguments: Any) -> int:
        """Queues one prompt, with the arguments of `generate`, and returns its ticket.

        With `model`, it runs on that: the engine's own model with LoRA factors, or under `intervene`.

        Raises:
            ValueError: An argument has a bad value, or the request could never fit in `cache_tokens`.
            TypeError: An argument has a bad type.
        """
        ticket, (plan, batch) = self._submitted, split_arguments(self._runner.model, input_ids, arguments)
        job = self._runner.make_job(plan, batch, Client(functools.partial(self._note, ticket)), model=model)
        self._jobs[ticket], self._tickets[job], self._submitted = job, ticket, ticket + 1
        self._runner.add(job)
        return ticket

    def step(self) -> list[Update]:
        """Admits what fits, does a short piece of work, and returns the updates that are ready. There may be none.

        The device goes on with the next step while the caller handles these. After Ctrl-C the engine is still usable:
        finished results come with the next call, and running requests start again without repeating an update.
        """
        runner = self._runner
        runner.step()
        while runner.finished:
            last = self._last_update(runner.finished[0])
            self._open[last.ticket] = last
            del runner.finished[0]
        updates, self._open = [self._open[ticket] for ticket in sorted(self._open)], {}
        for update in updates:
            if update.result is not None or update.error is not None:
                del self._tickets[self._jobs.pop(update.ticket)]
        return updates

    def cancel(self, ticket: int) -> None:
        """Ends a request. Its last update has what was made so far, with `LENGTH`. One that has ended is left alone."""
        if whole_number("ticket", ticket, 0) >= self._submitted:
            raise ValueError(f"this engine has given out no ticket {ticket}")
        if ticket in self._jobs:
            self._runner.cancel(self._jobs[ticket])

    def update_weights(self, model: Model) -> None:
        """Takes new weights of the same shapes, with no compilation.

        Running requests go on from the caches that they have. The starts that were kept are dropped.
        """
        self._runner.update_weights(self._runner.checked_weights(model))

    def warm_up(self, *, model: Model | None = None, **arguments: Any) -> None:
        """Compiles what requests with these arguments of `submit` can need, for any prompts and any smaller budget.

        With `cache_tokens` set, none of them compiles anything afterwards. Sampling needs no `key` here.
        """
        plan, batch = split_arguments(self._runner.model, None, arguments)
        if batch.key is None and plan.strategy.samples:
            batch = dataclasses.replace(batch, key=np.zeros(2, np.uint32))

        def make_job(length: int) -> Job:
            ids = None if batch.source is not None else [0] * length
            return self._runner.make_job(plan, dataclasses.replace(batch, input_ids=ids), model=model)

        self._runner.warm_up(make_job)

    def stats(self) -> EngineStats:
        """What the engine holds now, and what it has done so far."""
        return self._runner.stats()

    def __repr__(self) -> str:
        return f"<Engine: {self.stats().summary}>"

    def _note(self, ticket: int, index: int, new: NewTokens) -> bool:
        if (update := self._open.get(ticket)) is None:
            update = self._open[ticket] = self._empty_update(ticket)
        update.tokens[index] += new.tokens
        update.logprobs[index] += new.logprobs
        return False

    def _empty_update(self, ticket: int) -> Update:
        job = self._jobs[ticket]
        if job.width == 1 and not job.rules.plan.strategy.ranks:  # The usual case, for each row at each step.
            return Update(ticket, [[]], [[]], job.version)
        results = range(self._result_count(job))
        return Update(ticket, [[] for _ in results], [[] for _ in results], job.version)

    def _result_count(self, job: Job) -> int:
        if job.result is not None:
            return job.result.lengths.shape[1]
        if job.error is not None or not job.rules.plan.strategy.ranks:
            return job.width
        return result_shapes(job, self._runner.weights).lengths.shape[1]

    def _last_update(self, job: Job) -> Update:
        """What this step has added to the request, the rest of its tokens, and its result."""
        ticket = self._tickets[job]
        update = self._open.get(ticket) or self._empty_update(ticket)
        if job.result is None:
            return dataclasses.replace(update, error=job.error)
        if update.result is not None:  # It was made before an interruption.
            return update
        tokens, logprobs = [], []
        for n, length in enumerate(job.result.lengths[0].tolist()):
            unsent = 0, n, slice(len(job.sent.get(n, ())), length)
            tokens.append(update.tokens[n] + job.result.tokens[unsent].tolist())
            logprobs.append(update.logprobs[n] + job.result.logprobs[unsent].tolist())
        return Update(ticket, tokens, logprobs, update.version, generation_of(job))
