import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgen._core import platforms
from jaxgen._core.programs import Program


def noting(traced):
    def form(name, function):
        return lambda x: traced.append(name) or function(x)

    return Program(lambda x: platforms.by_platform(x, cpu=form("cpu", jnp.sin), default=form("other", jnp.cos)))


def test_a_call_on_a_cpu_traces_one_form_and_the_callers_jit_still_lowers_for_a_tpu(monkeypatch):
    monkeypatch.setattr(platforms, "_has_only_cpus", lambda: True)
    program = noting(traced := [])
    assert program(np.float32(0)) == 0
    assert traced == ["cpu"]
    text = jax.jit(program).trace(np.float32(0)).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.cosine" in text
    assert "stablehlo.sine" not in text


@pytest.mark.parametrize("is_called_first", [False, True])
def test_a_program_with_compiler_options_works_under_each_transformation(is_called_first, monkeypatch):
    monkeypatch.setattr(platforms, "_quick_options", lambda: {"xla_backend_optimization_level": 2})
    program, x = Program(jnp.sin), np.float32(1)
    if is_called_first:
        program(x)
    pull_back = jax.vjp(program, x)[1]
    np.testing.assert_allclose([jax.grad(program)(x), jax.jit(pull_back)(x)[0]], np.cos(x), rtol=1e-6)
    results = [program(x), jax.jit(program)(x), jax.vmap(program)(x[None])[0]]
    np.testing.assert_allclose(results, np.sin(x), rtol=1e-6)


def test_a_users_flag_is_not_overridden(monkeypatch):
    options = platforms._quick_options.__wrapped__
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    assert "xla_backend_optimization_level" in options()
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert "xla_backend_optimization_level" not in options()
