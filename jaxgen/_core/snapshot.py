"""Flattens a model once for many calls. For an NNX module that runs Python for each layer, too slow for each token."""

import contextlib
import contextvars
import functools
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import jax

from jaxgen._core.types import Tree

T = TypeVar("T")


Flat: TypeAlias = tuple[list[Any], Any, Hashable]
"""A pytree's leaves, its structure, and its signature: that structure with the leaves' shapes and dtypes."""


class _Signature:
    """It is hashed once, since a model's is long."""

    def __init__(self, parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Signature) and self._parts == other._parts


class Snapshot(Generic[T]):
    """A copy of a pytree that shares its arrays. A later change to the original in place does not reach it.

    Attributes:
        tree: The copy, which nobody may change.
    """

    def __init__(self, tree: T) -> None:
        self.leaves, structure = jax.tree.flatten(tree)
        self.tree: T = jax.tree.unflatten(structure, self.leaves)
        self._parts: dict[int, Any] = {}  # They are held, so that no other object can take one's id.
        self._flat: dict[int, Flat] = {}
        jax.tree.leaves(self.tree, is_leaf=lambda part: self._parts.setdefault(id(part), part) is None)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """In this block, `flattened` remembers its result for the tree and for each of its parts."""
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)


_IN_USE: contextvars.ContextVar[Snapshot[Any] | None] = contextvars.ContextVar("snapshot", default=None)


def flattened(tree: Tree) -> Flat:
    snapshot, part = _IN_USE.get(), id(tree)
    if snapshot is not None and part in snapshot._flat:
        return snapshot._flat[part]
    leaves, structure = jax.tree_util.tree_flatten(tree)
    signature: Hashable = structure, *[(getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves]
    if len(leaves) > 1:  # For a lone array, Python hashes and compares the plain tuple sooner.
        signature = _Signature(signature)
    if snapshot is not None and part in snapshot._parts:
        snapshot._flat[part] = leaves, structure, (signature := _first_seen(signature))
    return leaves, structure, signature


def one_weight(model: Tree) -> list[Any]:
    """A list of one leaf, or of none. That is enough to tell which devices a model is on."""
    return flattened(model)[0][:1]


@functools.lru_cache(maxsize=256)
def _first_seen(signature: Hashable) -> Hashable:
    """One object for equal signatures, which are then compared by identity."""
    return signature
