"""Random keys: checked on the host, and made into one key for each prompt."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.arguments import numpy_for
from jaxgen.strategies._base import Strategy


def checked_keys(key: Any, batch: int | None, strategy: Strategy) -> Any:
    """The data of one key or of `batch` keys, on the host if it is known."""
    if key is None:
        if strategy.samples:
            raise ValueError(f"{type(strategy).__name__} draws random numbers: pass key=jax.random.key(seed)")
        return None
    if isinstance(key, list | tuple) and key and all(hasattr(one, "dtype") for one in key):
        data = numpy_for(key).stack([_key_data(one) for one in key])
    else:
        data = _key_data(key)
    if data.shape[:-1] not in ((), (batch,)):
        each = "" if batch is None else f", or {batch} for {batch} prompts"
        raise ValueError(f"key must be one key{each}; got shape {data.shape[:-1]}")
    return data


def _key_data(key: Array) -> Any:
    if hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    elif not (hasattr(key, "dtype") and key.dtype == np.uint32 and key.shape[-1:] in ((2,), (4,))):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0); got {key!r}")
    return numpy_for(key).asarray(key)


def keys_per_prompt(data: Array, batch: int) -> Array:
    """From the data of one key, or of one for each prompt."""
    if data.ndim == 2:
        return jax.vmap(_threefry)(data)
    return jax.vmap(functools.partial(jax.random.fold_in, _threefry(data)))(jnp.arange(batch))


def _threefry(data: Array) -> Array:
    """Other generators draw different numbers under `vmap`, which would tie a row's draws to its neighbours."""
    return functools.reduce(jax.random.fold_in, data[2:], jax.random.wrap_key_data(data[:2], impl="threefry2x32"))
