"""`load_model`."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen._json import read_json
from jaxgen._model import Model
from jaxgen.models._blueprint import architecture_of, blueprint
from jaxgen.models._checkpoint import Checkpoint
from jaxgen.models._files import Files
from jaxgen.models._stored import Stored

_DTYPES = ("float32", "bfloat16", "float16")
_ALIGNMENT = 64


def load_model(name: str | os.PathLike[str], *, dtype: Any = "float32", revision: str | None = None) -> Model:
    """Loads a transformers checkpoint as a Flax NNX module, which is a pytree of its weights.

    Args:
        name: A name on the Hugging Face Hub, or a folder. Only the configs and the weights are downloaded.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`, for the weights and the cache. Sums, norms and
            log-probabilities are always float32.
        revision: A branch, tag or commit on the Hub.

    Raises:
        ValueError: The checkpoint cannot be found, its architecture is unknown, or a tensor is missing, has the wrong
            shape or is left over.
        ImportError: The checkpoint has only `pytorch_model.bin`, and PyTorch is not installed.
    """
    dtype = _checked_dtype(dtype)
    files = Files(name, revision)
    config = read_json(files.require("config.json"))
    generation_config = files.json("generation_config.json")
    blueprint(config, generation_config)  # A config that cannot be served should fail before the download.
    checkpoint = Checkpoint(files.weights(), *architecture_of(config))
    model = blueprint(config, generation_config, checkpoint.optional)
    checkpoint.verify(jax.tree.leaves(model))
    return jax.tree.map(lambda weight: _read(checkpoint, weight, dtype), model)


def _checked_dtype(dtype: Any) -> Any:
    for name in _DTYPES:
        if dtype is not None and dtype in (name, jnp.dtype(name).type, getattr(jnp, name)):
            return jnp.dtype(name)
    raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}; got {dtype!r}")


def _read(checkpoint: Checkpoint, weight: Stored, dtype: Any) -> jax.Array:
    array = _aligned(weight.shape, dtype)
    for start, block in checkpoint.blocks(weight, range(len(array))):
        array[start : start + len(block)] = block
    return jax.device_put(array, may_alias=True).block_until_ready()


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that JAX's CPU backend can adopt without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
