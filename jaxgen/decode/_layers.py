"""The hidden states that a run needs: those that it returns, and those that its transforms read."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxgen._arguments import whole_number
from jaxgen._cache import Cache
from jaxgen._model import UNCHANGED, Model, require_layers
from jaxgen._pytree import PyTree, static
from jaxgen._types import Tree
from jaxgen.transforms._base import Transform

States = dict[int, Array]
"""By the layer's number as it was asked for, which may count from the end."""


class Layers(PyTree):
    """Which layers those are. With none, the model is called as if it offered none."""

    returned: tuple[int, ...] = static(default=())
    watched: tuple[int, ...] = static(default=())
    widths: tuple[int, ...] = static(default=())

    @classmethod
    def of(cls, model: Model, return_hidden: object, readers: Tree) -> Self:
        """`readers` is a pytree that holds the run's transforms."""
        watched: set[int] = set()
        for transform in _transforms_in(readers):
            name = f"{type(transform).__name__}.hidden_layers"
            if _is_traced_field(transform):
                raise TypeError(f"{name} sets a shape: declare it with jax.tree.static(), or as a class attribute")
            watched.update(_checked(model, name, transform.hidden_layers))
        if return_hidden is True:
            return_hidden = range(len(require_layers(model, "return_hidden")))
        is_off = return_hidden is None or return_hidden is False
        returned = _checked(model, "return_hidden", () if is_off else return_hidden)
        widths = require_layers(model, "return_hidden") if returned or watched else ()
        return cls(returned, tuple(sorted(watched)), widths)

    @property
    def bytes_per_position(self) -> int:
        return sum(4 * self.widths[layer] for layer in self.returned)

    def shapes(self, *rows: int) -> States:
        return {layer: jax.ShapeDtypeStruct((*rows, self.widths[layer]), jnp.float32) for layer in self._all}  # type: ignore[misc]

    def entries(self, states: States) -> dict[str, Array]:
        """The output for some positions, under the name of the result's field."""
        return {"hidden": jnp.stack([states[layer] for layer in self.returned], axis=-2)} if self.returned else {}

    def call(
        self, model: Model, tokens: Array, positions: Array, mask: Array, cache: Cache
    ) -> tuple[Tree, States, Cache]:
        """Calls the model, and returns what `logits` takes, the states and the cache."""
        if not self._all:
            hidden, cache = model(tokens, positions, mask, cache)
            return hidden, {}, cache
        states, cache = model.call_layers(tokens, positions, mask, cache, UNCHANGED)
        if (got := tuple(state.shape[-1] for state in states)) != self.widths:
            raise ValueError(f"call_layers returned states of widths {got}, and hidden_state_widths is {self.widths}")
        return states[-1], self._picked(states), cache

    def read(
        self, model: Model, tokens: Array, positions: Array, mask: Array, cache: Cache
    ) -> tuple[Tree, States, Cache]:
        """`call`, compiled. It uses up the cache."""
        if not self._all:
            hidden, cache = model._read(tokens, positions, mask, cache, hidden=True)
            return hidden, {}, cache
        states, cache = model._read_layers(tokens, positions, mask, cache, UNCHANGED, layers=(*self._all, -1))
        return states[-1], self._picked(states), cache

    @property
    def _all(self) -> tuple[int, ...]:
        return self.returned + self.watched

    def _picked(self, states: Tree) -> States:
        return {layer: states[layer].astype(jnp.float32) for layer in self._all}


def _transforms_in(tree: Tree) -> Iterator[Transform]:
    def is_inner(node: object) -> bool:
        return isinstance(node, Transform) and node is not tree

    for transform in filter(is_inner, jax.tree.leaves(tree, is_leaf=is_inner)):
        yield transform
        yield from _transforms_in(transform)


def _is_traced_field(transform: Any) -> bool:
    return any(f.name == "hidden_layers" and not f.metadata.get("static") for f in dataclasses.fields(transform))


def _checked(model: Model, name: str, layers: object) -> tuple[int, ...]:
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise TypeError(f"{name} must be a list of layers, got {layers!r}")
    if not (numbers := tuple(whole_number(f"each of {name}", layer, -(2**31)) for layer in layers)):
        return ()
    count = len(widths := require_layers(model, name))
    if missing := [layer for layer in numbers if not -count <= layer < count]:
        raise ValueError(f"{name} asks for layer {missing[0]}; the model's are 0 (the embeddings) to {count - 1}")
    if len(sizes := {widths[layer] for layer in numbers}) > 1:
        raise ValueError(f"{name} must be layers of one width, got widths {sorted(sizes)}; list some of them")
    return numbers
