"""Pytrees that are flattened once for many calls. Flattening runs Python for each layer, too slow for each token."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import jax

from jaxgen._core.types import Tree

T = TypeVar("T")


class Part:
    """Marks a class of pytrees that a `Snapshot` flattens one by one, so that a program may be given one alone."""

    __slots__ = ()


class Outline:
    """A pytree's structure, with its leaves' shapes and dtypes. It is hashed once, since a model's is long.

    Args:
        kinds: For each leaf of the structure: its shape and dtype, or the outline of the part that it stands for.
    """

    __slots__ = ("_hash", "_kinds", "_structure")

    def __init__(self, structure: Any, kinds: tuple[Any, ...]) -> None:
        self._structure, self._kinds, self._hash = structure, kinds, hash((structure, kinds))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outline) and self._kinds == other._kinds and self._structure == other._structure

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        each = iter(leaves)
        children = [kind.unflatten(each) if isinstance(kind, Outline) else next(each) for kind in self._kinds]
        return self._structure.unflatten(children)


class Flat(Generic[T]):
    """A pytree as its leaves and its outline. A `Program` that is given one passes the tree to its function."""

    __slots__ = ("leaves", "outline")

    def __init__(self, outline: Outline, leaves: Iterable[Any]) -> None:
        self.outline, self.leaves = outline, leaves if isinstance(leaves, list) else list(leaves)

    @property
    def tree(self) -> T:
        return self.outline.unflatten(self.leaves)


jax.tree_util.register_pytree_node(Flat, lambda flat: (flat.leaves, flat.outline), Flat)


def flattened(tree: T | Flat[T]) -> Flat[T]:
    if isinstance(tree, Flat):
        return tree
    if isinstance(tree, Part):
        snapshot = _IN_USE.get()
        return (snapshot and snapshot.parts.get(id(tree), (None, None))[1]) or _by_parts(tree, {})
    leaves, structure = jax.tree_util.tree_flatten(tree)
    return Flat(Outline(structure, tuple(map(_kind, leaves))), leaves)


def kept_flat(tree: T | Flat[T]) -> Flat[Any]:
    """`flattened`, for a tree that goes from one call of a program to the next. Its outline is found by identity."""
    if isinstance(tree, Flat):
        return tree
    flat = flattened(tree)
    return Flat(_first_seen(flat.outline), flat.leaves)


def tree_of(held: T | Flat[T]) -> T:
    return held.tree if isinstance(held, Flat) else held


def one_weight(model: Tree) -> list[Any]:
    """A list of one leaf, or of none. That is enough to tell which devices a model is on."""
    return flattened(model).leaves[:1]


class Snapshot(Generic[T]):
    """A model, flattened. Nobody may change its `tree` while it is in use, so one that outlives a call needs a copy."""

    def __init__(self, tree: T) -> None:
        self.tree, self.parts = tree, dict[int, tuple[Any, Flat[Any]]]()  # A part is held, so that its id is its own.
        self.flat = _by_parts(tree, self.parts)
        self.leaves = self.flat.leaves

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """In this block, `flattened` has the tree and its parts at hand."""
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)


_IN_USE: contextvars.ContextVar[Snapshot[Any] | None] = contextvars.ContextVar("snapshot", default=None)


def _by_parts(tree: Any, parts: dict[int, tuple[Any, Flat[Any]]]) -> Flat[Any]:
    def is_part(node: object) -> bool:
        return isinstance(node, Part) and node is not tree

    children, structure = jax.tree_util.tree_flatten(tree, is_part)
    inner = [_by_parts(child, parts) if is_part(child) else None for child in children]
    kinds = tuple(_kind(child) if flat is None else flat.outline for child, flat in zip(children, inner, strict=True))
    leaves = ([child] if flat is None else flat.leaves for child, flat in zip(children, inner, strict=True))
    parts[id(tree)] = tree, Flat(_first_seen(Outline(structure, kinds)), itertools.chain.from_iterable(leaves))
    return parts[id(tree)][1]


def _kind(leaf: Any) -> tuple[Any, Any]:
    try:
        return leaf.shape, leaf.dtype
    except AttributeError:
        return (), type(leaf)


@functools.lru_cache(maxsize=256)
def _first_seen(outline: Outline) -> Outline:
    """One object for equal outlines, which are then compared by identity."""
    return outline
