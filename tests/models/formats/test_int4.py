import jax
import numpy as np
import pytest
from support import toys
from support.checkpoints import assert_same_weights

import jaxgen
from jaxgen import decode
from jaxgen.models._checkpoints.random import random_model
from jaxgen.models._formats import packed
from jaxgen.models._formats.int4 import Int4, to_int4
from jaxgen.models._formats.int8 import Int8
from jaxgen.models._formats.quantized import Quantized, as_floats, project

PROMPTS = np.random.default_rng(0).integers(0, toys.VOCAB, (3, 6))


def by_definition(weight):
    codes = (np.asarray(weight.words)[..., None] >> np.arange(0, 32, 4)) & 15
    groups = codes.reshape(*weight.scales.shape, -1) - weight.points[..., None] / 16
    return (groups * weight.scales[..., None]).reshape(weight.shape)


def test_the_search_does_better_than_rounding_between_the_ends():
    rows = np.random.default_rng(0).standard_t(5, (256, 96))
    groups = rows.reshape(-1, 32)
    low, step = groups.min(axis=1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / 15
    plain = np.rint((groups - low) / step) * step + low - groups
    assert np.square(by_definition(to_int4(rows)) - rows).mean() < 0.92 * np.square(plain).mean()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row", [[0.0] * 8, [3.0] * 8, [-1e-20] * 8, [1e20, *[0] * 7], range(1, 9), range(-9, -1)])
def test_groups_with_no_spread_or_one_sign(row):
    rows = np.array([row], np.float32)
    np.testing.assert_allclose(by_definition(to_int4(rows)), rows, atol=np.abs(rows).max() / 20 + 1e-30)


def test_rows_that_fill_no_whole_words_get_int8():
    assert isinstance(to_int4(np.ones((2, 12))), Int8)


@pytest.mark.parametrize("form", [packed._by_planes, packed._widened, packed._summed, packed._decoded_product])
def test_each_form_of_the_product(form):
    rng = np.random.default_rng(0)
    weight, x = to_int4(rng.normal(size=(5, 96))).replace(dtype=np.float32), rng.standard_normal((3, 96), np.float32)
    np.testing.assert_allclose(jax.jit(form)(x, weight), x @ by_definition(weight).T, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_few_long_rows_store_one_float_for_each_group(rows):
    weight, x = to_int4(np.ones((256, 4096))).replace(dtype=np.float32), np.ones((rows, 4096), np.float32)
    stored = jax.jit(packed._by_planes).lower(x, weight).compile().memory_analysis().temp_size_in_bytes
    assert stored < 1.2 * rows * weight.scales.nbytes + 2 * x.nbytes


def test_a_large_weight_is_decoded_in_blocks_that_cover_it():
    rng = np.random.default_rng(0)
    weight, x = to_int4(rng.normal(size=(70_001, 64))).replace(dtype=np.float32), rng.standard_normal((5, 64), "f4")
    np.testing.assert_allclose(jax.jit(project)(x, weight), x @ by_definition(weight).T, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "t5", "gpt2"])
@pytest.mark.parametrize("quantize", ["int4", "int8"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_quantised_model_is_saved_and_loaded(kind, quantize, tied, tmp_path):
    jaxgen.save_model(toys.transformer(kind, tie_word_embeddings=tied), tmp_path)
    jaxgen.save_model(model := jaxgen.load_model(tmp_path, quantize=quantize, dtype="bfloat16"), tmp_path)
    assert_same_weights(jaxgen.load_model(tmp_path, dtype="auto"), model)


@pytest.mark.parametrize("tied", [False, True])
def test_only_the_table_that_gives_the_logits_gets_int8(tied, tmp_path):
    jaxgen.save_model(toys.transformer(tie_word_embeddings=tied), tmp_path)
    model = jaxgen.load_model(tmp_path, quantize="int4")
    weights = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Quantized))
    (table,) = (weight for weight in weights if isinstance(weight, Int8))
    assert table.values is (model.embedding if tied else model.head).weight.get_value().values
    assert any(isinstance(weight, Int4) for weight in weights)


def test_a_model_generates_what_its_decoded_weights_do(tmp_path):
    jaxgen.save_model(toys.transformer(), tmp_path)
    model = jaxgen.load_model(tmp_path, quantize="int4")
    floats = jax.tree.map(as_floats, model, is_leaf=lambda node: isinstance(node, Quantized))
    toys.assert_same(*(decode.generate(each, PROMPTS, max_new_tokens=8) for each in (model, floats)))


@pytest.mark.parametrize("rows", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_it_takes_under_a_fifth_of_the_memory_and_the_loop_widens_no_more_than_a_layer(rows, tmp_path):
    floats = random_model(toys.config("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=8))
    jaxgen.save_model(floats, tmp_path)
    model = jaxgen.load_model(tmp_path, quantize="int4")
    size, whole = (sum(leaf.nbytes for leaf in jax.tree.leaves(each)) for each in (model, floats))
    run = jax.jit(lambda model, ids: decode.generate(model, ids, max_new_tokens=4)).lower(
        model, np.ones((rows, 6), int)
    )
    assert size < whole / 5
    assert run.compile().memory_analysis().temp_size_in_bytes < whole / 4
