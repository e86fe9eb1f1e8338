"""Frozen dataclasses that are pytrees, and row-wise operations on pytrees."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Self, TypeAlias, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.types import Tensor, Tree

T = TypeVar("T")


Converter: TypeAlias = Callable[[str, Any], object]
"""From a field's name and the value that was given to the value that is kept. It raises on a bad one."""


def static(*, default: object = dataclasses.MISSING, kw_only: bool = False, convert: Converter | None = None) -> Any:
    """Declares a field that is part of the tree's structure: it is hashed, and a new value recompiles."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True, "convert": convert})


def converted(convert: Converter, *, default: object = dataclasses.MISSING) -> Any:
    """Declares a traced field that the constructor checks."""
    return dataclasses.field(default=default, metadata={"convert": convert})


def _convert_first(cls: Any) -> None:
    """Makes the constructor run the converters of a class's fields before its `__post_init__`."""
    declared = {name: field for name, field in vars(cls).items() if isinstance(field, dataclasses.Field)}
    if "__post_init__" in vars(cls):
        cls._after_converters = cls.__post_init__
    if not (converters := {name: f.metadata["convert"] for name, f in declared.items() if f.metadata.get("convert")}):
        return
    cls._converters = {**cls._converters, **converters}
    then = getattr(cls, "__post_init__", lambda self: None)

    def post_init(self: object) -> None:
        for name, convert in converters.items():
            object.__setattr__(self, name, convert(name, getattr(self, name)))
        then(self)

    cls.__post_init__ = post_init


def _getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    """Gets these attributes as a tuple. Every step flattens dozens of trees, and `attrgetter` runs no Python."""
    return operator.attrgetter(*names) if len(names) > 1 else lambda tree: tuple([getattr(tree, n) for n in names])


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, converted, dataclasses.field))
class PyTree:
    """Makes each subclass a frozen dataclass whose fields are pytree children, unless they are `static`."""

    # Not annotated, which would make them fields.
    _converters = cast(Mapping[str, Converter], MappingProxyType({}))
    _after_converters = cast(Any, None)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _convert_first(cls)
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]

        children_of, structure_of, names = _getter(traced), _getter(fixed), fixed + traced

        def flatten(tree: Tree) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
            return children_of(tree), structure_of(tree)

        def flatten_with_keys(tree: Tree) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(tree)
            return list(zip(map(jax.tree_util.GetAttrKey, traced), children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Any:
            # JAX rebuilds trees around tracers and placeholders, which must not meet the checks in __post_init__.
            tree = object.__new__(cls)
            vars(tree).update(zip(names, (*structure, *children), strict=True))
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with the given fields changed. They are converted and checked as by the constructor."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        for name in changes.keys() & self._converters.keys():
            vars(changed)[name] = self._converters[name](name, changes[name])
        if self._after_converters is not None and not is_traced(changed):
            # The other arguments of the constructor have been through `__post_init__`, and must not change twice.
            fields = dataclasses.fields(cast(Any, self))
            same = {field.name: vars(self)[field.name] for field in fields if field.init and field.name not in changes}
            changed._after_converters()
            vars(changed).update(same)
        return changed


def expand_to(array: Tensor, rank: int) -> Any:
    """Appends axes of size one, so that `array` broadcasts along the leading axes of an array of that rank."""
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def first(count: Tensor, width: int) -> Any:
    """The mask of each row's first `count` slots. It is a NumPy array if `count` is one."""
    return count[..., None] > (np if isinstance(count, np.ndarray) else jnp).arange(width)


def take_rows(tree: T, rows: Int[Tensor, "..."]) -> T:
    """Gathers along the first axis of every leaf."""
    return jax.tree.map(lambda leaf: jnp.take(leaf, rows, axis=0, mode="clip"), tree)


def pad_rows(tree: T, rows: int) -> T:
    """Appends rows of zeros to every leaf, up to so many."""

    def padded(leaf: Tensor) -> Tensor:
        widths = [(0, rows - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)
        return leaf if len(leaf) == rows else numpy_for(leaf).pad(leaf, widths)

    return jax.tree.map(padded, tree)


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
