"""`jaxgen chat`, from a pipe and on a terminal."""

import json
import os
import select
import signal
import subprocess
import sys
import threading
import time

import pytest
from support import toys
from support.text.spelling import checkpoint, tokenizer

import jaxgen
from jaxgen.cli import _chat
from jaxgen.text import Session

FLAGS = ["--regex", "[x-z]{3}", "--max-new-tokens", 4]


@pytest.fixture
def chats(monkeypatch):
    """The chats that the session is asked to answer, but for the first, which only checks the flags."""
    asked, stream = [], Session.stream
    monkeypatch.setattr(Session, "stream", lambda self, chat, **k: asked.append(chat) or stream(self, chat, **k))
    monkeypatch.setattr(jaxgen.Pipeline, "from_pretrained", lambda _: rotary_pipeline())
    return lambda: [[message["content"] for message in chat] for chat in asked[1:]]


def rotary_pipeline():
    tok = tokenizer("small")
    return jaxgen.Pipeline(toys.transformer(vocab_size=len(tok)), tok)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_is_a_message(run, chats, encoding):
    ran = run("chat", "model", "--system", "on", *FLAGS, stdin="é\r\n\r\nthe cat".encode(encoding))
    first, second = ran.out.splitlines()
    assert (ran.status, ran.err, chats()) == (0, "", [["on", "é"], ["on", "é", first, "the cat"]])
    roles = ["system", "user", "assistant", "user"]
    chat = [{"role": role, "content": text} for role, text in zip(roles, chats()[-1], strict=True)]
    assert rotary_pipeline()(chat, regex=FLAGS[1], max_new_tokens=4).generations[0][0].text == second


def test_ctrl_c_ends_the_answer_and_keeps_the_chat(run, chats, monkeypatch):
    written, write = [], _chat.write

    def interrupt_at_second(text):
        write(text)
        written.append(text)
        if len(written) == 2:
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.5)  # A thread of its own takes the signal.

    monkeypatch.setattr(_chat, "write", interrupt_at_second)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    ran = run("chat", "model", *FLAGS, stdin=b"a\nb\n")
    signal.signal(signal.SIGINT, inherited)
    first, second = ran.out.splitlines()
    assert (ran.status, len(first), len(second), chats()[-1]) == (0, 2, 3, ["a", first, "b"])


def test_on_a_terminal_a_message_that_does_not_fit_is_dropped(run, chats, monkeypatch):
    lines = iter(["a " * 200, " ", "b"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines, None) or throw(EOFError))
    ran = run("chat", "model", "--regex", "[x-z]{3}", "--max-length", 100)
    assert (ran.status, len(ran.out), chats()[-1]) == (0, 4, ["b"])
    assert "error: the chat goes on without this message: it has 2" in ran.err


ECHO = """
import json, sys
from jaxgen.cli._chat import _typed_messages
for message in _typed_messages():
    print(json.dumps(message), file=sys.stderr, flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_pasted_lines_are_one_message():
    keyboard, terminal = os.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ECHO], **streams, text=True) as chat:
        (watchdog := threading.Timer(60, chat.kill)).start()

        def send(keys):
            shown = b""
            while b"> " not in shown:
                assert select.select([keyboard], [], [], 60)[0]
                shown += os.read(keyboard, 1024)
            os.write(keyboard, keys)

        try:
            assert "Ctrl-D" in chat.stderr.readline()
            for keys, message in [(b"def f():\r\r\treturn 1\r", "def f():\n\n\treturn 1"), (b"typed\r", "typed")]:
                send(keys)
                assert json.loads(chat.stderr.readline()) == message
            send(b"first\rsecond")
            time.sleep(0.3)
            os.write(keyboard, b" half\r")
            assert json.loads(chat.stderr.readline()) == "first\nsecond half"
            send(b"\x04")
            assert chat.wait() == 0
        finally:
            watchdog.cancel()
            chat.kill()
            os.close(keyboard)
            os.close(terminal)


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("name", "flags", "stdin", "status", "message"),
    [
        ("gpt2", [], b"a", 1, "the chat cannot start: it is a chat, and this model has no chat template"),
        ("small", ["--num-return-sequences", 2], b"a", 2, "takes no --num-return-sequences"),
        ("small", ["hello"], b"a", 2, "unexpected argument 'hello'"),
        ("small", [], b"", 1, "standard input holds no message"),
        ("small", [], b"a " * 99, 1, "and the model has 48 positions"),
        ("small", [], "café\n".encode("cp1252"), 1, "standard input: the byte 0xe9 is not UTF-8"),
    ],
)
def test_a_mistake_is_named(run, name, flags, stdin, status, message):
    ran = run("chat", checkpoint(name).folder, *flags, stdin=stdin)
    assert (ran.status, ran.out, message in ran.err) == (status, "", True)
