"""Runs the model's pass for a batch whose shapes keep changing, without compiling the whole model for each."""

import collections
import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxgen._core.mesh import spans_hosts
from jaxgen._core.programs import Program
from jaxgen._core.snapshot import Snapshot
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


@functools.lru_cache(maxsize=16)
def _history(maker: Maker) -> tuple[collections.Counter[Hashable], dict[str, set[int]]]:
    """What this process has run for models of these shapes: the steps in each shape, and the numbers of rows."""
    return collections.Counter(), collections.defaultdict(set)


class Weights(Snapshot[Model]):
    """A model as it is at one moment. NumPy arrays among its leaves are copied, since they could change."""

    def __init__(self, model: Model) -> None:
        super().__init__(jax.tree.map(lambda x: jax.device_put(x.copy()) if isinstance(x, np.ndarray) else x, model))
        self.model, self.maker = self.tree, Maker.of(self.tree)
        # Several hosts must run the same programs, whatever else each has run.
        self._spans_hosts = spans_hosts(self.leaves)
        self._steps, self.compiled_sizes = (_history.__wrapped__ if self._spans_hosts else _history)(self.maker)

    @property
    def layout(self) -> Hashable:
        """Weights with the same one run on the same compiled programs."""
        return jax.tree.structure(self.model), tuple((x.shape, x.dtype) for x in map(jax.typeof, self.leaves))

    def run(
        self, layers: Layers, feed: Feed, rest: Cache, pool: list[Any] | None, table: np.ndarray | None
    ) -> tuple[Cache, list[Any] | None, Prediction]:
        """One pass. It takes over the memory of the cache: `rest`, and with pages the `pool` too."""
        if not self._is_whole(feed, rest, pool):
            cache = rest if pool is None else merge(rest, [pages.with_table(table) for pages in pool])
            positions = positions_from(self.model, feed.start, feed.mask)
            tokens, positions, mask = jax.device_put((feed.tokens, positions, feed.mask))
            hidden, states, cache = layers.call_compiled(self.model, tokens, positions, mask, cache)
            seen = Prediction(_logits(self.model, hidden), states)
            return (cache, None, seen) if pool is None else (*_without_table(cache, rest), seen)
        if pool is None:
            rest, seen = run_pass(self.model, layers, feed, rest)
            return rest, None, seen
        (rest, pool), seen = run_paged_pass(self.model, layers, feed, (rest, pool), table)
        return rest, pool, seen

    def _is_whole(self, feed: Feed, rest: Cache, pool: list[Any] | None) -> bool:
        if len(self.leaves) <= _SHALLOW or isinstance(rest, Paired) or self._spans_hosts:
            return True
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves((rest, pool and pool[0])))
        self._steps[key := (feed.tokens.shape, shapes)] += 1
        return self._steps[key] > _STEPS_BY_BLOCK


def _without_table(cache: Cache, like: Cache) -> tuple[Cache, list[Any]]:
    rest, pool = split(cache, like)
    return rest, [pages.with_table(None) for pages in pool]


def paged_pass(
    model: Model, layers: Layers, feed: Feed, cache: tuple[Cache, list[Any]], table: Array
) -> tuple[tuple[Cache, list[Any]], Prediction]:
    rest, pool = cache
    whole, seen = predict(model, layers, feed, merge(rest, [pages.with_table(table) for pages in pool]))
    return _without_table(whole, rest), seen


run_paged_pass = Program(paged_pass, donate=3)


_logits = Program(logits_of)
