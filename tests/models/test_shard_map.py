"""Inside `jax.shard_map`, every branch and loop must agree on which values vary between devices."""

import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._formats.int8 import Int8
from jaxgen.models._formats.quantized import project


def logprobs(model, ids):
    return decode.score(model, ids).logprobs


def by_rows(function):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows")))


def test_bfloat16_scores_are_those_of_one_device():
    model, ids = toys.transformer(dtype="bfloat16", num_hidden_layers=1), np.arange(24).reshape(2, 12)
    expected = np.concatenate([jax.jit(logprobs)(model, row[None]) for row in ids])
    np.testing.assert_allclose(by_rows(logprobs)(model, ids), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", "float16"), ("llama", "int8"), ("mixtral", "bfloat16"), ("qwen3_5_text", "bfloat16")],
)
def test_every_form_of_the_layers_traces(name, dtype):
    def abstract(weight):
        if dtype == "int8" and weight.is_projection:
            parts = jax.ShapeDtypeStruct(weight.shape, dtype), jax.ShapeDtypeStruct(weight.shape[:-1], "float32")
            return Int8(*parts, np.float32)
        return jax.ShapeDtypeStruct(weight.shape, "float32" if dtype == "int8" else dtype)

    # The vocabulary is large enough to be converted in blocks.
    config = toys.config("llama", model_type=name, vocab_size=2**17, num_hidden_layers=1)
    model = jax.tree.map(abstract, blueprint(config))
    assert by_rows(logprobs).eval_shape(model, np.ones((2, 40), np.int32)).shape[0] == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("rows", [1, 4, 16])
def test_a_product_and_its_gradient_trace(dtype, rows):
    weight = jax.ShapeDtypeStruct((2**13, 2**10), dtype)
    if dtype == "int8":
        weight = Int8(weight, jax.ShapeDtypeStruct((2**13,), "float32"), np.float32)
    gradient = by_rows(jax.grad(lambda weight, x: project(x, weight).sum(), 1))
    assert gradient.eval_shape(weight, x := np.ones((2 * rows, 2**10), np.float32)).shape == x.shape


def test_the_gradient_of_bfloat16_scores_traces():
    model = toys.transformer(dtype="bfloat16", num_hidden_layers=1)
    gradient = jax.grad(lambda model: by_rows(logprobs)(model, np.ones((2, 12), np.int32)).sum())
    assert jax.tree.structure(jax.eval_shape(gradient, model)) == jax.tree.structure(model)
