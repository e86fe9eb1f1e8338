"""Routed experts against running every expert on every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys

from jaxgen.models._checkpoints.random import random_model
from jaxgen.models._layers.experts import _tiling

EXPERTS, CHOSEN = 8, 2


@pytest.fixture(scope="module")
def layer():
    config = toys.config("llama", model_type="mixtral", num_local_experts=EXPERTS, num_experts_per_tok=CHOSEN)
    return random_model(config, scale=0.25).decoder.blocks[0].feed_forward


def densely(layer, x):
    probabilities = jax.nn.softmax(layer.router.table.attend(x))
    weights = jnp.where(probabilities >= jnp.sort(probabilities)[:, -CHOSEN, None], probabilities, 0)
    results = jax.vmap(lambda expert: expert(x))(layer.experts)
    return jnp.einsum("re,erd->rd", weights / weights.sum(axis=1, keepdims=True), results)


@pytest.mark.parametrize("rows", [1, 5, 150])
def test_no_token_is_dropped_even_if_all_choose_alike(layer, rows):
    varied = np.random.default_rng(rows).standard_normal((rows, 32), np.float32)
    routed, dense = jax.jit(lambda x: layer(x)), jax.jit(lambda x: densely(layer, x))
    for x in (varied, varied[0] + varied / 1000):
        np.testing.assert_allclose(routed(x), dense(x), rtol=1e-4, atol=1e-4)


def test_the_gradient(layer):
    x = np.random.default_rng(0).standard_normal((40, 32), np.float32)

    def gradient(run):
        return jax.jit(jax.grad(lambda layer, x: jnp.sin(run(layer, x)).sum(), (0, 1)))(layer, x)

    toys.assert_same(gradient(lambda layer, x: layer(x)), gradient(densely), atol=1e-3)


@pytest.mark.parametrize("experts", [8, 128])
def test_one_token_runs_only_its_own_experts(experts):
    _, tokens, owners = jax.jit(_tiling, static_argnums=1)(np.array([[5, 2]]), experts)
    assert (tokens.shape, owners.tolist()) == ((2, 1), [2, 5])


def test_the_gradient_of_experts_that_are_split_between_devices(layer):
    x = np.random.default_rng(0).standard_normal((40, 32), np.float32)
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("expert",))
    gradient = jax.jit(jax.grad(lambda layer, x: jnp.sin(layer(x)).sum(), (0, 1)))
    split = jax.tree.map(
        lambda w: jax.device_put(w, jax.NamedSharding(mesh, jax.P(*["expert"] * (w.ndim == 3)))), layer
    )
    toys.assert_same(gradient(split, x), gradient(layer, x), atol=1e-3)
    traced = jax.jit(lambda layer, x: layer(x)).trace(split, x)
    assert "all-gather" not in traced.lower().compile().as_text()
    assert "manual_computation" in traced.lower(lowering_platforms=("tpu",)).as_text()
