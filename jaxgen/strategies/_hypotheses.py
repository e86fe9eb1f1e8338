"""Sequences under construction, as values that a strategy picks among."""

import enum
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.pytree import PyTree, take_hypotheses, where_rows
from jaxgen._core.types import Tensor, Tree


class FinishReason(enum.IntEnum):
    """Why a hypothesis ended.

    Attributes:
        STOP: It reached an end id, or a stopping rule ended it.
        LENGTH: Its budget ran out, or made a constraint end it early; or the run was cut short.
        ERROR: No token was allowed or the logits held NaN; or it is a spare lane that beam search could not fill.
        PRUNED: The run's `prune_when` ended it.
    """

    STOP = 1
    LENGTH = 2
    ERROR = 3
    PRUNED = 4


RUNNING = 0


class Hypotheses(PyTree):
    """Some sequences for each prompt, with their scores.

    Attributes:
        tokens: The new tokens; 0 past the end.
        logprobs: The model's own log-probability of each.
        token_scores: What each added to `totals`.
        lengths: How many tokens are real.
        totals: The sum of `token_scores`; `-inf` in an empty lane.
        finish_reason: A `FinishReason`, or 0 while the hypothesis is running.
    """

    tokens: Int[Array, "batch n slots"]
    logprobs: Float[Array, "batch n slots"]
    token_scores: Float[Array, "batch n slots"]
    lengths: Int[Array, "batch n"]
    totals: Float[Array, "batch n"]
    finish_reason: Int[Array, "batch n"]
    _path: Int[Array, "batch n slots"]  # For each token, the live lane whose logits it was chosen from.
    _is_cut: Bool[Array, "batch n"]  # Whether it would have had other tokens with no budget.
    _stopping: Tree = None  # The states of the stopping rules.

    @property
    def running(self) -> Bool[Array, "batch n"]:
        """Which hypotheses have not ended."""
        return self.finish_reason == RUNNING

    def take(self, indices: Int[Array, "batch k"]) -> Self:
        """Picks `k` hypotheses for each prompt."""
        return take_hypotheses(self, indices)

    def join(self, *others: Self) -> Self:
        """Appends the hypotheses of `others` to each prompt's."""
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=1), self, *others)

    def end(self, mask: Tensor | bool, reason: FinishReason | Array) -> Self:
        """Ends the marked hypotheses, unless they have already ended."""
        return self.replace(finish_reason=jnp.where(mask & self.running, jnp.int32(reason), self.finish_reason))

    def keep(self, mask: Tensor | bool) -> Self:
        """Empties the lanes that are not marked: no tokens, `ERROR`, and a total of `-inf`."""
        empty = jax.tree.map(jnp.zeros_like, self).end(True, FinishReason.ERROR)
        return where_rows(jnp.asarray(mask), self, empty.replace(totals=jnp.full_like(self.totals, -jnp.inf)))


def unstarted(batch: int, width: int, slots: int) -> Hypotheses:
    ints, floats = jnp.zeros((batch, width, slots), jnp.int32), jnp.zeros((batch, width, slots), jnp.float32)
    return Hypotheses(ints, floats, floats, ints[..., 0], floats[..., 0], ints[..., 0], ints, ints[..., 0] > 0)


def newest(values: Array, lengths: Int[Array, "batch n"]) -> Array:
    """Each hypothesis's entry for its last token."""
    return jnp.take_along_axis(values, jnp.maximum(lengths - 1, 0)[..., None], axis=-1)[..., 0]


def parents_of(hypotheses: Hypotheses) -> Int[Array, "batch n"]:
    """The live lane that each hypothesis was last extended from."""
    return newest(hypotheses._path, hypotheses.lengths)
