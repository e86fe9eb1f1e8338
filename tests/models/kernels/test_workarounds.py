"""Each test fails if one work-around of the compiler is taken out. Most compile abstract arrays, and run nothing.

The work-arounds that only save time have rows in `benchmarks/workarounds.py`.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from support import toys
from support.compiled.hlo import Program

from jaxgen._core.logits import largest, sums
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._formats.int8 import Int8
from jaxgen.models._formats.quantized import look_up, project
from jaxgen.models._kernels.attention import attend
from jaxgen.models._kernels.delta_rule import HeadInputs, delta_rule
from jaxgen.models._kernels.rematerialised import rematerialised
from jaxgen.models._kernels.segments import Pattern, Segment


def floats(*shape, dtype="float32"):
    return ShapeDtypeStruct(shape, dtype)


def int8(*shape):
    return Int8(ShapeDtypeStruct(shape, "int8"), floats(*shape[:-1]), np.float32)


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


def temporary_bytes(function, *arguments):
    return compiled(function, *arguments).memory_analysis().temp_size_in_bytes


def lowered_for(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def experts(count):
    config = toys.config("llama", model_type="mixtral", num_local_experts=count, hidden_size=64, intermediate_size=256)
    return jax.tree.map(lambda weight: floats(*weight.shape), blueprint(config).decoder.blocks[0].feed_forward)


@pytest.mark.parametrize("rows", [1, 16])
def test_a_loop_holds_at_most_one_int8_weight_as_floats(rows):
    def loop(x, weights):
        return jax.lax.fori_loop(0, 3, lambda _, x: functools.reduce(project, weights, x), x)

    assert temporary_bytes(loop, floats(rows, 512), [int8(512, 512)] * 6) < 2 * 4 * 512 * 512


@pytest.mark.parametrize("rows", [1, 16])
def test_a_large_int8_weight_is_never_converted_whole(rows):
    assert temporary_bytes(project, floats(rows, 1024), int8(2**14, 1024)) < 2**24


def test_one_row_does_not_convert_a_bfloat16_weight_on_a_cpu():
    assert temporary_bytes(project, floats(1, 1024), floats(1024, 1024, dtype="bfloat16")) < 2**20


def test_many_rows_times_an_int8_weight_do_not_store_what_they_were_computed_from():
    def feed_forward(x, up, down):
        gate, value = jnp.unstack(project(x, up).reshape(len(x), 16, 2, -1), axis=2)
        return project((jax.nn.silu(gate) * value).reshape(len(x), -1), down)

    one_activation = 4 * 4096 * 1024
    assert temporary_bytes(feed_forward, floats(4096, 64), int8(2048, 64), int8(64, 1024)) < 3.5 * one_activation


def test_int8_activations_are_rounded_once_and_not_for_each_row_of_the_weight():
    program = Program(compiled(project, floats(1, 256), int8(1024, 256)).as_text(), has_loop=False)
    kernels = [program.computations[called].values() for i in program.kernels for called in i.calls("calls")]
    rounding = [kernel for kernel in kernels if any(i.operation == "round-nearest-even" for i in kernel)]
    assert rounding and all(i.elements <= 256 for kernel in rounding for i in kernel)


@pytest.mark.parametrize(
    ("function", "arguments", "operation"),
    [
        (project, (floats(1, 8), floats(16, 8, dtype="bfloat16")), "dot_general"),
        (project, (floats(1, 8), int8(16, 8)), "dot_general"),
        (look_up, (int8(16, 8), ShapeDtypeStruct((1,), "int32")), "gather"),
    ],
    ids=["bfloat16", "int8", "look up"],
)
def test_a_tpu_gets_two_rows_for_one(function, arguments, operation):
    text = lowered_for("tpu", function, *arguments)
    assert set(re.findall(rf"stablehlo\.{operation}\b.*-> tensor<(\d+)x", text)) == {"2"}
    assert text.count("optimization_barrier") >= 2


@pytest.mark.parametrize("weight", [floats(16, 8), int8(16, 8)], ids=["float", "int8"])
def test_a_gpu_multiplies_one_row_as_a_sum(weight):
    assert "dot_general" not in lowered_for("cuda", project, floats(1, 8), weight)
    assert "dot_general" in lowered_for("cuda", project, floats(2, 8), weight)


@pytest.mark.parametrize("rows", [1, 16])
def test_a_gpu_runs_the_experts_of_a_step_with_no_loop(rows):
    assert "stablehlo.while" not in lowered_for("cuda", lambda layer, x: layer(x), experts(8), floats(rows, 64))


def test_the_gradient_of_experts_has_no_loop_that_adds_up_all_their_weights():
    gradient = jax.grad(lambda layer, x: layer(x).sum())
    assert "stablehlo.while" not in lowered_for("cpu", gradient, experts(8), floats(40, 64))


def test_a_rematerialised_block_spends_no_product_on_frozen_weights():
    def tangent(x, weight):
        return jax.jvp(lambda x: rematerialised(jnp.matmul, x, weight), (x,), (x,))

    assert lowered_for("cpu", tangent, floats(4, 8), floats(8, 8)).count("dot_general") == 2


def attended(queries, keys, filled=None):
    slots = jnp.arange(keys.shape[3])[None]
    segment = Segment(keys, keys, slots, slots[:, None] >= 0, filled)
    return attend(queries, jnp.arange(queries.shape[2])[None, None], [segment], Pattern(causal=True))


def test_attention_in_chunks_holds_neither_all_scores_nor_each_layers_result():
    def temporary(layers):
        stack = functools.partial(functools.reduce, lambda x, keys: jnp.sin(attended(x, keys)))
        return temporary_bytes(stack, [floats(1, 1, 4096, 4, 64), *[floats(1, 4, 1, 4096, 64)] * layers])

    one_result, all_scores = 4 * 4096 * 4 * 64, 4 * 4096 * 4 * 4096
    assert (deep := temporary(8)) < all_scores / 2
    assert deep - temporary(2) < 3 * one_result


def test_a_gpu_reads_empty_slots_and_takes_no_branch():
    arguments = floats(1, 1, 1, 8, 128), floats(1, 8, 1, 2**15, 128), ShapeDtypeStruct((1,), "int32")
    cuts = {name: "x2048x128x" in lowered_for(name, attended, *arguments) for name in ("cpu", "tpu", "cuda")}
    assert cuts == {"cpu": True, "tpu": True, "cuda": False}


def test_the_delta_rule_calls_no_blas():
    tokens = HeadInputs(*(floats(2, 32, size) for size in (8, 8, 4, 1, 1)))
    assert "custom_call" not in lowered_for("cpu", delta_rule, floats(2, 8, 4), tokens)


def test_a_slice_of_the_largest_logits_sorts_nothing():
    text = compiled(lambda logits: largest(logits, 64)[0][:, -1], floats(4, 5000)).as_text()
    assert not Program(text, has_loop=False).moves("f32", 4 * 5000, {"sort"})


def test_the_largest_logits_are_selected_from_a_small_part_of_the_vocabulary():
    text = lowered_for("cpu", lambda logits: largest(logits, 8), floats(4, 50_000))
    assert max(map(int, re.findall(r"top_k.*: tensor<4x(\d+)xf32> ->", text))) < 2000


def test_sums_do_not_store_their_terms():
    def counts(logits):
        return sums((logits > bound).astype(jnp.int32) for bound in (0, 1, 2))

    assert temporary_bytes(counts, floats(16, 50_000)) < 16 * 50_000
