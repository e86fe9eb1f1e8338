"""Takes a request from its body to its replies: checks it in a worker thread, and runs it on the engine."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import fastapi

from jaxgen._core.arguments import whole_number
from jaxgen._core.json import Json, parse_json
from jaxgen._openai import responses
from jaxgen._openai.request import PATHS, ApiRequest, Makers
from jaxgen._openai.values import RequestError
from jaxgen._protocols.model import Model
from jaxgen.server._echo import Echo, echoes
from jaxgen.server._http import Replies, encoded
from jaxgen.server._replies import ChatReply, CompletionReply, Reply
from jaxgen.server._responses import ResponsesReply
from jaxgen.server._run import Run
from jaxgen.server._tasks import answers_to, check_defaults, warm_up
from jaxgen.text import GeneratedText, Pipeline
from jaxgen.text._answer import Answer

T = TypeVar("T")

RESPONSES = "/v1/responses"

_THREADS = {"checks": 4, "large": 2, "schemas": 4, "scores": 1, "replies": 1}
"""Each kind of work has its own, so that a slow schema or a long text keeps no ordinary request waiting."""
_LARGE = 2**18  # A body of more bytes may take seconds to tokenise, if only to be refused.
_LONG_REPLY = 2**13  # A reply of more tokens and alternatives takes a while to write.


class Service:
    """Only the event loop's thread calls it.

    Attributes:
        models: Each variant by its name. The first is `None`, for the pipeline's own model.
        pending: How many results are running or waiting.
        stopped: Setting it ends every request with an error.
    """

    def __init__(
        self,
        pipe: Pipeline,
        models: Mapping[str, Model | None],
        makers: Makers,
        arguments: dict[str, Any],
        batch_size: int,
        cache_tokens: int | None,
        max_queue: int,
        warms_up: bool,
    ) -> None:
        self._pipe, self.models, self._makers, self._arguments = pipe, models, makers, arguments
        self._warms_up = warms_up
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._cache_tokens = None if cache_tokens is None else whole_number("cache_tokens", cache_tokens, 1)
        self._max_queue = whole_number("max_queue", max_queue, 1)
        check_defaults(pipe, arguments)
        for variant in filter(None, models.values()):  # One that is not made from the pipeline's model fails now.
            pipe.stream([0], model=variant, max_new_tokens=1)
        self.pending, self.stopped, self._is_running = 0, asyncio.Event(), False

    @contextlib.asynccontextmanager
    async def running(self, app: fastapi.FastAPI) -> AsyncIterator[None]:
        self._engine = app.state.engine = self._pipe.engine(self._batch_size, self._cache_tokens)
        self._pools = {kind: ThreadPoolExecutor(count, f"jaxgen-{kind}") for kind, count in _THREADS.items()}
        self.stopped = asyncio.Event()
        try:
            if self._warms_up:
                variants = filter(None, self.models.values())
                await asyncio.to_thread(warm_up, self._pipe, self._engine, self._arguments, variants)
            self._is_running = True
            yield
        finally:
            self._is_running = False
            self.stopped.set()
            for pool in self._pools.values():
                pool.shutdown(wait=False, cancel_futures=True)
            await asyncio.to_thread(self._engine.close, cancel=True)

    def require_running(self) -> None:
        if not self._is_running:
            raise RequestError("the engine is not running: the app's lifespan has not begun, or is over", status=503)
        if self._engine.closed:
            raise RequestError("the engine has stopped", status=503)

    def require_model(self, name: str) -> None:
        if name not in self.models:
            message = f"the model {name!r:.100} does not exist; this server has {', '.join(map(repr, self.models))}"
            raise RequestError(message, "model", status=404, code="model_not_found")

    async def replies(self, path: str, body: bytes) -> Replies:
        """Closing it cancels what is left of the request."""
        try:
            async with contextlib.aclosing(self._replies(path, body)) as replies:
                async for reply in replies:
                    yield reply
        except RequestError as error:
            if path != RESPONSES or (name := (error.param or "").partition("[")[0]) not in responses.NAMES:
                raise
            own = responses.NAMES[name]
            raise RequestError(str(error).replace(name, own, 1), own, status=error.status, code=error.code) from error

    async def _replies(self, path: str, body: bytes) -> Replies:
        self.require_running()
        kind = "large" if len(body) > _LARGE else "checks"
        with contextlib.ExitStack() as stack:
            with self._queued(1):
                request, original = await self._in_thread(kind, _parse, path, body, self._makers)
            self.require_model(name := request.fields.get("model", next(iter(self.models))))
            arguments = self._arguments | {"model": self.models[name]}
            release = stack.enter_context(self._queued(len(request.prompts) * request.n))
            kind = "large" if request.has_images else "schemas" if request.is_constrained else kind
            answers = await self._in_thread(kind, answers_to, request, self._pipe, self._engine, arguments)
            prompts = await self._echoes(request, answers)
            reply = await self._in_thread(kind, _reply, request, original, name, answers, prompts)
            # A request has only a few prompts waiting in the engine, so that requests take turns.
            run = stack.enter_context(contextlib.closing(Run(self._engine, answers, request, release)))
            run.start(self._batch_size + self._batch_size // 4)
            if request.streams:
                yield reply.opening()
            async for chunk in run.chunks():
                yield reply.events(chunk)
            if request.streams:
                yield reply.closing(run.results)
            else:
                size = sum(len(result.tokens) for some in run.results for result in some) * (request.top_logprobs or 1)
                yield await self._in_thread("replies" if size > _LONG_REPLY else "checks", _whole, reply, run.results)

    async def _echoes(self, request: ApiRequest, answers: list[Answer]) -> list[Echo]:
        """A batch at a time, so that requests take turns and one whose client has left is not scored to its end."""
        tasks, made = [answer.task for answer in answers], []
        if request.echoing_field is None:
            return [Echo(task.ids) for task in tasks]
        kind = "checks" if request.prompt_top_logprobs is None else "scores"
        for start in range(0, len(tasks), self._batch_size):
            made += await self._in_thread(kind, echoes, request, tasks[start : start + self._batch_size], self._pipe)
        return made

    async def _in_thread(self, kind: str, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._pools[kind].submit(function, *arguments))

    @contextlib.contextmanager
    def _queued(self, results: int) -> Iterator[Callable[[int], None]]:
        """Counts results as pending, and gives a function that releases some of them early."""
        if results > self._max_queue:
            raise RequestError(f"its prompts and n make {results:,} results, and the limit is {self._max_queue:,}", "n")
        if self.pending + results > self._max_queue:
            message = f"the queue is full: it has {self.pending:,} results, and the limit is {self._max_queue:,}"
            raise RequestError(message, status=429, code="rate_limit_exceeded")

        def release(count: int) -> None:
            nonlocal results
            count = min(count, results)
            self.pending, results = self.pending - count, results - count

        self.pending += results
        try:
            yield release
        finally:
            release(results)


def _parse(path: str, body: bytes, makers: Makers) -> tuple[ApiRequest, Json]:
    """The request and, if it is of the Responses API, its body as it was sent."""
    try:
        content = parse_json(body, "the body")
        if path == RESPONSES:
            return ApiRequest.parse(responses.as_chat_request(content), True, makers), content
        return ApiRequest.parse(content, PATHS[path], makers), None
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(str(error)) from error
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None


def _reply(
    request: ApiRequest, original: Json, name: str, answers: list[Answer], prompts: list[Echo]
) -> Reply | ResponsesReply:
    if not request.is_chat:
        return CompletionReply(request, name, prompts)
    vocabulary = None if request.top_logprobs is None else answers[0].task.call.tokenizer.vocabulary
    pieces = {} if vocabulary is None else vocabulary.pieces
    if original is None:
        return ChatReply(request, name, prompts, pieces)
    return ResponsesReply(request, original, name, prompts[0], pieces)


def _whole(reply: Reply | ResponsesReply, results: list[list[GeneratedText]]) -> bytes:
    return encoded(reply.whole(results))
