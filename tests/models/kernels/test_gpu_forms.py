"""The forms that are written for a GPU, run on the CPU against the CPU's own."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys
from support.requests import result_of, run

import jaxgen
from jaxgen import decode
from jaxgen._core import platforms
from jaxgen.models._formats.quantized import project

MIXTURE = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}


@contextlib.contextmanager
def gpu_forms():
    taken = []

    def for_gpu(*arguments, **forms):
        taken.append("cuda" in forms)
        return forms.get("cuda", forms["default"])(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", for_gpu)
        patch.setattr(platforms, "_has_only_cpus", lambda: False)
        jax.clear_caches()
        yield
    jax.clear_caches()
    assert any(taken)


@pytest.mark.parametrize(
    ("rows", "quantize"), [(1, None), (1, "int8"), (3, "int8"), pytest.param(3, "int4", marks=pytest.mark.slow)]
)
def test_generating(rows, quantize, tmp_path):
    jaxgen.save_model(toys.transformer(**MIXTURE), tmp_path)
    model, ids = jaxgen.load_model(tmp_path, quantize=quantize), np.arange(4, 4 + 5 * rows).reshape(rows, 5)
    run = jax.jit(functools.partial(decode.generate, max_new_tokens=6, eos_token_id=()))
    expected = run(model, ids)
    with gpu_forms():
        toys.assert_same(run(model, ids), expected)


def test_the_engine_with_shared_starts_and_a_nan():
    def poisoned(hidden, layer, positions):
        return jnp.where(positions[..., None] == 150, jnp.nan, hidden)

    model, start = jaxgen.models.intervene(toys.transformer(), poisoned), np.arange(148) % 19 + 4
    options = {"max_new_tokens": 6, "eos_token_id": (), "strategy": decode.Sample(3), "key": jax.random.key(0)}
    asked = [{"input_ids": start[:length], **options} for length in (140, 148, 3, 70)]
    expected = [decode.generate(model, **one) for one in asked]
    with gpu_forms():
        results = list(map(result_of, run(decode.Engine(model, batch_size=4), asked)))
    assert [result.lengths.max() for result in results] == [6, 3, 6, 6]
    toys.assert_same(results, expected)


@pytest.mark.parametrize("rows", [1, 9])
def test_the_gradient_of_experts(rows):
    layer = toys.transformer(**MIXTURE).decoder.blocks[0].feed_forward
    x = np.random.default_rng(0).standard_normal((rows, 32), np.float32)
    gradient = jax.jit(jax.grad(lambda layer, x: jnp.sin(layer(x)).sum(), (0, 1)))
    expected = gradient(layer, x)
    with gpu_forms():
        toys.assert_same(gradient(layer, x), expected, atol=1e-3)


def test_single_rows_under_vmap_share_a_matrix_product():
    x, weight = np.split(np.random.default_rng(0).standard_normal((12, 8), np.float32), [5])
    mapped = jax.jit(jax.vmap(lambda row: project(row[None], weight)[0]))
    assert "dot_general" in mapped.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    with gpu_forms():
        np.testing.assert_allclose(mapped(x), x @ weight.T, atol=1e-5)
