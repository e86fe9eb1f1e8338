"""`Engine`: the engine for text, in a thread of its own."""

import dataclasses
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from jaxgen._core.mesh import spans_hosts
from jaxgen._protocols.model import Model
from jaxgen.decode._engine.engine import lasting_runner
from jaxgen.decode._engine.job import Job
from jaxgen.decode._engine.runner import EngineStats
from jaxgen.text._answer import Answer
from jaxgen.text._call import Call, Task
from jaxgen.text._prompts.forms import Prompt, one_prompt
from jaxgen.text._results import GeneratedText, TextChunk
from jaxgen.text._tokens.tokenizer import Tokenizer


class EngineClosedError(RuntimeError):
    """The engine has been closed or has failed, and takes no more requests."""


class _Order(NamedTuple):
    """A request, and where its chunks and its results go."""

    answer: Answer
    future: Future[list[GeneratedText]]
    on_chunk: Callable[[TextChunk], None] | None


class Engine:
    """Runs prompts together as they arrive, from any thread, each with its own settings. `Pipeline.engine` makes one.

    It is a `decode.Engine` for text. The end of a `with` block waits for the requests that are left, or cancels them if
    the block has raised.

    Example:
        ```python
        pipe = jaxgen.Pipeline.from_pretrained("distilbert/distilgpt2")
        with pipe.engine() as engine:
            story = engine.submit("Once upon a time", max_new_tokens=12, do_sample=True, seed=0)
            for chunk in engine.stream("The capital of France is", max_new_tokens=4):
                print(chunk.text, end="")
            print(story.result()[0].text)
        ```
    """

    def __init__(
        self, model: Model, tokenizer: Tokenizer, config: object, batch_size: int, cache_tokens: int | None
    ) -> None:
        if spans_hosts(model):
            raise ValueError(
                "this model is on several hosts, whose threads would not run requests in the same order; make the same "
                "calls to a decode.Engine, or to the pipeline, on each"
            )
        self._runner = lasting_runner(model, batch_size, cache_tokens)
        self._model, self._tokenizer, self._config = self._runner.model, tokenizer, config
        # Only the engine's thread changes the runner and the orders. The others send it functions to call.
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._orders: dict[Job, _Order] = {}
        self._futures: set[Future[list[GeneratedText]]] = set()
        self._lock, self._is_closed = threading.Lock(), False
        # Long results take seconds to make, and the engine's thread must not wait for that.
        self._finishers = ThreadPoolExecutor(4, "jaxgen-results")
        self._thread = threading.Thread(target=self._serve, name="jaxgen-engine", daemon=True)
        self._thread.start()

    def submit(self, prompt: Prompt, **arguments: Any) -> Future[list[GeneratedText]]:
        """Queues one prompt, with the arguments of a pipeline's call, and returns the future of its results.

        The prompt and the arguments are checked at once. Cancelling the future ends the request, even if it is running.
        """
        return self._submit(prompt, arguments)

    def stream(self, prompt: Prompt, **arguments: Any) -> Iterator[TextChunk]:
        """Queues one prompt, and returns its chunks as `Pipeline.stream` does. Leaving the loop cancels it."""
        waiting: queue.SimpleQueue[TextChunk | None] = queue.SimpleQueue()
        future = self._submit(prompt, arguments, waiting.put)
        future.add_done_callback(lambda _: waiting.put(None))

        def chunks() -> Iterator[Any]:
            try:
                yield  # From here on, closing or dropping the generator reaches the `finally`.
                yield from iter(waiting.get, None)
                future.result()
            finally:
                future.cancel()

        next(started := chunks())
        return started

    def prepare(
        self, prompts: Sequence[Prompt], *, streams: bool = False, default_budget: int | None = None, **arguments: Any
    ) -> list[Answer]:
        """The first half of `submit`, for a server that checks all of a request's prompts before it starts any.

        It runs in the caller's thread, and returns something to `start` for each prompt.

        Args:
            prompts: Prompt i draws from the seed's i-th key, as in a pipeline's call.
            streams: Whether `start` will be given `on_chunk`.
            default_budget: Replaces the default of 256 new tokens. With it, a prompt and its budget must fit the
                model's context, where a pipeline would only warn.
            **arguments: Those of a pipeline's call.

        Raises:
            PromptError: A prompt is malformed, or `is_too_long`.
        """
        call, most = self._call(arguments), None
        call.seeds.require_count(len(prompts))
        if default_budget is not None:
            most = (
                None if call.model.is_encoder_decoder else call.model.trained_positions
            ) or self.stats().cache_tokens
        tasks = [call.task(index, prompt, most) for index, prompt in enumerate(prompts)]
        if default_budget is not None:
            tasks = [task.within_context(default_budget) for task in tasks]
        return [Answer(self._runner, task, streams=streams) for task in tasks]

    def start(
        self, prepared: Answer, on_chunk: Callable[[TextChunk], None] | None = None
    ) -> Future[list[GeneratedText]]:
        """The second half of `submit`. `on_chunk` is called in one of the engine's threads, so it must not wait.

        Raises:
            EngineClosedError: The engine is closed.
        """
        order = _Order(prepared, Future(), on_chunk)
        self._send(functools.partial(self._add, order), order.future)
        order.future.add_done_callback(functools.partial(self._forget, prepared.job))
        return order.future

    @property
    def closed(self) -> bool:
        """Whether it has been closed, or has failed."""
        return self._is_closed

    def update_weights(self, model: Model) -> None:
        """As `decode.Engine.update_weights`. A request that is submitted after this returns uses only these weights."""
        weights = self._runner.checked_weights(model)
        self._send(functools.partial(self._runner.update_weights, weights))
        self._model = weights.model  # The runner takes them only between steps, and a call may be made before that.

    def warm_up(self, **arguments: Any) -> None:
        """As `decode.Engine.warm_up`, with the arguments of `submit`. Running requests wait for it."""
        call, done = self._call(arguments), Future[None]()
        # A chat has rules of its own, such as its template's end token.
        prompts: list[Prompt] = [[0]]
        if self._tokenizer.wrapped.chat_template is not None:
            prompts.append([{"role": "user", "content": "a"}])
        tasks = [call.task(0, prompt) for prompt in prompts[-1 if "tools" in arguments else 0 :]]

        def work() -> None:
            try:
                for task in {task.rules.structure: task for task in tasks}.values():
                    self._runner.warm_up(functools.partial(self._job_of_length, task))
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        self._send(work)
        done.result()

    def stats(self) -> EngineStats:
        """As `decode.Engine.stats`."""
        return self._runner.stats()

    def close(self, *, cancel: bool = False) -> None:
        """Refuses new requests, and waits for those that are left. With `cancel`, it ends them first."""
        with self._lock:
            self._is_closed, futures = True, list(self._futures)
        if cancel:
            for future in futures:
                future.cancel()
        self._inbox.put(lambda: None)
        try:
            self._thread.join()
        except KeyboardInterrupt:
            for future in futures:
                future.cancel()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None)

    def __repr__(self) -> str:
        return f"<{'Closed engine' if self._is_closed else 'Engine'}: {self.stats().summary}>"

    def _submit(
        self, prompt: Prompt, arguments: dict[str, Any], on_chunk: Callable[[TextChunk], None] | None = None
    ) -> Future[list[GeneratedText]]:
        (prepared,) = self.prepare([one_prompt(prompt)], streams=on_chunk is not None, **arguments)
        return self.start(prepared, on_chunk)

    def _call(self, arguments: dict[str, Any]) -> Call:
        if shared := arguments.keys() & {"batch_size", "progress"}:
            raise TypeError(f"{shared.pop()} is no setting of one request")
        return Call.of(self._model, self._tokenizer, self._config, arguments)

    def _job_of_length(self, task: Task, length: int) -> Job:
        return Answer(self._runner, dataclasses.replace(task, ids=[0] * length)).job

    def _send(self, message: Callable[[], object], *futures: Future[list[GeneratedText]]) -> None:
        with self._lock:
            if self._is_closed:
                raise EngineClosedError("this engine is closed")
            self._futures.update(futures)
            self._inbox.put(message)

    def _forget(self, job: Job, future: Future[list[GeneratedText]]) -> None:
        with self._lock:
            self._futures.discard(future)
        if future.cancelled():
            self._inbox.put(functools.partial(self._runner.cancel, job))

    def _add(self, order: _Order) -> None:
        self._orders[order.answer.job] = order
        self._runner.add(order.answer.job)

    def _serve(self) -> None:
        try:
            while self._orders or not (self._is_closed and self._inbox.empty()):
                if not self._orders:
                    self._inbox.get()()
                while not self._inbox.empty():
                    self._inbox.get()()
                self._runner.step()
                self._deliver()
            self._finishers.shutdown()
        except BaseException as error:  # No caller may be left waiting.
            self._finishers.shutdown()
            with self._lock:
                self._is_closed, futures = True, list(self._futures)
            for future in futures:
                if not future.done() and future.set_running_or_notify_cancel():
                    future.set_exception(error)

    def _deliver(self) -> None:
        """Makes the text of the last step, while the device works on the next."""
        for job in self._runner.running:
            _send_chunks(self._orders[job])
        while self._runner.finished:
            self._finishers.submit(_finish, self._orders.pop(self._runner.finished.popleft()))


def _finish(order: _Order) -> None:
    if not order.future.set_running_or_notify_cancel():
        return
    try:
        if order.answer.job.error is not None:
            raise order.answer.job.error
        _send_chunks(order)
        results = order.answer.results()
    except Exception as error:
        order.future.set_exception(error)
    else:
        order.future.set_result(results)


def _send_chunks(order: _Order) -> None:
    if order.on_chunk is not None:
        for chunk in order.answer.chunks():
            order.on_chunk(chunk)
