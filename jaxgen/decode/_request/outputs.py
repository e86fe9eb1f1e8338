"""The optional outputs at each position: the likeliest tokens, whole distributions and hidden states."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen._core.arguments import whole_number
from jaxgen._core.logits import largest, log_normalizer
from jaxgen._core.pytree import PyTree, static
from jaxgen._core.types import Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model, require_layers
from jaxgen._protocols.visit import found_at, visits_for
from jaxgen.transforms._base import Transform


class Recording(PyTree):
    """Whether the caller asked for the likeliest tokens, and for whole distributions."""

    top_logprobs: int = static()
    return_logits: str | None = static()

    @classmethod
    def of(cls, top_logprobs: object, return_logits: object, vocab_size: int) -> Self:
        k = 0 if top_logprobs is None else whole_number("top_logprobs", top_logprobs, 0)
        if k > vocab_size:
            raise ValueError(f"top_logprobs must be at most the vocabulary's size, {vocab_size}; got {k}")
        if return_logits not in (None, "raw", "processed"):
            raise ValueError(f"return_logits must be 'raw', 'processed' or None, got {return_logits!r}")
        return cls(k, return_logits)

    def entries(self, raw: Float[Array, "*rows vocab"], processed: Float[Array, "*rows vocab"]) -> dict[str, Array]:
        """The outputs for some positions, under the names of the result's fields."""
        entries = {}
        if self.top_logprobs:
            top, entries["top_tokens"] = largest(raw, self.top_logprobs)
            entries["top_logprobs"] = top - log_normalizer(raw)
        if self.return_logits:
            entries["logits"] = raw if self.return_logits == "raw" else processed
        return entries

    def bytes_per_position(self, vocab_size: int) -> int:
        return 8 * self.top_logprobs + 4 * vocab_size * bool(self.return_logits)


States = dict[int, Array]
"""By the layer's number as it was asked for, which may count from the end."""


class Layers(PyTree):
    """The layers whose states a run returns, and those that its transforms read. With none, `__call__` is used."""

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
        return self._visit(model.call_sites, tokens, positions, mask, cache)

    def call_compiled(
        self, model: Model, tokens: Array, positions: Array, mask: Array, cache: Cache
    ) -> tuple[Tree, States, Cache]:
        """`call`, compiled. It may take over the memory of the cache."""
        if not self._all:
            hidden, cache = model.call_compiled(tokens, positions, mask, cache, hidden=True)
            return hidden, {}, cache
        return self._visit(model.call_sites_compiled, tokens, positions, mask, cache)

    @property
    def _all(self) -> tuple[int, ...]:
        return self.returned + self.watched

    def _visit(self, call: Callable[..., tuple[Tree, Cache]], *arguments: object) -> tuple[Tree, States, Cache]:
        # Each layer's state is the input of the block with that index, but for the last.
        blocks, indices = len(self.widths) - 1, {layer: layer % len(self.widths) for layer in self._all}
        visits = visits_for(blocks, {"input": indices.values()})
        hidden, cache = call(*arguments, visits)
        states = {layer: hidden if at == blocks else found_at(visits, "input", at) for layer, at in indices.items()}
        return hidden, {layer: state.astype(jnp.float32) for layer, state in states.items()}, cache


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
