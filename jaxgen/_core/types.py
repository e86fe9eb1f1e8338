"""Names for the kinds of value that cross the package."""

from typing import Any, TypeAlias

import jax
import numpy as np

Tensor: TypeAlias = jax.Array | np.ndarray
"""An array on a device or, where its values are known, on the host."""

Tree: TypeAlias = Any
"""A pytree of arrays whose structure is its owner's business: a state, a source, or a model's hidden states."""

OwnCache: TypeAlias = Any
"""The subclass of `Cache` that a model's own `init_cache` makes, so that an override can name it."""
