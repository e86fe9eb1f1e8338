"""Tells whether two models are the very same, without keeping either's arrays in memory."""

import itertools
import threading
import weakref
import zlib
from collections.abc import Hashable
from typing import Any

import cachetools
import jax
import numpy as np

from jaxgen._core.flat import Flat

_seen: cachetools.LRUCache[Hashable, tuple[int, list[weakref.ref[jax.Array]]]] = cachetools.LRUCache(1024)
_numbers, _lock = itertools.count(), threading.Lock()


def stamp_of(model: Flat[Any]) -> int:
    """A number that only a model with the same structure and the same leaves gets too.

    A JAX array cannot change, so it counts by identity. Any other leaf can, so it counts by value.
    """
    key = model.outline, tuple(id(leaf) if isinstance(leaf, jax.Array) else _digest(leaf) for leaf in model.leaves)
    with _lock:
        found = _seen.get(key)
        if found is None or any(array() is None for array in found[1]):  # Another array may have taken a dead one's id.
            found = next(_numbers), [weakref.ref(leaf) for leaf in model.leaves if isinstance(leaf, jax.Array)]
            _seen[key] = found
    return found[0]


def _digest(leaf: Any) -> Hashable:
    array = np.ascontiguousarray(leaf)
    return zlib.crc32(array.view(np.uint8).data) if array.size > 16 else array.tobytes(), array.dtype
