"""A real server on the loopback address, in a thread of the tests' process."""

import contextlib
import dataclasses
import http.client
import json
import socket
import threading
import time

import openai
import uvicorn

from jaxgen.server import create_app

NAME = "tiny"


def wait_until(is_true, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@dataclasses.dataclass
class Served:
    port: int
    app: object = None

    def __post_init__(self):
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.options = {"base_url": self.url, "api_key": "key", "max_retries": 0, "timeout": 120}
        self.client = openai.OpenAI(**self.options, http_client=openai.DefaultHttpxClient(trust_env=False))

    def async_client(self):
        return openai.AsyncOpenAI(**self.options, http_client=openai.DefaultAsyncHttpxClient(trust_env=False))

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=NAME, prompt=prompt, **fields)

    def chat(self, messages, **fields):
        return self.client.chat.completions.create(model=NAME, messages=messages, **fields)

    def send(self, path, body=None, **headers):
        """Sends a request, and returns its connection, which the caller closes."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, path, body=None, **headers):
        """The status and the JSON of the response."""
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    @property
    def pending(self):
        return self.ask("/health")[1]["pending"]


@contextlib.contextmanager
def serving(pipe, **options):
    app = create_app(pipe, name=NAME, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            served = Served(listener.getsockname()[1], app)
            with served.client:
                yield served
        finally:
            server.should_exit = True
            thread.join()
