"""How a model gets values that differ from row to row, and how it tells an engine what it adds to another model."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxgen._core.pytree import PyTree, take_rows
from jaxgen._core.types import Tree


class ByRow(PyTree):
    """Values for each row of a pass.

    Attributes:
        values: A pytree of arrays, with one entry on the first axis of each for every set of values.
        index: The entry of each prompt. Without it, prompt i has entry i.
    """

    values: Tree
    index: Int[Array, " prompts"] | None = None

    def of_rows(self, rows: int | None = None) -> Tree:
        """The values of each prompt; or of so many rows, where a prompt may have several side by side."""
        values = self.values if self.index is None else take_rows(self.values, self.index)
        return values if rows is None else jax.tree.map(lambda x: jnp.repeat(x, rows // len(x), axis=0), values)


class Change(NamedTuple):
    """What a model adds to the one that it was made from, in a form that lets each row of a pass have its own.

    Attributes:
        base: The model that it was made from.
        kind: Changes of one kind differ only in their arrays. It must not refer to `base`.
        arrays: Those arrays, by name.
        apply: From a model like `base`, and a `ByRow` of such dicts of arrays, to the model with each row changed.
        zero_is_nothing: Whether an array may be padded with zeros, and zeros alone leave the base as it is. The names
            and the shapes of the arrays are then no part of the kind.
    """

    base: Any
    kind: Hashable
    arrays: Mapping[Any, Any]
    apply: Callable[[Any, ByRow], Any]
    zero_is_nothing: bool = False
