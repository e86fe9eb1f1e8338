"""Runs an app as the work of a whole process, until Ctrl-C or SIGTERM."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import fastapi
import uvicorn

_GRACE = 3  # Seconds in which running requests may finish.
_PATIENCE = 6  # Seconds after which a client that does not read its last reply is dropped.


class _Server(uvicorn.Server):
    def __init__(self, app: fastapi.FastAPI, on_ready: Callable[[], None]) -> None:
        super().__init__(uvicorn.Config(app, lifespan="on", log_level="warning", timeout_graceful_shutdown=_PATIENCE))
        self._app, self._on_ready = app, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE, self._app.state.service.stopped.set)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again at the end, and so give an orderly stop a failure's status."""
        if self.should_exit and sig == signal.SIGINT:
            os._exit(128 + sig)  # A compilation cannot be interrupted in any other way.
        self.should_exit = True


def run(app: fastapi.FastAPI, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    # The engine's thread lets go of the GIL many times in a step. While a schema is being built, it would wait for
    # Python's default of 5 ms each time, which about halves distilgpt2's speed.
    sys.setswitchinterval(0.0002)
    _Server(app, on_ready).run([listener])
