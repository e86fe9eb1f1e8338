"""Frozen dataclasses that are pytrees, and row-wise operations on pytrees."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

T = TypeVar("T")


def static(*, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """Declares a field that is part of the tree's structure: it is hashed, and a new value recompiles."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
class PyTree:
    """Makes each subclass a frozen dataclass whose fields are pytree children, unless they are `static`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]

        def flatten(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(tree, name) for name in traced], tuple(getattr(tree, name) for name in fixed)

        def flatten_with_keys(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(tree)
            return list(zip(map(jax.tree_util.GetAttrKey, traced), children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Any:
            # JAX rebuilds trees around tracers and placeholders, which must not meet the checks in __post_init__.
            tree = object.__new__(cls)
            vars(tree).update(zip(fixed + traced, (*structure, *children), strict=True))
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with the given fields changed."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


class Flattened(PyTree):
    """A pytree taken apart once. Flattening an NNX module runs Python for every layer, too slow for every token."""

    leaves: list[Any]
    structure: Any = static()

    @classmethod
    def of(cls, tree: Any) -> "Flattened":
        return cls(*jax.tree.flatten(tree))

    def rebuild(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)


def expand_to(array: Any, rank: int) -> Any:
    """Appends axes of size one, so that `array` broadcasts along the leading axes of an array of that rank."""
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def first(count: Any, width: int) -> Any:
    """The mask of each row's first `count` slots. It is a NumPy array if `count` is one."""
    return count[..., None] > (np if isinstance(count, np.ndarray) else jnp).arange(width)


def where_rows(condition: Bool[Array, "..."], chosen: T, other: T) -> T:
    """Picks between two pytrees along the leading axes of their leaves."""
    return jax.tree.map(lambda a, b: jnp.where(expand_to(condition, a.ndim), a, b), chosen, other)


def take_hypotheses(tree: T, indices: Int[Array, "batch k"]) -> T:
    """Gathers along the second axis of leaves shaped `[batch, n, ...]`."""
    return jax.tree.map(lambda leaf: jax.vmap(lambda rows, wanted: rows[wanted])(leaf, indices), tree)


def place_rows(tree: T, row: Int[Array, ""] | int, other: T) -> T:
    """Overwrites the rows from `row` on with those of `other`, padded with zeros where its other axes are shorter."""

    def place(leaf: Array, rows: Array) -> Array:
        if rows.shape[1:] != leaf.shape[1:]:
            rows = jnp.pad(rows, [(0, 0), *((0, a - b) for a, b in zip(leaf.shape[1:], rows.shape[1:], strict=True))])
        return jax.lax.dynamic_update_slice_in_dim(leaf, rows, row, axis=0)

    return jax.tree.map(place, tree, other)
