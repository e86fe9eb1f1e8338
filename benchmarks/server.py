"""`jaxgen serve` against the engine that it runs on."""

import asyncio
import contextlib
import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterator

import openai

import jaxgen
from benchmarks.features import CHAT, speedup
from benchmarks.report import Row
from benchmarks.rollouts import BATCH

_ROUNDS, _REQUESTS, _TOKENS = 2, 2, 64
_KEY = "benchmark"


def _chat(client: int, turn: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Tell story number {turn} about the year {1900 + client}."}]


def _require_all(tokens: int) -> None:
    if tokens != BATCH * _REQUESTS * _TOKENS:
        raise RuntimeError(f"a run made {tokens} tokens")


def _clients(url: str, streams: bool) -> None:
    """Each client sends its next request when it has the answer to its last."""

    async def client(api: openai.AsyncOpenAI, n: int) -> int:
        tokens = 0
        for turn in range(_REQUESTS):
            options = {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
            reply = await api.chat.completions.create(model=CHAT, messages=_chat(n, turn), **options)
            tokens += ([event async for event in reply][-1] if streams else reply).usage.completion_tokens
        return tokens

    async def clients() -> int:
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=url, api_key=_KEY, http_client=http) as api:
            return sum(await asyncio.gather(*(client(api, n) for n in range(BATCH))))

    _require_all(asyncio.run(clients()))


@contextlib.contextmanager
def _serving() -> Iterator[str]:
    flags = f"--port 0 --batch-size {BATCH} --no-do-sample --min-new-tokens {_TOKENS} --max-new-tokens {_TOKENS}"
    command = [sys.executable, "-m", "jaxgen", "serve", CHAT, *flags.split()]
    environment = {**os.environ, "JAXGEN_API_KEY": _KEY}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if found := re.fullmatch(r"jaxgen: serving: .* at (.*)\n", line):
                    break
                sys.stderr.write(line)
            else:
                raise RuntimeError("the server did not start")
            yield found[1]
        finally:
            process.terminate()


def server() -> list[Row]:
    pipe, lengths = jaxgen.Pipeline.from_pretrained(CHAT), {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
    with _serving() as url, pipe.engine(BATCH) as engine:

        def alone() -> None:
            futures = [engine.submit(_chat(n, turn), **lengths) for turn in range(_REQUESTS) for n in range(BATCH)]
            _require_all(sum(len(future.result()[0].tokens) for future in futures))

        return [
            Row(
                f"{BATCH} clients of the server, {manner}, against the engine's own tokens per second; SmolLM2-135M",
                speedup(alone, functools.partial(_clients, url, streams), 1 + _ROUNDS),
            )
            for manner, streams in (("waiting for whole answers", False), ("streaming", True))
        ]
