"""Models with random weights, for tests and for benchmarks with no network."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.transformer import Transformer


def random_model(
    config: Mapping[str, Any], *, seed: int = 0, scale: float = 0.02, dtype: DTypeLike = "float32"
) -> Transformer:
    """Normal weights with standard deviation `scale`, around 1 for the scale of a norm and around 0 otherwise."""
    rng = np.random.default_rng(seed)

    def draw(weight: Stored) -> jax.Array:
        is_scale = weight.columns is None and weight.parts[0][0].endswith(".weight")
        values = rng.standard_normal(weight.shape, np.float32) * np.float32(scale) + is_scale
        return jax.device_put(values.astype(jnp.dtype("float32" if weight.is_precise else dtype)))

    return jax.tree.map(draw, blueprint(config))
