"""The command for a new accelerator must pass on a sound device, and fail on a faulty one."""

import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks import agreement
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


@pytest.mark.slow
def test_the_whole_command():
    command = [sys.executable, "-m", "benchmarks.device", "--small"]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parent.parent)
    assert all(f"| {name} |" in output for name in agreement.checks())
    assert "% of the bandwidth" in output
