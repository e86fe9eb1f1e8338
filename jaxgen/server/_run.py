"""The prompts of one request in the engine, as the event loop sees them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future

from jaxgen._openai.request import ApiRequest
from jaxgen._openai.values import RequestError
from jaxgen.text import Engine, EngineClosedError, GeneratedText, TextChunk
from jaxgen.text._answer import Answer

Results = Future[list[GeneratedText]]


class Run:
    """Each prompt that ends starts the next, whether or not the client is reading.

    Args:
        release: Called with the number of results that have ended.
    """

    def __init__(
        self, engine: Engine, answers: list[Answer], request: ApiRequest, release: Callable[[int], None]
    ) -> None:
        self._engine, self._waiting, self._request, self._release = engine, answers[::-1], request, release
        self._count, self._futures = len(answers), list[Results]()
        self._loop, self._arrivals = asyncio.get_running_loop(), asyncio.Queue[TextChunk | Results]()

    @property
    def results(self) -> list[list[GeneratedText]]:
        """Once `chunks` is at its end: those of each prompt."""
        return [future.result()[: self._request.n] for future in self._futures]

    def start(self, prompts: int) -> None:
        for _ in range(min(prompts, len(self._waiting))):
            future = self._engine.start(self._waiting.pop(), self._arrive if self._request.streams else None)
            self._futures.append(future)
            future.add_done_callback(self._arrive)

    async def chunks(self) -> AsyncIterator[TextChunk]:
        """There are none unless the request streams. It ends with the last prompt, or raises a prompt's error."""
        for _ in range(self._count):
            while isinstance(arrival := await self._arrivals.get(), TextChunk):
                if arrival.sequence_index < self._request.n:
                    yield arrival
                await asyncio.sleep(0)  # A backlog would otherwise keep the loop from every other request.
            if arrival.cancelled():
                raise RequestError("the engine has stopped", status=503)
            arrival.result()

    def close(self) -> None:
        """Cancels what is left."""
        self._waiting = []
        for future in self._futures:
            future.cancel()

    def _arrive(self, arrival: TextChunk | Results) -> None:
        """Any thread may call it."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._take, arrival)

    def _take(self, arrival: TextChunk | Results) -> None:
        self._arrivals.put_nowait(arrival)
        if isinstance(arrival, Future):
            self._release(self._request.n)
            try:
                self.start(1)
            except EngineClosedError:
                (stopped := Results()).cancel()
                self._arrivals.put_nowait(stopped)
