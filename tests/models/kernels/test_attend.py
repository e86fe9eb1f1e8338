import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from scipy.special import softmax
from support import toys

from jaxgen import decode
from jaxgen.models._kernels import attention


def attend_and_expect(length, dtype):
    """Grouped-query attention with padding and a window, by the library and by its formula."""
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(2, 1, length, 4, 8)).astype(dtype).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, 2, 1, length, 8)).astype(dtype)
    at, visible = np.arange(length), np.arange(length) != np.array([[3], [5]])
    segment = attention.Segment(keys, values, at[None], visible[:, None])
    pattern = attention.Pattern(causal=True, window=9)
    ours = jax.jit(lambda *arguments: attention.attend(*arguments))(queries, at[None, None], [segment], pattern)

    keys, values = (array[:, :, 0].repeat(2, axis=1).astype(float) for array in (keys, values))
    seen = visible[:, None, None] & (at <= at[:, None]) & (at > at[:, None] - 9)
    weights = softmax(np.where(seen, np.einsum("bqhd,bhsd->bhqs", queries[:, 0], keys), -np.inf), axis=-1)
    return ours[:, 0], np.einsum("bhqs,bhsd->bqhd", weights, values)


@pytest.mark.parametrize("length", [16, 1024], ids=["whole", "in chunks"])
def test_attention_is_its_formula(length):
    np.testing.assert_allclose(*attend_and_expect(length, np.float32), atol=1e-5)


def test_the_fused_call_is_the_same_formula(monkeypatch):
    """On a GPU this is cuDNN's kernel. Elsewhere, JAX's own implementation takes the same arguments."""
    implementation, calls = attention._fused_implementation() or "xla", []
    monkeypatch.setattr(attention, "_fused_implementation", lambda: calls.append(1) or implementation)
    monkeypatch.setattr(attention, "_at_once", attention._fused)
    # Weights and results are rounded to the 8 bits of bfloat16, and values reach 4.
    np.testing.assert_allclose(*attend_and_expect(32, jnp.bfloat16), atol=2 * 4 / 2**8)
    assert calls


@pytest.fixture
def with_a_gpu(monkeypatch):
    """The host seems to have a GPU that cuDNN serves, so that programs can be lowered for one."""
    monkeypatch.setattr(attention, "_fused_implementation", lambda: "cudnn")
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda capability: True)
    monkeypatch.setattr(fused_attention_stablehlo, "is_cuda_compute_capability_equal", lambda capability: True)
    jax.clear_caches()  # Traces from before have no such kernel.
    yield
    jax.clear_caches()


def total(model, ids, mask):
    return decode.score(model, ids, attention_mask=mask).total_logprob.sum()


def test_half_precision_scoring_lowers_under_vmap_where_there_is_a_gpu(with_a_gpu):
    ids, function = np.ones((3, 2, 32), np.int32), jax.vmap(total, (None, 0, 0))
    traced = jax.jit(function).trace(toys.transformer(dtype="bfloat16", num_hidden_layers=1), ids, ids)
    for_gpu, for_cpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "cpu"))
    assert "cudnn" in for_gpu
    assert "cudnn" not in for_cpu


@pytest.mark.parametrize(("outer", "inner"), [(jax.grad, jax.grad), (jax.jacfwd, jax.grad), (jax.grad, jax.jacfwd)])
def test_second_derivatives_lower_where_there_is_a_gpu(with_a_gpu, outer, inner):
    model, ids = toys.transformer(dtype="bfloat16", num_hidden_layers=1), np.ones((2, 32), np.int32)

    def scaled(factor):
        return total(jax.tree.map(lambda weight: (weight * factor).astype(weight.dtype), model), ids, ids)

    assert "cudnn" in jax.jit(scaled).trace(1.0).lower(lowering_platforms=("cuda",)).as_text()
    curvature = jax.jit(outer(inner(scaled))).trace(1.0)
    assert "dot_general" in curvature.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("slots", [512, 514])
def test_skipping_empty_slots_changes_nothing(slots):
    """Rows that are full, empty and cut inside a block, after a start that they share; and their gradient."""
    rng, filled = np.random.default_rng(0), np.array([slots, 0, 130, 1])
    queries, at = rng.normal(size=(4, 1, 1, 4, 8)).astype(np.float32), np.arange(slots)[None]
    keys, values = rng.normal(size=(2, 4, 2, 1, slots, 8)).astype(np.float32)
    shared = attention.Segment(values[:1, ..., :5, :], keys[:1, ..., :5, :], at[:, :5] - 5, np.ones((1, 1, 5), bool))

    def run(queries, skips):
        own = attention.Segment(keys, values, at, np.ones((1, 1, slots), bool), filled if skips else None)
        return attention.attend(queries, filled[:, None, None] - 1, [shared, own], attention.Pattern(causal=True))

    for function in (run, jax.grad(lambda *arguments: jnp.square(run(*arguments)).sum())):
        ours, expected = (jax.jit(function, static_argnums=1)(queries, skips) for skips in (True, False))
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_cudnn_can_be_turned_off(monkeypatch):
    card = types.SimpleNamespace(device_kind="NVIDIA H100", compute_capability="9.0")
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.delenv("JAXGEN_CUDNN", raising=False)
    assert attention._fused_implementation() == "cudnn"
    monkeypatch.setenv("JAXGEN_CUDNN", "0")
    assert attention._fused_implementation() is None
    monkeypatch.setenv("JAXGEN_CUDNN", "off")
    with pytest.raises(ValueError, match="JAXGEN_CUDNN must be 0 or 1, got 'off'"):
        attention._fused_implementation()


def test_a_few_rows_of_grouped_beams():
    """These sizes crash XLA's CPU kernels if the blocks are merged with all their axes."""
    rng, at = np.random.default_rng(0), np.arange(512)[None]
    queries = rng.normal(size=(2, 3, 1, 9, 64)).astype(np.float32) / 8
    keys, values = rng.normal(size=(2, 2, 3, 1, 512, 64)).astype(np.float32)
    segment = attention.Segment(keys, values, at, np.ones((1, 1, 512), bool), np.array([301, 301]))
    arguments = queries, np.full((2, 3, 1), 300), [segment, segment.part(0, 8)], attention.Pattern(causal=True)
    np.testing.assert_allclose(jax.jit(attention.attend)(*arguments), jax.jit(attention.plain)(*arguments), atol=1e-5)


def test_few_queries_on_many_keys_are_the_formula():
    """A CPU puts the keys on the left of the product at these sizes."""
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(12, 1, 1, 9, 64)).astype(np.float32) / 8
    keys, values = rng.normal(size=(2, 12, 3, 1, 512, 64)).astype(np.float32)
    segment = attention.Segment(keys, values, np.arange(512)[None], np.ones((1, 1, 512), bool))
    attend = jax.jit(lambda x: attention.plain(x, np.full((12, 1, 1), 511), [segment], attention.Pattern(causal=True)))
    weights = softmax(queries.reshape(12, 3, 1, 3, 64) @ keys.mT, axis=-1)
    np.testing.assert_allclose(attend(queries), (weights @ values).reshape(queries.shape), atol=1e-5)
    assert "optimization_barrier" in attend.trace(queries).lower(lowering_platforms=("cpu",)).as_text()
