"""The command line as a process: what it imports, a terminal, a closed pipe and Ctrl-C."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from support.text.spelling import checkpoint, pipeline

from jaxgen.cli._program_cache import after_repair

JAXGEN = [sys.executable, "-m", "jaxgen"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A user's, with a home of its own."""
    home = tmp_path_factory.mktemp("home")
    kept = {name: value for name, value in os.environ.items() if not name.startswith("JAX") and "COLOR" not in name}
    return {**kept, "HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}


def long_job(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("the cat\n" * 100_000)
    return [*JAXGEN, "generate", checkpoint("small").folder, "--input", prompts, "--max-new-tokens", "8", "--json"]


@pytest.mark.parametrize(
    "argv", [["--help"], ["generate", "--help"], ["score", "--help"], ["generate", "model", "--input", "missing.txt"]]
)
def test_help_and_early_errors_need_no_jax(argv):
    ran = subprocess.run([sys.executable, "-X", "importtime", *JAXGEN[1:], *argv], capture_output=True, text=True)
    imported = set(re.findall(r"\| +(\w+)$", ran.stderr, re.MULTILINE))
    assert "jaxgen" in imported
    assert not imported & {"jax", "numpy", "transformers"}
    assert (ran.returncode, ran.stdout[:13]) == ((0, "usage: jaxgen") if "--help" in argv else (1, ""))


def test_a_closed_pipe_ends_quietly_and_programs_are_kept_in_the_users_cache(tmp_path, environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(long_job(tmp_path), env=environment, **pipes) as process:
        assert json.loads(process.stdout.readline())["prompt"] == "the cat"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
    assert any("jaxgen" in folder and files for folder, _, files in os.walk(environment["HOME"]))


@pytest.mark.slow
def test_a_kept_program_that_was_cut_short_is_replaced(tmp_path, environment):
    environment = {**environment, "XDG_CACHE_HOME": str(tmp_path)}
    command = [*JAXGEN, "score", checkpoint("smollm2").folder, "the cat"]
    first = subprocess.run(command, env=environment, capture_output=True, check=True)
    largest = max((tmp_path / "jaxgen" / "compiled").iterdir(), key=lambda entry: entry.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    second = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert (second.stdout, second.stderr) == (first.stdout, b"")
    assert largest.stat().st_size > 1000


def test_a_damaged_program_in_the_users_own_folder_is_left_and_the_folder_named(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    (entry := tmp_path / "jit_f-0a-cache").touch()
    assert str(tmp_path) in after_repair("Error reading persistent compilation cache entry for 'jit_f': truncated")
    assert entry.exists()


def test_ctrl_c_keeps_whole_lines_and_a_terminal_gets_a_bar(tmp_path, environment):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    environment = {**environment, "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "mine")}
    # A shell starts background jobs with Ctrl-C ignored, and that is inherited; a handler is not.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(long_job(tmp_path), env=environment, stdout=subprocess.PIPE, stderr=terminal)
    signal.signal(signal.SIGINT, inherited)
    with process:
        out = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        out += process.stdout.read()
    shown = os.read(screen, 2**16).decode(errors="replace")
    os.close(screen), os.close(terminal)
    assert process.returncode == 130
    assert {json.loads(line)["prompt"] for line in out.splitlines()} == {"the cat"}
    assert "/100000" in shown
    assert "Traceback" not in shown
    assert any((tmp_path / "mine").iterdir())


@pytest.mark.slow
def test_a_job_that_is_killed_resumes(tmp_path, run):
    (tmp_path / "in.txt").write_text("the cat\n" * 300)
    job = ["generate", checkpoint("small").folder, "--input", "in.txt", "--max-new-tokens", "8", "--do-sample"]
    job += ["--seed", "0", "--output", out := tmp_path / "out.jsonl"]
    with subprocess.Popen([*JAXGEN, *job], cwd=tmp_path) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert 0 < out.read_text().count("\n") < 300
    assert run(*job, "--resume").status == 0
    unbroken = pipeline("small")(["the cat"] * 300, max_new_tokens=8, do_sample=True, seed=0).generations
    records = sorted(map(json.loads, out.read_text().splitlines()), key=lambda record: record["prompt_index"])
    assert [record["tokens"] for record in records] == [result.tokens for (result,) in unbroken]
