import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from jaxgen.models import _attend


def attend_and_expect(length, dtype):
    """Grouped-query attention with padding and a window, by the library and by its formula."""
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(2, 1, length, 4, 8)).astype(dtype).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, 2, 1, length, 8)).astype(dtype)
    at, visible = np.arange(length), np.arange(length) != np.array([[3], [5]])
    segment = _attend.Segment(keys, values, at[None], visible[:, None])
    pattern = _attend.Pattern(causal=True, window=9)
    ours = jax.jit(lambda *arguments: _attend.attend(*arguments))(queries, at[None, None], [segment], pattern)

    keys, values = (array[:, :, 0].repeat(2, axis=1).astype(float) for array in (keys, values))
    seen = visible[:, None, None] & (at <= at[:, None]) & (at > at[:, None] - 9)
    weights = softmax(np.where(seen, np.einsum("bqhd,bhsd->bhqs", queries[:, 0], keys), -np.inf), axis=-1)
    return ours[:, 0], np.einsum("bhqs,bhsd->bqhd", weights, values)


@pytest.mark.parametrize("length", [16, 1024], ids=["whole", "in chunks"])
def test_attention_is_its_formula(length):
    np.testing.assert_allclose(*attend_and_expect(length, np.float32), atol=1e-5)


def test_the_fused_call_is_the_same_formula(monkeypatch):
    """On a GPU this is cuDNN's kernel. Elsewhere, JAX's own implementation takes the same arguments."""
    implementation, calls = _attend._fused_implementation() or "xla", []
    monkeypatch.setattr(_attend, "_fused_implementation", lambda: calls.append(1) or implementation)
    # Weights and results are rounded to the 8 bits of bfloat16, and values reach 4.
    np.testing.assert_allclose(*attend_and_expect(32, jnp.bfloat16), atol=2 * 4 / 2**8)
    assert calls
