"""The rules that beam search and each group of diverse beam search follow. They are transformers' rules."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.logits import largest
from jaxgen._core.pytree import take_hypotheses
from jaxgen._core.types import Tensor
from jaxgen.strategies._frontier import Frontier
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses
from jaxgen.strategies._pool import Pool
from jaxgen.transforms._settings import Setting


def check_fields(num_beams: int, num_return_sequences: int, early_stopping: object) -> None:
    if num_return_sequences > num_beams:
        raise ValueError(f"num_return_sequences ({num_return_sequences}) must be at most num_beams ({num_beams})")
    if not isinstance(early_stopping, bool) and early_stopping != "never":
        raise ValueError(f"early_stopping must be True, False or 'never', got {early_stopping!r}")


@dataclasses.dataclass(frozen=True)
class BeamRules:
    """How finished beams are scored, and when the running ones can no longer beat them."""

    length_penalty: Setting
    early_stopping: bool | Literal["never"]

    def _score(self, totals: Float[Array, "batch k"], lengths: Int[Array, "batch #k"]) -> Float[Array, "batch k"]:
        return totals / jnp.maximum(lengths, 1).astype(jnp.float32) ** self.length_penalty.against(totals)

    def admit(self, pool: Pool, hypotheses: Hypotheses, mask: Bool[Array, "batch k"]) -> Pool:
        return pool.add(hypotheses, self._score(hypotheses.totals, hypotheses.lengths), mask)

    def survivors(self, frontier: Frontier, candidates: Hypotheses, pool: Pool) -> Hypotheses:
        """The first candidates that did not stop, as the next live beams; ended, if they cannot improve the pool."""
        viable = candidates.running | (candidates.finish_reason == FinishReason.LENGTH)
        live = first_marked(candidates, viable, pool.ranks.shape[1])
        length = live.lengths.max(axis=1, keepdims=True)
        if self.early_stopping == "never":
            budgets = (frontier.context.num_generated + frontier.context.remaining)[:, :1]
            length = jnp.where(self.length_penalty.against(length) > 0, budgets, length)
        hopeless = self._score(live.totals.max(axis=1, keepdims=True), length) <= pool.ranks[:, -1:]
        return live.end(pool.full[:, None] & (hopeless | (self.early_stopping is True)), FinishReason.LENGTH)


def shortlist(frontier: Frontier, merit: Float[Array, "batch width vocab"], spare: int = 0) -> tuple[Array, Array]:
    """The best continuations' merits and flat indices: enough that `width` go on even if every end id is among them."""
    batch, width, vocab = merit.shape
    count = width * max(2, 1 + len(frontier.context.eos_token_ids)) + spare
    return largest(merit.reshape(batch, -1), min(count, width * vocab))


def gumbel_noise(frontier: Frontier) -> Float[Array, "batch n vocab"]:
    """Added to log-probabilities, it makes the k largest a sample without replacement."""
    shape = frontier.logits.shape[-1:]
    return jax.vmap(jax.vmap(lambda key: jax.random.gumbel(key, shape, jnp.float32)))(frontier.keys)


def continuations(frontier: Frontier, merits: Array, indices: Array, first_lane: int = 0) -> Hypotheses:
    """The hypotheses that a shortlist stands for. Any with no merit end with `ERROR`."""
    batch, _, vocab = frontier.logits.shape
    parents, tokens = first_lane + indices // vocab, indices % vocab
    token_scores = frontier.logits[jnp.arange(batch)[:, None], parents, tokens]
    allowed = (merits > -jnp.inf) & take_hypotheses(frontier.live.running, parents)
    return frontier.extend(tokens, jnp.where(allowed, token_scores, -jnp.inf), parents).keep(allowed)


def first_marked(candidates: Hypotheses, mask: Bool[Array, "batch k"], count: int) -> Hypotheses:
    """The first `count` marked candidates, in order; empty lanes where there are too few."""
    order = jnp.argsort(~mask, axis=1, stable=True)[:, :count]
    return candidates.take(order).keep(take_hypotheses(mask, order))


def finishing(candidates: Hypotheses, width: int) -> Bool[Array, "batch k"]:
    """Which candidates become results: those that ended, and are among the first `width`."""
    ended = ~candidates.running & (candidates.finish_reason != FinishReason.ERROR)
    return ended & (jnp.arange(ended.shape[1]) < width)


def whole_prompts(live: Hypotheses, mask: Tensor) -> Bool[Array, "batch n"]:
    """The running beams of the prompts whose running beams are all marked."""
    return live.running & (mask | ~live.running).all(axis=1, keepdims=True)
