"""Many clients at once: some leave, some are slow, and one's own code fails."""

import asyncio
import contextlib
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import openai
import psutil
import pytest
from support.text.serving import serving, wait_until

from jaxgen import constraints
from jaxgen.decode._engine.runner import Runner
from jaxgen.server import _http, create_app
from jaxgen.server._replies import Reply
from jaxgen.text._answer import Answer
from jaxgen.text._call import Call

LONG = {"prompt": "a", "max_tokens": 40, "temperature": 0}


def request(n):
    return {"prompt": list(range(140 + n % 7, 143 + n % 7 + n % 20)), "max_tokens": 1 + n % 16, "seed": n}


@pytest.fixture(scope="module")
def expected(pipe):
    prompts = [
        {"prompt": r["prompt"], "max_new_tokens": r["max_tokens"], "seed": r["seed"]} for r in map(request, range(200))
    ]
    return [result.text for (result,) in pipe(prompts, do_sample=True, top_k=0).generations]


def one_round(served, expected):
    def client(n):
        """A fifth hang up, before the response or during it. Half of the others stream."""
        body = {**request(n), "stream": n % 2 == 0}
        with contextlib.closing(served.send("/v1/completions", body)) as connection:
            if n % 5 == 0:
                return connection.getresponse().readline() and None if n % 4 == 0 else None
            text = connection.getresponse().read().decode()
        replies = text.removesuffix("\n\ndata: [DONE]\n\n").split("\n\n")
        return "".join(json.loads(reply.removeprefix("data: "))["choices"][0]["text"] for reply in replies)

    with ThreadPoolExecutor(32) as clients:
        assert list(clients.map(client, range(200))) == [text if n % 5 else None for n, text in enumerate(expected)]
    wait_until(lambda: not served.pending and not served.app.state.engine._runner.unfinished)


def test_200_requests_from_32_clients_get_the_pipelines_answers(served, expected, caplog):
    one_round(served, expected)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.slow
def test_memory_is_flat_over_ten_rounds(served, expected, compilations):
    """A batch size that is met for the first time compiles a program, which is kept. So those rounds are left out."""
    rounds = []
    for _ in range(11):
        one_round(served, expected)
        gc.collect()
        arrays = sum(array.nbytes for array in jax.live_arrays())
        rounds.append((len(compilations), arrays, len(gc.get_objects()), psutil.Process().memory_info().rss))
    compiled, arrays, objects, resident = np.diff(rounds, axis=0).T
    assert (compiled == 0).sum() >= 3
    assert arrays.sum() < 0.1 * rounds[0][1]
    assert objects[compiled == 0].max() < 40  # One object lost for each client that hangs up would reach this.
    assert np.median(resident[compiled == 0]) < 2**21


@pytest.fixture
def gate(monkeypatch):
    """The engine takes a step only for each release of this semaphore."""
    gate, step = threading.Semaphore(0), Runner.step
    monkeypatch.setattr(Runner, "step", lambda self: gate.acquire(timeout=60) and step(self))
    return gate


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_row(pipe, gate, stream):
    with serving(pipe, batch_size=1, max_queue=1, eos_token_id=()) as served:
        runner = served.app.state.engine._runner
        with contextlib.closing(served.send("/v1/completions", {**LONG, "stream": stream})):
            gate.release(3)  # The first step only prefills.
            wait_until(lambda: runner.running and runner.running[0].steps == 2)
            [job] = runner.running
            with pytest.raises(openai.RateLimitError, match="the queue is full"):
                served.complete("a")
        wait_until(lambda: not served.pending)
        gate.release(1000)
        assert served.complete(**LONG).usage.completion_tokens == 40
        assert job.is_cancelled and job.steps <= 4


def test_a_long_list_of_prompts_takes_turns_with_a_short_request(pipe, gate):
    with serving(pipe, batch_size=4) as served, ThreadPoolExecutor(2) as clients:
        long = clients.submit(served.complete, ["a"] * 320, max_tokens=2)
        wait_until(lambda: served.pending == 320 and served.app.state.engine._futures)
        short = clients.submit(served.complete, "b", max_tokens=2)
        wait_until(lambda: len(served.app.state.engine._futures) == 6)
        gate.release(12)
        short.result(60)
        assert not long.done()
        gate.release(10_000)
        assert len(long.result().choices) == 320


