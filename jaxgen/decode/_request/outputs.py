"""The optional outputs at each position: the likeliest tokens, whole distributions, hidden states and attention."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen._core.arguments import whole_number
from jaxgen._core.buckets import rung
from jaxgen._core.logits import largest, log_normalizer
from jaxgen._core.memory import require_memory
from jaxgen._core.pytree import PyTree, static
from jaxgen._core.types import Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.images import Fed
from jaxgen._protocols.model import Model, require_layers
from jaxgen._protocols.sites import Site, checked_site
from jaxgen._protocols.visit import found_at, visits_for
from jaxgen.decode._request.inputs import Inputs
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


_PATTERNS = {"pattern": "attention", "cross_pattern": "cross_attention"}
"""The field of a result for each site."""

KeyCounts: TypeAlias = tuple[tuple[str, int], ...]
"""Each field of a result that holds attention weights, with its number of keys."""


class States(PyTree):
    """What a pass has read inside the model.

    Attributes:
        hidden: By the layer's number as it was asked for, which may count from the end.
        attention: By the name of the result's field.
    """

    hidden: dict[int, Float[Array, "*rows width"]]
    attention: dict[str, Float[Array, "*rows layers heads keys"]]


class Layers(PyTree):
    """The layers whose states or attention a run returns, and those that its transforms read.

    With none, `__call__` is used.
    """

    returned: tuple[int, ...] = static(default=())
    watched: tuple[int, ...] = static(default=())
    widths: tuple[int, ...] = static(default=())
    patterns: tuple[Site, ...] = static(default=())
    keys: KeyCounts = static(default=())  # They depend on the prompts: see `with_keys`.

    @classmethod
    def of(cls, model: Model, return_hidden: object, return_attention: object, readers: Tree) -> Self:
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
        return cls(returned, tuple(sorted(watched)), widths, _checked_patterns(model, return_attention))

    def key_counts(self, inputs: Inputs, fed: int) -> KeyCounts:
        """How many keys the results attend to, if up to `fed` tokens are fed after the prompts."""

        def count(site: Site) -> int:
            is_cross = site.name == "cross_pattern"
            return site.shapes[0][-1] or inputs.key_count(of_source=is_cross) + (0 if is_cross else max(fed, 0))

        return tuple((_PATTERNS[site.name], count(site)) for site in self.patterns)

    def with_keys(self, counts: KeyCounts) -> Self:
        """With room for so many keys. They are rounded up, so that nearby lengths share their programs."""
        return self.replace(keys=tuple((name, rung(count, 32)) for name, count in counts))

    @property
    def returns_any(self) -> bool:
        return bool(self.returned or self.patterns)

    def require_room(self, positions: int, counts: KeyCounts, copies: int) -> None:
        """Refuses results at so many positions, if that many copies of them cannot fit."""
        weights = sum(math.prod(self._shape(site, counts)) for site in self.patterns)
        floats = {"return_hidden": sum(self.widths[layer] for layer in self.returned), "return_attention": weights}
        if size := 4 * positions * sum(floats.values()):
            names = " and ".join(name for name, count in floats.items() if count)
            require_memory(copies * size, f"{names}, with {size / 2**30:,.1f} GiB to return,")

    def shapes(self, *rows: int) -> States:
        def floats(*shape: int) -> Any:
            return jax.ShapeDtypeStruct((*rows, *shape), jnp.float32)

        attention = {_PATTERNS[site.name]: floats(*self._shape(site, self.keys)) for site in self.patterns}
        return States({layer: floats(self.widths[layer]) for layer in self._all}, attention)

    def entries(self, states: States) -> dict[str, Array]:
        """The outputs for some positions, under the names of the result's fields."""
        if not self.returned:
            return states.attention
        return {"hidden": jnp.stack([states.hidden[layer] for layer in self.returned], axis=-2), **states.attention}

    def call(
        self, model: Model, tokens: Fed, positions: Array, mask: Array, cache: Cache
    ) -> tuple[Tree, States, Cache]:
        """Calls the model, and returns what `logits` takes, the states and the cache."""
        if not (self._all or self.patterns):
            hidden, cache = model(tokens, positions, mask, cache)
            return hidden, States({}, {}), cache
        return self._visit(model.call_sites, tokens, positions, mask, cache)

    def call_compiled(
        self, model: Model, tokens: Fed, positions: Array, mask: Array, cache: Cache
    ) -> tuple[Tree, States, Cache]:
        """`call`, compiled. It may take over the memory of the cache."""
        if not (self._all or self.patterns):
            hidden, cache = model.call_compiled(tokens, positions, mask, cache, hidden=True)
            return hidden, States({}, {}), cache
        return self._visit(model.call_sites_compiled, tokens, positions, mask, cache)

    @property
    def _all(self) -> tuple[int, ...]:
        return self.returned + self.watched

    @staticmethod
    def _shape(site: Site, counts: KeyCounts) -> tuple[int, int, int]:
        return len(site.layers), site.shapes[0][0] or 0, dict(counts)[_PATTERNS[site.name]]

    def _visit(self, call: Callable[..., tuple[Tree, Cache]], *arguments: object) -> tuple[Tree, States, Cache]:
        blocks = self.patterns[0].blocks if self.patterns else len(self.widths) - 1
        # Each layer's state is the input of the block with that index, but for the last.
        indices = {layer: layer % len(self.widths) for layer in self._all}
        reads = {"input": tuple(indices.values())} | {site.name: site.layers for site in self.patterns}
        visits = visits_for(blocks, reads, {site.name: self._shape(site, self.keys)[-1] for site in self.patterns})
        hidden, cache = call(*arguments, visits)
        states = {layer: hidden if at == blocks else found_at(visits, "input", at) for layer, at in indices.items()}
        attention = {
            _PATTERNS[site.name]: jnp.stack([found_at(visits, site.name, layer) for layer in site.layers], axis=-3)
            for site in self.patterns
        }
        return hidden, jax.tree.map(lambda value: value.astype(jnp.float32), States(states, attention)), cache


def _checked_patterns(model: Model, asked: object) -> tuple[Site, ...]:
    if asked is None or asked is False or (isinstance(asked, Sized) and not isinstance(asked, str) and not len(asked)):
        return ()
    names = _PATTERNS if model.is_encoder_decoder else ["pattern"]
    sites = tuple(checked_site(model, "return_attention", name, None if asked is True else asked) for name in names)
    for site in sites:
        site.stacked_shape("return_attention")
    return sites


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
