import gc
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode, models
from jaxgen._core import programs
from jaxgen._core.programs import Program


@pytest.fixture
def double(monkeypatch):
    """A program, of which there is room for three forms."""
    monkeypatch.setenv("JAXGEN_PROGRAM_BUDGET", str(3 * (programs._LEAST_COST + 1)))
    monkeypatch.setattr(programs, "_COMPILED", programs._Kept())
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


def test_a_bad_budget_is_named(double, monkeypatch):
    monkeypatch.setenv("JAXGEN_PROGRAM_BUDGET", "large")
    with pytest.raises(ValueError, match="JAXGEN_PROGRAM_BUDGET must be a whole number"):
        double(1)


def test_a_round_of_training_an_80_layer_model_fits_the_default_budget(compilations, monkeypatch):
    """A program's cost is at most in proportion to the layers, so it is tried with a quarter of both."""
    monkeypatch.setenv("JAXGEN_PROGRAM_BUDGET", str(programs._BUDGET // 4))
    base = toys.transformer(num_hidden_layers=20, hidden_size=8, intermediate_size=8)
    model = models.add_lora(base, rank=2, key=jax.random.key(0))
    for _ in range(2):
        compilations.clear()
        out = decode.generate(model, [[5, 6]], max_new_tokens=2, strategy=decode.Sample(2), key=jax.random.key(0))
        decode.score(model, [[5, 6]], out.tokens, reference=base)
    assert not compilations
