"""Bodies, errors and server-sent events, and what happens when a client leaves."""

import asyncio
import contextlib
import functools
import json
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from jaxgen._openai.values import RequestError

MOST_BYTES = 2**23
PATIENCE = 30
"""The seconds for which a client may send nothing of its body, or read nothing of a stream."""

Replies = AsyncGenerator[bytes | list[dict[str, Any]], None]
"""Yields the JSON of one whole response, or lists of events. The first list, even if empty, starts the stream."""

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_LOG = logging.getLogger("jaxgen.server")


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encoded(content)


class Exchange(Response):
    """Reads a request's body and sends its replies, unless the client leaves or the server stops first.

    Starlette's own responses learn that a client has left only when they next write, if at all.
    """

    def __init__(self, replies: Callable[[bytes], Replies], stopped: asyncio.Event) -> None:
        super().__init__()
        self._replies, self._stopped = replies, stopped
        self._named_events = 0  # The Responses API names and numbers its events, and sends no mark at their end.
        self._has_body, self._is_started, self._is_stream = asyncio.Event(), False, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        send = functools.partial(_send_or_give_up, send)
        work = asyncio.create_task(self._work(scope, receive, send))
        leaving, stopping = asyncio.create_task(self._leaving(receive)), asyncio.create_task(self._stopped.wait())
        try:
            done, _ = await asyncio.wait([work, leaving, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (work, leaving, stopping):
                task.cancel()
        if work in done:
            error = work.exception()
        else:
            await asyncio.wait([work])
            error = None if leaving in done else RequestError("the server is shutting down", status=503)
        if not isinstance(error, Exception) or isinstance(error, ClientDisconnect):
            return
        response = error_response(error)
        with contextlib.suppress(ClientDisconnect):
            if self._is_stream:
                event = json.loads(bytes(response.body))
                if self._named_events:
                    event |= {**event["error"], "type": "error", "sequence_number": self._named_events}
                await send({"type": "http.response.body", "body": self._framed(event)})
            elif not self._is_started:
                await response(scope, receive, send)

    async def _work(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await _read_body(Request(scope, receive))
        self._has_body.set()
        async with contextlib.aclosing(self._replies(body)) as replies:
            async for reply in replies:
                if isinstance(reply, bytes):
                    response, self._is_started = Response(reply, media_type="application/json"), True
                    await response(scope, receive, send)
                    return
                if not self._is_stream:
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    self._is_stream = True
                events = b"".join(map(self._framed, reply))
                await send({"type": "http.response.body", "body": events, "more_body": True})
        await send({"type": "http.response.body", "body": b"" if self._named_events else b"data: [DONE]\n\n"})

    def _framed(self, event: dict[str, Any]) -> bytes:
        name = b"event: %s\n" % event["type"].encode() if "type" in event else b""
        self._named_events += bool(name)
        return b"%sdata: %s\n\n" % (name, encoded(event))

    async def _leaving(self, receive: Receive) -> None:
        await self._has_body.wait()
        while (await receive())["type"] != "http.disconnect":
            pass


def error_response(error: Exception) -> Response:
    """In OpenAI's shape. An error that is not the request's fault is also logged."""
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = RequestError(error.detail, status=error.status_code)
    elif not isinstance(error, RequestError):
        _LOG.error("A request has failed", exc_info=error)
        error = RequestError(f"{type(error).__name__}: {error}", status=500)
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind, headers = "rate_limit_error", {"retry-after": "1"}
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return JsonResponse({"error": fields}, error.status, headers)


async def _send_or_give_up(send: Send, message: Message) -> None:
    try:
        async with asyncio.timeout(PATIENCE):
            await send(message)
    except TimeoutError:
        raise ClientDisconnect from None


async def _read_body(request: Request) -> bytes:
    too_large = RequestError(f"the body is over the limit of {MOST_BYTES >> 20} MiB", status=413)
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(PATIENCE) as timeout:
            async for part in request.stream():
                body += part
                if len(body) > MOST_BYTES:
                    raise too_large
                timeout.reschedule(asyncio.get_running_loop().time() + PATIENCE)
    except TimeoutError:
        raise RequestError(f"nothing of the body has come for {PATIENCE} seconds", status=408) from None
    return bytes(body)


def encoded(content: Any) -> bytes:
    """In ASCII, since some clients split a stream at U+2028, and a lone surrogate in an error has no UTF-8."""
    return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()
