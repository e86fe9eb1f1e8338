"""Stochastic beam search."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgen._core.arguments import at_least_one
from jaxgen._core.logits import largest, log_softmax
from jaxgen._core.pytree import PyTree, static, take_hypotheses, where_rows
from jaxgen.strategies._base import Strategy
from jaxgen.strategies._beam_rules import continuations, gumbel_noise, whole_prompts
from jaxgen.strategies._frontier import Frontier
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses
from jaxgen.strategies._pool import Pool
from jaxgen.transforms._context import Context


class _State(PyTree):
    """Each lane holds a running beam, a finished one or nothing, and its perturbed log-probability."""

    finished: Hypotheses
    perturbed: Float[Array, "batch n"]


class StochasticBeam(Strategy):
    """Samples `num_beams` distinct sequences, without replacement, from the transformed model (Kool et al. 2019).

    It is a beam search on log-probabilities with Gumbel noise, where a beam's value is the maximum of its children's.
    Transforms see raw logits and are renormalised, as for `Sample`. Results are sorted by log-probability.

    Attributes:
        num_beams: The number of live beams, and of results.

    Example:
        ```python
        distinct = decode.StochasticBeam(4)
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, strategy=distinct, key=jax.random.key(0))
        ```
    """

    num_beams: int = static(convert=at_least_one)

    takes_padding = True

    @property
    def width(self) -> int:
        return self.num_beams

    @property
    def samples(self) -> bool:
        return True

    def init(self, live: Hypotheses, context: Context) -> tuple[_State, Hypotheses]:
        live = live.keep(jnp.arange(self.num_beams)[None] == 0)
        return _State(live.keep(False), live.totals), live

    def step(self, state: _State, frontier: Frontier) -> tuple[_State, Hypotheses]:
        frontier = frontier.replace(logits=log_softmax(frontier.logits))
        batch, width, vocab = frontier.logits.shape
        gumbels = frontier.live.totals[..., None] + frontier.logits + gumbel_noise(frontier)
        # Conditioning keeps the order among siblings, so only each beam's best children need it.
        children, tokens = largest(gumbels, min(width, vocab))
        merits, order = largest(_given_maximum(children, state.perturbed[..., None]).reshape(batch, -1), width)
        indices = take_hypotheses((jnp.arange(width)[:, None] * vocab + tokens).reshape(batch, -1), order)
        candidates = continuations(frontier, merits, indices)

        waiting = jnp.where(state.finished.totals > -jnp.inf, state.perturbed, -jnp.inf)
        perturbed, order = largest(jnp.concatenate([merits, waiting], axis=1), width)
        chosen = candidates.join(state.finished).take(order).keep(perturbed > -jnp.inf)
        has_stopped = (chosen.finish_reason == FinishReason.STOP) | (chosen.finish_reason == FinishReason.PRUNED)
        live = chosen.keep((order < width) & ~has_stopped)
        dead_end = Pool.empty(chosen).add_dead_end(frontier.live, chosen).hypotheses
        finished = where_rows(dead_end.totals > -jnp.inf, dead_end, chosen.keep(~chosen.running))
        return _State(finished, perturbed), live

    def stop(
        self, state: _State, live: Hypotheses, mask: Bool[Array, "batch n"], reason: FinishReason
    ) -> tuple[_State, Hypotheses]:
        mask = whole_prompts(live, mask)
        live = live.end(mask, reason)
        return state.replace(finished=where_rows(mask, live, state.finished)), live

    def results(self, state: _State, live: Hypotheses) -> tuple[Hypotheses, Array]:
        return Pool(state.finished, state.finished.totals).best(self.num_beams)


def _given_maximum(gumbels: Float[Array, "*rows k"], maximum: Float[Array, "*rows 1"]) -> Float[Array, "*rows k"]:
    """Shifts descending Gumbels so that the first is `maximum`: `-log(exp(-maximum) - exp(-first) + exp(-gumbels))`."""
    gap = jnp.log(-jnp.expm1(gumbels - gumbels[..., :1])) - gumbels
    return jnp.where(gumbels > -jnp.inf, -jnp.logaddexp(-maximum, gap), -jnp.inf)
