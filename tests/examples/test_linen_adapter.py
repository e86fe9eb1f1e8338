"""transformers 4 cannot be installed beside transformers 5, so the adapter is checked in an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = ROOT / ".venv-linen"
REQUIREMENTS = ["transformers==4.57.6", "jax==0.10.2", "flax==0.12.8", "hypothesis", "pytest"]


@pytest.fixture
def python():
    python, stamp = ENVIRONMENT / "bin" / "python", ENVIRONMENT / ".installed"
    wanted = "\n".join([*REQUIREMENTS, (ROOT / "pyproject.toml").read_text()])
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--no-compile", "-e", ROOT, *REQUIREMENTS], check=True
        )
        stamp.write_text(wanted)
    return python


@pytest.mark.slow
def test_the_adapter_under_transformers_4(python):
    command = [python, "-m", "pytest", "--quiet", Path(__file__).with_name("linen_checks.py")]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT / "examples")}).returncode == 0