def test_a_stream_that_is_never_read_frees_the_queue_and_times_out(pipe, monkeypatch):
    async def unread(app):
        messages = [{"type": "http.request", "body": json.dumps({**LONG, "n": 4, "stream": True}).encode()}]

        async def receive():
            return messages.pop() if messages else await asyncio.Future()

        async with app.router.lifespan_context(app):
            scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
            exchange = asyncio.create_task(app(scope, receive, lambda message: asyncio.Future()))
            while not app.state.engine.stats().generated_tokens or app.state.service.pending:
                await asyncio.sleep(0.01)
            assert not exchange.done()
            exchange.cancel()
            monkeypatch.setattr(_http, "PATIENCE", 0.1)
            messages.append({"type": "http.request", "body": json.dumps({**LONG, "stream": True}).encode()})
            await asyncio.wait_for(app(scope, receive, lambda message: asyncio.Future()), 60)

    monkeypatch.setattr(_http, "PATIENCE", 600)
    asyncio.run(unread(create_app(pipe)))


@pytest.mark.parametrize("slow", [(Answer, "results"), (Reply, "whole")], ids=["results", "reply"])
def test_a_result_that_is_slow_to_make_holds_nobody_else_up(served, monkeypatch, slow):
    has_begun, may_end, make = threading.Event(), threading.Event(), getattr(*slow)

    def slowly(*arguments):
        if not has_begun.is_set():
            has_begun.set()
            may_end.wait(120)
        return make(*arguments)

    monkeypatch.setattr(*slow, slowly)
    with ThreadPoolExecutor(1) as client:
        first = client.submit(served.complete, **LONG)
        try:
            has_begun.wait(120)
            assert list(served.complete(**LONG, stream=True))
            assert served.ask("/health")[0] == 200
            assert not first.done()
        finally:
            may_end.set()


def test_slow_schemas_hold_nobody_else_up(served, monkeypatch):
    may_end, begun, build = threading.Event(), [], constraints.json_schema

    def slowly(*arguments, **options):
        begun.append(None)
        may_end.wait(120)
        return build(*arguments, **options)

    monkeypatch.setattr(constraints, "json_schema", slowly)
    with ThreadPoolExecutor(8) as clients:
        forms = [{"response_format": {"type": "json_object", "schema": {"const": n}}} for n in range(8)]
        slow = [clients.submit(served.complete, "a", temperature=0, extra_body=form) for form in forms]
        try:
            wait_until(lambda: len(begun) == 4 and served.pending >= 8)
            assert served.complete("a", max_tokens=1, temperature=0).usage.completion_tokens == 1
            assert not any(future.done() for future in slow)
        finally:
            may_end.set()
        assert [future.result().choices[0].text for future in slow] == list("01234567")


def test_texts_that_are_far_too_long_hold_nobody_else_up(served, monkeypatch):
    may_end, task = threading.Event(), Call.task

    def slowly(self, index, prompt, most):
        if len(prompt) > 1:
            may_end.wait(120)
        return task(self, index, prompt[:200])

    monkeypatch.setattr(Call, "task", slowly)
    with ThreadPoolExecutor(4) as clients:
        slow = [clients.submit(served.ask, "/v1/completions", {"prompt": "a " * 2**18}) for _ in range(4)]
        try:
            wait_until(lambda: served.pending == 4)
            assert served.complete("a", max_tokens=1, temperature=0).usage.completion_tokens == 1
            assert not any(future.done() for future in slow)
        finally:
            may_end.set()
        assert [future.result()[0] for future in slow] == [400] * 4


def test_an_error_in_the_users_own_rule_fails_only_its_request(pipe):
    def rule(logits, context):
        if logits.shape[1] == 2:
            raise KeyError("two samples")
        return logits

    with serving(pipe, transform=rule) as served:
        with pytest.raises(openai.InternalServerError, match="two samples"):
            served.complete("a", n=2)
        with pytest.raises(openai.APIError, match="two samples"):
            list(served.complete("a", n=2, stream=True))
        assert served.complete("a", max_tokens=1).usage.completion_tokens == 1
        served.app.state.engine.close()
        assert served.ask("/health")[0] == served.ask("/v1/completions", LONG)[0] == 503
