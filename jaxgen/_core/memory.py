"""Refuses a request that cannot fit, before anything is allocated."""

import contextlib
import functools
import math
import os
from pathlib import Path

import jax

from jaxgen._core.types import Tree


def size_of(tree: Tree) -> int:
    """The bytes in a pytree of arrays, which may be abstract."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))


def require_memory(size: int, request: str) -> None:
    if size > device_memory():
        needed, present = (f"{amount / 2**30:,.1f} GiB" for amount in (size, device_memory()))
        raise ValueError(f"{request} would need at least {needed} of memory, and there is {present}")


@functools.cache
def device_memory(devices: int | None = None) -> float:
    """The memory of so many devices together, by default all. It is an upper bound on what can be allocated."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit * (devices or jax.device_count())
    capacity = math.inf
    with contextlib.suppress(AttributeError, ValueError, OSError):
        capacity = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(ValueError, OSError):
        capacity = min(capacity, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return capacity * -(-(devices or jax.device_count()) // jax.local_device_count())
