"""The best finished hypotheses of a beam search."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgen._core.logits import largest
from jaxgen._core.pytree import PyTree
from jaxgen._core.types import Tensor
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses

DEAD_END = float(jnp.finfo(jnp.float32).min)
"""The rank of a beam that no token could extend: below every real result, and above an empty lane."""


class Pool(PyTree):
    """Finished hypotheses, best first."""

    hypotheses: Hypotheses
    ranks: Float[Array, "batch n"]

    @classmethod
    def empty(cls, like: Hypotheses) -> Self:
        return cls(like.keep(False), jnp.full_like(like.totals, -jnp.inf))

    @property
    def full(self) -> Bool[Array, " batch"]:
        return self.ranks[:, -1] > DEAD_END

    def add(self, hypotheses: Hypotheses, ranks: Tensor | float, mask: Bool[Array, "batch k"]) -> Self:
        """Admits the marked hypotheses that rank high enough. Of two that tie, the earlier stays ahead."""
        joined = jnp.concatenate([self.ranks, jnp.where(mask, ranks, -jnp.inf)], axis=1)
        best, order = largest(joined, self.ranks.shape[1])
        return type(self)(self.hypotheses.join(hypotheses).take(order).keep(best > -jnp.inf), best)

    def add_dead_end(self, before: Hypotheses, after: Hypotheses) -> Self:
        """Where a search has died with no result at all, admits its best beam with `ERROR`, to show how far it got."""
        died = (after.finish_reason == FinishReason.ERROR).all(axis=1) & jnp.isneginf(self.ranks[:, 0])
        best = before.take(jnp.where(before.running, before.totals, -jnp.inf).argmax(axis=1, keepdims=True))
        return self.add(best.end(True, FinishReason.ERROR), DEAD_END, died[:, None] & best.running)

    def best(self, count: int) -> tuple[Hypotheses, Float[Array, "batch count"]]:
        ranks, order = largest(self.ranks, count)
        hypotheses = self.hypotheses.take(order)
        return hypotheses, jnp.where(hypotheses.finish_reason == FinishReason.ERROR, -jnp.inf, ranks)
