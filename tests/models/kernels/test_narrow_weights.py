"""A CPU multiplies in float32, and must not keep a float32 copy of narrower weights to do so."""

import functools

import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._formats.int8 import to_int8
from jaxgen.models._formats.quantized import project
from jaxgen.models._kernels import matmul

WIDTH, VOCAB = 256, 100_000


@pytest.mark.parametrize(("rows", "is_native"), [(1, False), (12, False), (12, True)])
def test_the_loop_never_widens_a_whole_bfloat16_table(rows, is_native, monkeypatch):
    monkeypatch.setattr(matmul, "multiplies_bfloat16", lambda: is_native)
    jax.clear_caches()
    config = toys.config("llama", hidden_size=WIDTH, vocab_size=VOCAB)
    model = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, "bfloat16"), blueprint(config))
    run = jax.jit(functools.partial(decode.generate, max_new_tokens=4)).lower(model, np.ones((rows, 4), np.int32))
    assert run.compile().memory_analysis().temp_size_in_bytes < 4 * WIDTH * VOCAB / 2


@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
def test_a_weight_that_is_widened_in_blocks_gives_the_whole_product(kind, monkeypatch):
    monkeypatch.setattr(matmul, "multiplies_bfloat16", lambda: False)
    rng = np.random.default_rng(0)
    floats, x = rng.normal(size=(25_001, WIDTH)), rng.integers(-8, 8, (70, WIDTH)).astype(np.float32)
    if kind == "int8":
        weight = to_int8(floats * rng.uniform(0.5, 2, (len(floats), 1))).replace(dtype=np.float32)
        exact = weight.values * weight.scales[:, None].astype(float)
    else:
        weight = floats.astype("bfloat16")
        exact = weight.astype(float)
    np.testing.assert_allclose(jax.jit(project)(x, weight), x @ exact.T, atol=1e-3)
