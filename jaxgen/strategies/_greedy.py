"""Greedy search."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxgen._core.logits import logprob_of
from jaxgen._core.pytree import static
from jaxgen._core.types import Tree
from jaxgen.strategies._base import Strategy
from jaxgen.strategies._frontier import Frontier
from jaxgen.strategies._hypotheses import Hypotheses


class Greedy(Strategy):
    """Takes the likeliest token at each step; of several that tie, the one with the lowest id.

    Example:
        ```python
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, strategy=decode.Greedy())
        ```
    """

    reorders: ClassVar[bool] = False
    takes_padding = True

    def step(self, state: Tree, frontier: Frontier) -> tuple[Tree, Hypotheses]:
        tokens = frontier.logits.argmax(axis=-1)
        return state, frontier.extend(tokens, logprob_of(frontier.logits, tokens))


class GreedyCopies(Greedy):
    """Greedy search that hands out its one result several times, for a config with `num_return_sequences`."""

    copies: int = static()

    takes_padding = True

    def results(self, state: Tree, live: Hypotheses) -> tuple[Hypotheses, Array]:
        return super().results(state, live.take(jnp.zeros((len(live.lengths), self.copies), jnp.int32)))
