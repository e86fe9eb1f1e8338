import jax
import numpy as np
import pytest
from support import toys
from support.grids import grid

import jaxgen
from jaxgen import decode
from jaxgen.models._checkpoints.random import random_model
from jaxgen.models._formats.int8 import Int8, to_int8
from jaxgen.models._formats.quantized import project

PROMPTS = np.random.default_rng(0).integers(0, toys.VOCAB, (12, 6))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    jaxgen.save_model(toys.transformer(), folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.mark.parametrize("outputs", [1, 4, 39, 42])
@pytest.mark.parametrize("rows", [1, 2, 3, 8, 9, 70])
def test_each_form_of_the_product_is_the_float_product_despite_outliers(rows, outputs):
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(outputs + 1, 64)), rng.normal(size=(rows, 64)).astype(np.float32)
    weight[0], x[:, 5] = 0, 100
    values, scales = jax.tree.leaves(to_int8(weight))
    rounded = values * scales[:, None].astype(float)
    assert (np.abs(rounded - weight) <= np.abs(weight).max(axis=1, keepdims=True) / 254 + 1e-6).all()
    # A row's magnitudes add up to less than 200, so fixed point puts each within 200 / 2**25 of its value.
    product = jax.jit(project)(x, Int8(values, scales, np.dtype("float32")))
    assert (np.abs(product - x @ rounded.T) <= np.abs(rounded).sum(axis=1) * 200 / 2**25 + 1e-4).all()


@pytest.mark.parametrize("inputs", [1, 3, 50_000])
@pytest.mark.parametrize("value", [0.0, 1e-20, -0.7, 1e20])
def test_the_largest_sum_does_not_overflow(inputs, value):
    weight = to_int8(np.ones((4, inputs))).replace(dtype=np.float32)
    np.testing.assert_allclose(jax.jit(project)(np.full((1, inputs), value, "float32"), weight), value * inputs, 2e-3)


@pytest.mark.parametrize("rows", [2, 9])
def test_nan_stays_in_its_own_row(rows):
    x = np.ones((rows, 8), np.float32)
    x[0, 0] = np.nan
    product = jax.jit(project)(x, to_int8(np.ones((4, 8))).replace(dtype=np.float32))
    assert np.isnan(product[0]).all()
    np.testing.assert_allclose(product[1:], 8, rtol=1e-6)


def test_a_row_does_not_depend_on_the_size_of_its_batch(folder):
    model = jaxgen.load_model(folder, quantize="int8")
    together = decode.generate(model, PROMPTS, max_new_tokens=8)
    for index, prompt in enumerate(PROMPTS):
        toys.assert_same(decode.generate(model, prompt, max_new_tokens=8), toys.row(together, index), atol=2e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_matrix_is_int8_and_scores_stay_close(folder, dtype):
    model = jaxgen.load_model(folder, quantize="int8", dtype=dtype)
    assert {leaf.dtype for leaf in jax.tree.leaves(model) if leaf.ndim == 2} == {np.dtype("int8")}
    ours, exact = (decode.score(m, PROMPTS).total_logprob.sum() for m in (model, toys.transformer()))
    np.testing.assert_allclose(ours, exact, rtol=0.01)


def test_a_large_weight_is_widened_in_blocks_that_cover_it():
    rng = np.random.default_rng(0)
    values, x = rng.integers(-127, 128, (100_003, 64), dtype=np.int8), rng.integers(-9, 9, (9, 64)).astype(np.float32)
    weight = Int8(values, np.ones(len(values), np.float32), np.dtype("float32"))
    np.testing.assert_array_equal(jax.jit(project)(x, weight), x @ values.T)


@pytest.mark.parametrize("rows", grid([1, 4, 12], [1, 12]))
def test_the_loop_never_holds_the_weights_in_32_bits(rows, tmp_path):
    config = toys.config("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
    jaxgen.save_model(random_model(config), tmp_path)
    model = jaxgen.load_model(tmp_path, quantize="int8")
    run = jax.jit(lambda model, ids: decode.generate(model, ids, max_new_tokens=4)).lower(model, PROMPTS[:rows])
    widened = 4 * sum(leaf.size for leaf in jax.tree.leaves(model))
    assert run.compile().memory_analysis().temp_size_in_bytes < widened / 2


def test_another_width_is_refused(folder):
    with pytest.raises(ValueError, match="quantize must be 'int8', 'int4' or None, got 'int3'"):
        jaxgen.load_model(folder, quantize="int3")
