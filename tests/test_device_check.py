"""The command for a new accelerator must pass on a sound device, and fail on a faulty one."""

import subprocess
import sys
import types
from pathlib import Path

import jax
import pytest

from benchmarks.device import agreement, stages
from jaxgen import decode
from jaxgen.models._architectures import ARCHITECTURES


def test_it_covers_every_architecture_and_strategy():
    assert {kind for kind, _ in agreement.TINY.values()} == set(ARCHITECTURES)
    public = [getattr(decode, name) for name in decode.__all__]
    strategies = {kind for kind in public if isinstance(kind, type) and issubclass(kind, decode.Strategy)}
    assert {type(options.get("strategy")) for options in agreement.SEARCHES.values()} >= strategies - {decode.Strategy}


@pytest.mark.parametrize("name", ["gpt2", "llama in bfloat16", "Engine"])
def test_a_faulty_device_is_noticed(name, monkeypatch):
    check, sound = agreement.checks()[name], agreement.on_device
    assert check().holds

    def faulty(run, model, platform=None):
        return sound(run, model if platform else jax.tree.map(lambda weight: weight * 1.05, model), platform)

    monkeypatch.setattr(agreement, "on_device", faulty)
    assert not check().holds


def test_the_whole_command(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")  # It compiles sooner.
    command = [sys.executable, "-m", "benchmarks.device", "--small", "--output", tmp_path / "table.md"]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parent.parent)
    assert output == (tmp_path / "table.md").read_text()
    names = ["the plain form", "the engine", "transformers' generate", "continuous batching", "% of the bandwidth"]
    assert all(name in output for name in [*names, "Against the CPU: Engine"])


@pytest.mark.parametrize(
    ("fault", "cause"), [("os._exit(1)", "crashed"), ("1 / 0", "by zero"), ("time.sleep(60)", "time")]
)
def test_a_stage_that_fails_keeps_its_rows(fault, cause, tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(f"import os, time\ndef rows():\n    yield ['first', 'fine']\n    {fault}\n")
    monkeypatch.syspath_prepend(tmp_path)
    clock = iter([0, 60 * (cause == "time")])
    monkeypatch.setattr(stages, "time", types.SimpleNamespace(monotonic=lambda: next(clock, 0)))
    first, last = stages.rows_of("faulty:rows", (), 60)
    assert first == ["first", "fine"] and stages.FAILED in last[1] and cause in last[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", agreement.checks())
def test_each_check_holds_on_a_cpu(name):
    assert agreement.checks()[name]().holds
