"""One step's choices, as a strategy sees them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen._core.logits import sums
from jaxgen._core.pytree import PyTree, take_hypotheses
from jaxgen._core.types import Tree
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses
from jaxgen.strategies._prompts import Endings, keys_at
from jaxgen.transforms._base import Transform
from jaxgen.transforms._context import Context


class Frontier(PyTree):
    """The live hypotheses and the scores of every token that could come next.

    Attributes:
        live: The hypotheses to extend. Those that are running all have the same length.
        logits: The transformed scores. They hold no NaN, and a row that has ended or cannot go on is all `-inf`.
    """

    live: Hypotheses
    logits: Float[Array, "batch n vocab"]
    _log_normalizer: Float[Array, "batch n"]
    _endings: Endings

    @property
    def context(self) -> Context:
        """The history of the live hypotheses."""
        return self._endings.context(self.live).replace(logits=self._endings.logits, _layers=self._endings.states)

    @property
    def keys(self) -> Array:
        """`[batch, n]` random keys, each a function of its prompt's key, its lane and its position alone."""
        if self._endings.prompts.keys is None:
            raise ValueError("this strategy draws random numbers: pass key=jax.random.key(seed)")
        return keys_at(self._endings.prompts.keys, self.live.lengths)

    def extend(
        self,
        tokens: Int[Array, "batch k"],
        token_scores: Float[Array, "batch k"],
        parents: Int[Array, "batch k"] | None = None,
    ) -> Hypotheses:
        """Appends each token to its parent, by default the hypothesis in the same lane.

        A result ends with `STOP`, `PRUNED` or `LENGTH` as the run's rules say. Where the score is not finite or the
        token is outside the vocabulary, nothing is appended and it ends with `ERROR`.
        A parent that has ended stays as it is.
        """
        expected = self.live.lengths.shape if parents is None else (len(self.logits), *parents.shape[-1:])
        if not tokens.shape == token_scores.shape == expected:
            raise ValueError(
                f"extend takes one token and one score per parent, {expected}; "
                f"got {tokens.shape} and {token_scores.shape}"
            )
        moved = parents
        if parents is None:
            old, parents = self.live, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        else:
            old = self.live.take(parents)
        raw = jax.vmap(lambda logits, parent, token: logits[parent, token])(self._endings.logits, parents, tokens)
        grows = old.running & jnp.isfinite(token_scores) & (tokens >= 0) & (tokens < self.logits.shape[-1])
        here = grows[..., None] & (jnp.arange(old.tokens.shape[-1]) == old.lengths[..., None])

        def append(values: Array, value: Array) -> Array:
            return jnp.where(here, value[..., None].astype(values.dtype), values)

        new = old.replace(
            tokens=append(old.tokens, tokens),
            logprobs=append(old.logprobs, raw - take_hypotheses(self._log_normalizer, parents)),
            token_scores=append(old.token_scores, token_scores),
            _path=append(old._path, parents),
            lengths=old.lengths + grows,
            totals=old.totals + jnp.where(grows, token_scores, 0).astype(jnp.float32),
        )
        return self._endings.ended(new.end(~grows, FinishReason.ERROR), moved)

    def next_state(self, transform: Transform, state: Tree, extended: Hypotheses) -> Tree:
        """For a transform that the strategy applies itself: its state for `extended`, from that for `live`."""
        return self._endings.next_state(transform, state, extended)


def usable(logits: Float[Array, "batch n vocab"], running: Array) -> Float[Array, "batch n vocab"]:
    """Bans all of a row that holds NaN or has ended. Where some tokens are `+inf`, they share the whole probability."""
    # Counted, because the maximum does not propagate NaN on every backend.
    nans, infinities = sums(test(logits).astype(jnp.int32) for test in (jnp.isnan, jnp.isposinf))
    logits = jnp.where(infinities[..., None] > 0, jnp.where(jnp.isposinf(logits), 0.0, -jnp.inf), logits)
    return jnp.where((running & (nans == 0))[..., None], logits, -jnp.inf)
