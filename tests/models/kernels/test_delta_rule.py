"""The chunked gated delta rule against its definition, a token at a time in float64."""

import jax
import numpy as np
import pytest

from jaxgen.models._kernels.delta_rule import HeadInputs, delta_rule


def draw(new, spread=1.0, forgetting=0.1):
    rng = np.random.default_rng(new)
    keys = 1 + spread * rng.normal(size=(2, new, 8))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    rates, log_decays = rng.uniform(0.5, 1, (2, new, 1)), -forgetting * rng.uniform(size=(2, new, 1))
    return rng.normal(size=(2, 8, 4)), HeadInputs(
        rng.normal(size=(2, new, 8)), keys, rng.normal(size=(2, new, 4)), rates, log_decays
    )


def by_definition(state, tokens):
    outputs = []
    for at in range(tokens.keys.shape[1]):
        query, key, value, rate, log_decay = (field[:, at, None] for field in jax.tree.leaves(tokens))
        state = state * np.exp(log_decay)
        state = state + key.mT * rate * (value - key @ state)
        outputs.append(query @ state)
    return state, np.concatenate(outputs, axis=1)


@pytest.mark.parametrize("new", [1, 7, 150])
@pytest.mark.parametrize(
    "kind", [{}, {"spread": 1e-3, "forgetting": 0}, {"forgetting": 20}], ids=["usual", "repeated", "forgetful"]
)
def test_chunks_equal_the_recurrence(new, kind):
    arguments = draw(new, **kind)
    for ours, expected in zip(jax.jit(delta_rule)(*arguments), by_definition(*arguments), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-4)


def test_the_gradient_is_finite_where_the_state_is_forgotten_at_once():
    gradient = jax.jit(jax.grad(lambda given: delta_rule(*given)[1].sum()))(draw(70, forgetting=200))
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradient))
