"""Runs the model's pass for a batch whose shapes keep changing, without compiling the whole model for each."""

import collections
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxgen._core.mesh import spans_hosts
from jaxgen._core.programs import Program
from jaxgen._core.pytree import Flattened
from jaxgen._core.types import Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.guidance import Paired
from jaxgen.decode._decoding.prediction import Feed, Prediction, predict, run_pass
from jaxgen.decode._engine.pages import merge, split
from jaxgen.decode._prefilling.feed import logits_of, positions_from
from jaxgen.decode._request.outputs import Layers
from jaxgen.decode._request.prefix import Maker

_STEPS_BY_BLOCK = 400
"""A pass that calls one compiled block for each layer compiles six times as fast as a whole one, and runs a fifth
slower. After so many steps in one shape, that has cost as much as the compilation, and the whole pass takes over.
"""

_SHALLOW = 48
"""A model of up to so many arrays compiles as fast whole as by blocks."""

_steps: collections.Counter[Hashable] = collections.Counter()


class Weights:
    """A model as it is at one moment. A later change to it in place, as NNX makes, does not reach this copy."""

    def __init__(self, model: Model) -> None:
        leaves, structure = jax.tree.flatten(model)
        leaves = [jax.device_put(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        self.flat = Flattened(leaves, structure)
        self.model: Model = self.flat.rebuild()
        self.maker = Maker.of(self.model)

    @property
    def layout(self) -> Hashable:
        """Weights with the same one run on the same compiled programs."""
        return self.flat.structure, tuple((x.shape, x.dtype) for x in map(jax.typeof, self.flat.leaves))

    def run(
        self, layers: Layers, feed: Feed, rest: Cache, pool: list[Any] | None, table: np.ndarray | None
    ) -> tuple[Cache, list[Any] | None, Prediction]:
        """One pass. It takes over the memory of the cache: `rest`, and with pages the `pool` too."""
        if not self._is_whole(feed, rest, pool):
            cache = rest if pool is None else merge(rest, [pages.with_table(table) for pages in pool])
            positions = positions_from(self.model, feed.start, feed.mask)
            tokens, positions, mask = jax.device_put((feed.tokens, positions, feed.mask))
            hidden, states, cache = layers.call_compiled(self.model, tokens, positions, mask, cache)
            seen = Prediction(_logits(self.flat, hidden), states)
            return (cache, None, seen) if pool is None else (*_without_table(cache, rest), seen)
        if pool is None:
            rest, seen = run_pass(self.flat, layers, feed, rest)
            return rest, None, seen
        (rest, pool), seen = run_paged_pass(self.flat, layers, feed, (rest, pool), table)
        return rest, pool, seen

    def _is_whole(self, feed: Feed, rest: Cache, pool: list[Any] | None) -> bool:
        # Several hosts must run the same programs, whatever else each has counted.
        if len(self.flat.leaves) <= _SHALLOW or isinstance(rest, Paired) or spans_hosts(self.flat.leaves[:1]):
            return True
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves((rest, pool and pool[0])))
        if len(_steps) > 1000:
            _steps.clear()
        _steps[key := (self.maker, feed.tokens.shape, shapes)] += 1
        return _steps[key] > _STEPS_BY_BLOCK


def _without_table(cache: Cache, like: Cache) -> tuple[Cache, list[Any]]:
    rest, pool = split(cache, like)
    return rest, [pages.with_table(None) for pages in pool]


def paged_pass(
    model: Flattened, layers: Layers, feed: Feed, cache: tuple[Cache, list[Any]], table: Array
) -> tuple[tuple[Cache, list[Any]], Prediction]:
    rest, pool = cache
    whole, seen = predict(model.rebuild(), layers, feed, merge(rest, [pages.with_table(table) for pages in pool]))
    return _without_table(whole, rest), seen


run_paged_pass = Program(paged_pass, donate=3)


@Program
def _logits(model: Flattened, hidden: Tree) -> Array:
    return logits_of(model.rebuild(), hidden)
