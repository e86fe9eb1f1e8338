"""The server against the engine that it runs on."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn

import jaxgen
from benchmarks.features import CHAT, speedup
from benchmarks.processes import fresh_process
from benchmarks.report import Row
from benchmarks.rollouts import BATCH
from jaxgen.server import create_app

_ROUNDS, _REQUESTS, _TOKENS = 2, 2, 64


def _chat(client: int, turn: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Tell story number {turn} about the year {1900 + client}."}]


def _clients(url: str, streams: bool) -> int:
    """Runs in a process of its own, as clients do. It returns how many tokens they got."""
    import openai

    async def client(api: openai.AsyncOpenAI, n: int) -> int:
        tokens = 0
        for turn in range(_REQUESTS):
            options = {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
            reply = await api.chat.completions.create(model=CHAT, messages=_chat(n, turn), **options)
            tokens += ([event async for event in reply][-1] if streams else reply).usage.completion_tokens
        return tokens

    async def clients() -> int:
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=url, api_key="none", http_client=http) as api:
            return sum(await asyncio.gather(*(client(api, n) for n in range(BATCH))))

    return asyncio.run(clients())


@contextlib.contextmanager
def _serving(app: object) -> Iterator[str]:
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


def server() -> list[Row]:
    pipe, arguments = jaxgen.Pipeline.from_pretrained(CHAT), {"max_new_tokens": _TOKENS, "eos_token_id": ()}
    app = create_app(pipe, name=CHAT, batch_size=BATCH, do_sample=False, **arguments)

    def require_all(tokens: int) -> None:
        if tokens != BATCH * _REQUESTS * _TOKENS:
            raise RuntimeError(f"a run made {tokens} tokens")

    with _serving(app) as url, fresh_process() as process, pipe.engine(BATCH) as engine:

        def alone() -> None:
            futures = [engine.submit(_chat(n, turn), **arguments) for turn in range(_REQUESTS) for n in range(BATCH)]
            require_all(sum(len(future.result()[0].tokens) for future in futures))

        return [
            Row(
                f"{BATCH} clients of the server, {manner}, against the engine's own tokens per second; SmolLM2-135M",
                speedup(alone, lambda s=streams: require_all(process.submit(_clients, url, s).result()), 1 + _ROUNDS),
            )
            for manner, streams in (("waiting for whole answers", False), ("streaming", True))
        ]
