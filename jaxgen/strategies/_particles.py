"""Sequential Monte Carlo."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.arguments import at_least_one
from jaxgen._core.logits import log_normalizer, pick
from jaxgen._core.pytree import converted, static, take_hypotheses
from jaxgen.strategies._base import Strategy
from jaxgen.strategies._frontier import Frontier
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses
from jaxgen.strategies._sample import draw
from jaxgen.transforms._base import Setup
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import PerPrompt, Setting, real

_LogWeights = Float[Array, "batch n"]


class Particles(Strategy):
    """Weighted samples of whole sequences, by sequential Monte Carlo (Lew et al. 2023; Loula et al. 2025).

    The transform sees log-probabilities, and its result is not renormalised: a sequence's target weight is the
    exponential of the sum of its `token_scores`. So a constraint gives samples of the model given a match, and a
    transform that adds a reward tilts the model by it. `scores` are log weights, and the mean of `exp(scores)` is an
    unbiased estimate of the target's total weight. A particle that no token can extend ends with `ERROR` and `-inf`.

    Attributes:
        num_particles: The number of live particles, and of results.
        ess_threshold: Particles are resampled when their effective sample size falls under this share of their number;
            0 never resamples. Finished ones keep their lane and weight, and take no part. A number, or one per prompt.

    Example:
        ```python
        out = decode.generate(model, [[464]], max_new_tokens=8, strategy=decode.Particles(16), key=jax.random.key(0))
        print(out.tolist(), jax.nn.softmax(out.scores))
        ```
    """

    num_particles: int = static(convert=at_least_one)
    ess_threshold: PerPrompt = converted(real(0, 1), default=0.5)

    sums_logits: ClassVar[bool] = True
    takes_padding = True

    @property
    def width(self) -> int:
        return self.num_particles

    @property
    def samples(self) -> bool:
        return True

    def check(self, setup: Setup) -> None:
        Setting(self.ess_threshold, "ess_threshold").check(setup.batch_size)

    def init(self, live: Hypotheses, context: Context) -> tuple[_LogWeights, Hypotheses]:
        return jnp.zeros_like(live.totals), live

    def step(self, state: _LogWeights, frontier: Frontier) -> tuple[_LogWeights, Hypotheses]:
        live = frontier.live
        unfinished = live.running | (live.finish_reason == FinishReason.ERROR)
        # A token is drawn in proportion to its score, so the weight gains their total whichever it is. Resampling can
        # therefore come first, and the copies of a particle draw tokens of their own.
        mass = jnp.where(frontier.logits.max(axis=-1) > -jnp.inf, log_normalizer(frontier.logits)[..., 0], -jnp.inf)
        # The key of a dead particle stays the same from step to step, so all keys come from one that is running.
        key = take_hypotheses(frontier.keys, live.running.argmax(axis=1, keepdims=True))[:, 0]
        keys = jax.vmap(lambda key: jax.random.split(key, self.width + 1))(key)
        threshold = jnp.broadcast_to(self.ess_threshold, len(keys))
        parents, weights = jax.vmap(_resampled)(keys[:, -1], state + mass, unfinished, threshold)

        logits = take_hypotheses(frontier.logits, parents)
        tokens = jax.vmap(jax.vmap(draw))(keys[:, :-1], logits)
        return jnp.where(unfinished, weights, state), frontier.extend(tokens, pick(logits, tokens), parents)

    def results(self, state: _LogWeights, live: Hypotheses) -> tuple[Hypotheses, Array]:
        return live, jnp.where(live.finish_reason == FinishReason.ERROR, -jnp.inf, state)


def _resampled(
    key: Array, log_weights: Float[Array, " n"], takes_part: Bool[Array, " n"], threshold: Array
) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """Each lane's parent and log weight, after systematic resampling if that is due. The total weight is kept."""
    top = jnp.maximum(log_weights.max(), jnp.finfo(jnp.float32).min)
    weights, count, lanes = jnp.exp(log_weights - top), takes_part.sum(), jnp.arange(len(takes_part))
    total = weights.sum()
    is_due = takes_part & (total**2 < threshold * count * (weights**2).sum())
    spacing = total / jnp.maximum(count, 1)
    points = (jnp.cumsum(takes_part) - 1 + jax.random.uniform(key, dtype=jnp.float32)) * spacing
    # Rounding must not let a point fall on a particle of no weight.
    bounds = jax.lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
    parents = jnp.minimum(jnp.searchsorted(bounds, points, side="right"), bounds.argmax())
    return jnp.where(is_due, parents, lanes), jnp.where(is_due, top + jnp.log(spacing), log_weights)
