import gc
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxgen._core import programs as _programs
from jaxgen._core.programs import Program


@pytest.fixture
def double(monkeypatch):
    """A program, of which there is room for three forms."""
    monkeypatch.setattr(_programs, "_BUDGET", 3 * (_programs._LEAST_COST + 1))
    monkeypatch.setattr(_programs, "_COMPILED", _programs._Kept())
    program = Program(lambda x: 2 * x)
    return lambda size: program(np.ones(size, np.float32))


def test_the_least_recently_used_program_is_dropped_and_the_callers_is_kept(double, compilations):
    own = jax.jit(lambda x: x + 1)
    own(1.0)
    for size in (1, 2, 3, 1, 4):
        double(size)
    compilations.clear()
    double(1), double(3), double(4), own(1.0)
    assert not compilations
    assert double(2).tolist() == [2, 2]
    assert len(compilations) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="counts the process's memory maps in /proc")
def test_a_dropped_program_gives_back_its_memory_maps(double):
    def maps_after(sizes):
        for size in sizes:
            double(size)
        gc.collect()
        return Path("/proc/self/maps").read_text().count("\n")

    before = maps_after(range(2, 12))
    assert maps_after(range(12, 72)) - before < 60  # A program that is kept holds three or more.
