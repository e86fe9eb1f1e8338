"""Checks of single arguments, made on the host."""

import numbers
import os
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen._core.types import Tree


def is_traced(*trees: Tree) -> bool:
    """Whether any value is unknown here: the caller is inside `jit`, `vmap` or `grad`, or other hosts hold some."""
    return any(
        isinstance(leaf, jax.core.Tracer) or not (leaf.is_fully_addressable or leaf.is_fully_replicated)
        for leaf in jax.tree.leaves(trees)
        if isinstance(leaf, jax.Array)
    )


def numpy_for(*trees: Tree) -> Any:
    """NumPy where the values are known, since each small operation of JAX's would be compiled; else `jax.numpy`."""
    return jnp if is_traced(*trees) else np


def whole_number(name: str, value: Any, minimum: int) -> int:
    """Returns `value` as an int that is known before tracing."""
    if is_traced(value):
        raise TypeError(f"{name} sets a shape, so it must be a Python int; under jax.jit, make it a static argument")
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def at_least_one(name: str, value: object) -> int:
    return whole_number(name, value, 1)


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    """Returns one id or several as a tuple."""
    if hasattr(value, "tolist") and not is_traced(value):
        value = value.tolist()
    several = isinstance(value, Iterable) and not isinstance(value, str) and not is_traced(value)
    return tuple(whole_number(name, item, 0) for item in (value if several else [value]))


def check_in_vocabulary(name: str, ids: Any, vocab_size: int) -> None:
    """Raises for an id past the vocabulary, which JAX would clamp or drop without a word."""
    if not is_traced(ids) and np.size(ids) and np.max(np.asarray(ids)) >= vocab_size:
        raise ValueError(f"{name} holds the id {np.max(np.asarray(ids))}; the model's ids are 0 to {vocab_size - 1}")


def is_switched_on(variable: str) -> bool:
    """Reads a switch in the environment, which is on unless it is 0."""
    if (value := os.environ.get(variable) or "1") not in ("0", "1"):
        raise ValueError(f"{variable} must be 0 or 1, got {value!r}")
    return value == "1"
