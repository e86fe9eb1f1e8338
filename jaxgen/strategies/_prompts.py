"""What stays fixed about each prompt during a run."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.arguments import numpy_for
from jaxgen._core.pytree import PyTree, first, static, take_hypotheses
from jaxgen._core.types import Tensor, Tree
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses, newest, parents_of
from jaxgen.strategies._stopping import Stopping
from jaxgen.transforms._base import Transform
from jaxgen.transforms._context import UNLIMITED, Context, close_gaps

VECTOR = -1
"""Stands among a prompt's tokens where the model was given an embedding."""


class Prompts(PyTree):
    """The decoder's prompts, right-padded. Every leaf has one row per prompt."""

    tokens: Int[Array, "batch width"]
    lengths: Int[Array, " batch"]
    budgets: Int[Array, " batch"]
    valid: Bool[Array, " batch"]  # False for input that would have raised, had its values been known on the host.
    source: Int[Array, "batch source"] | None = None
    source_mask: Bool[Array, "batch source"] | None = None
    keys: Array | None = None
    has_vectors: bool = static(default=False)  # Whether `tokens` may hold `VECTOR`.

    @property
    def last_token(self) -> Int[Array, "batch 1"]:
        xp = numpy_for(self.tokens)
        return xp.take_along_axis(self.tokens, xp.clip(self.lengths - 1, 0, self.tokens.shape[1] - 1)[:, None], axis=1)

    def context(self, new: Int[Array, "batch n slots"], count: Int[Array, "batch n"], eos_token_ids: Tensor) -> Context:
        """The context of hypotheses that go on from these prompts with the first `count` of `new`."""
        if self.has_vectors:
            real = first(self.lengths, self.tokens.shape[1]) & (self.tokens != VECTOR)
            tokens, lengths = close_gaps(self.tokens, real), real.sum(axis=1, dtype=jnp.int32)
            return self.replace(tokens=tokens, lengths=lengths, has_vectors=False).context(new, count, eos_token_ids)
        slots = self.tokens.shape[1] + new.shape[2]
        offset = jnp.arange(slots) - self.lengths[:, None, None]
        prompt = jnp.pad(self.tokens, ((0, 0), (0, new.shape[2])))[:, None]
        generated = jnp.where(offset < count[..., None], jnp.take_along_axis(new, offset, axis=-1, mode="clip"), 0)
        return Context(
            tokens=jnp.where(offset < 0, prompt, generated),
            length=self.lengths[:, None] + count,
            num_generated=count,
            remaining=self.budgets[:, None] - count,
            eos_token_ids=jnp.asarray(eos_token_ids),
            source=self.source,
            source_mask=self.source_mask,
            key=None if self.keys is None else _keys_for_context(self.keys, count),
        )


def keys_at(keys: Array, count: Int[Array, "batch n"]) -> Array:
    """From each prompt's key, one for each hypothesis. It depends on that key, its lane and its `count` alone."""

    def fold(key: Array, lane: Array, position: Array) -> Array:
        return jax.random.fold_in(jax.random.fold_in(key, lane), position)

    return jax.vmap(jax.vmap(fold, (None, 0, 0)), (0, None, 0))(keys, jnp.arange(count.shape[1]), count)


@jax.jit  # A step makes several contexts, which then share one trace.
def _keys_for_context(keys: Array, count: Int[Array, "batch n"]) -> Array:
    # No hypothesis has this lane, so these keys are apart from a strategy's.
    return keys_at(jax.vmap(jax.random.fold_in, (0, None))(keys, UNLIMITED), count)


class Endings(PyTree):
    """The prompts, and what ends a hypothesis."""

    prompts: Prompts
    eos_token_ids: Int[Tensor, " ends"]
    stopping: Stopping
    logits: Float[Array, "batch n vocab"] | None = None  # The model's own, for the live hypotheses.
    states: dict[int, Array] | None = None  # Their hidden states that transforms read.

    def context(self, hypotheses: Hypotheses) -> Context:
        return self.prompts.context(hypotheses.tokens, hypotheses.lengths, self.eos_token_ids)

    def ended(self, new: Hypotheses, parents: Int[Array, "batch k"] | None) -> Hypotheses:
        """Ends those of some hypotheses that were just extended which should not go on."""
        tokens = newest(new.tokens, new.lengths)
        new = new.end((tokens[..., None] == self.eos_token_ids).any(axis=-1), FinishReason.STOP)
        if self.stopping.rules:
            context = self._context_after(new, parents)
            states = self.stopping.update(new._stopping, tokens, newest(new.token_scores, new.lengths), context)
            new = new.replace(_stopping=states)
            new = new.end(self.stopping.verdict("stop_when", states, context), FinishReason.STOP)
            new = new.end(self.stopping.verdict("prune_when", states, context), FinishReason.PRUNED)
        return new.end(new.lengths >= self.prompts.budgets[:, None], FinishReason.LENGTH)

    def next_state(self, transform: Transform, state: Tree, live: Hypotheses) -> Tree:
        """A transform's state for hypotheses that were just extended, from that of their parents."""
        parents = parents_of(live)
        context = self._context_after(live, parents).replace(state=take_hypotheses(state, parents))
        return transform.update(newest(live.tokens, live.lengths), newest(live.token_scores, live.lengths), context)

    def _context_after(self, new: Hypotheses, parents: Int[Array, "batch k"] | None) -> Context:
        return self.context(new).replace(
            logits=self.logits if parents is None else take_hypotheses(self.logits, parents)
        )
