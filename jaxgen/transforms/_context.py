"""What a transform may know about the hypotheses whose logits it sees."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key
from numpy.typing import ArrayLike

from jaxgen._core.pytree import PyTree, expand_to, first
from jaxgen._core.types import Tree

UNLIMITED = 2**30
"""The budget where there is none. It leaves room for arithmetic in int32."""


def close_gaps(tokens: Int[Array, "*rows width"], mask: Bool[Array, "*rows width"]) -> Int[Array, "*rows width"]:
    """Moves each row's real tokens to its start, in order, and puts 0 after them."""
    return jnp.take_along_axis(jnp.where(mask, tokens, 0), jnp.argsort(~mask, axis=-1, stable=True), axis=-1)


class Context(PyTree):
    """The history of each hypothesis. In a run, `rows` is `batch n`.

    Attributes:
        tokens: The prompt, then what was generated, from index 0 with no gap; padding after. For an encoder-decoder,
            the decoder's side.
        length: How many of `tokens` are real.
        num_generated: How many of those are not the prompt's.
        remaining: The budget left, the token being chosen included. Very large when scoring with none.
        eos_token_ids: The ids that end a hypothesis.
        source: An encoder-decoder's input, from index 0 with no gap. `None` for a decoder.
        source_mask: Which of `source` are real.
        state: This transform's own state, as its `init` and `update` returned it.
        hidden: In the call of a transform that sets `hidden_layers`, those layers' states for the newest token.
        sampled: Under `score(sampled=True)`, the token that was drawn here. A rule that cuts the tail must keep it.
        key: In a run that was given a key: a random key for each hypothesis at this position, independent of those
            that the strategy draws from. The transforms of a chain get the same ones. Otherwise `None`.
        logits: The model's own, before any transform, for the token that is being chosen. In `update` and in a stopping
            rule, those that the newest token was chosen from. `None` in the first `init`.
    """

    tokens: Int[Array, "*rows slots"]
    length: Int[Array, "*rows"]
    num_generated: Int[Array, "*rows"]
    remaining: Int[Array, "*rows"]
    eos_token_ids: Int[Array, " ends"]
    source: Int[Array, "batch source"] | None = None
    source_mask: Bool[Array, "batch source"] | None = None
    state: Tree = None
    hidden: Float[Array, "*rows layers width"] | None = None
    sampled: Int[Array, "*rows"] | None = None
    key: Key[Array, "*rows"] | None = None
    logits: Float[Array, "*rows vocab"] | None = None
    _layers: dict[int, Array] | None = None  # The states that any transform of the run reads.

    @property
    def mask(self) -> Bool[Array, "*rows slots"]:
        """Which of `tokens` are real."""
        return first(self.length, self.tokens.shape[-1])

    @property
    def last_token(self) -> Int[Array, "*rows"]:
        """The newest real token."""
        return jnp.take_along_axis(self.tokens, jnp.maximum(self.length - 1, 0)[..., None], axis=-1)[..., 0]

    @classmethod
    def from_tokens(
        cls,
        tokens: Any,
        mask: Any = None,
        *,
        num_generated: ArrayLike = 0,
        remaining: ArrayLike = UNLIMITED,
        eos_token_ids: ArrayLike = (),
        source: Any = None,
        source_mask: Any = None,
        key: Array | None = None,
        logits: Array | None = None,
    ) -> "Context":
        """Builds a context outside a loop, from `[..., length]` ids whose leading axes are those of the logits.

        `mask` and `source_mask` mark real tokens; padding may be on either side. By default all of `tokens` is prompt.
        `num_generated` and `remaining` are one number, one per prompt, or one per row. `key` is split into one for
        each row.
        """
        tokens, length = _without_padding("tokens", tokens, mask)
        if source is not None:
            source, source_length = _without_padding("source", jnp.atleast_2d(jnp.asarray(source)), source_mask)
            source_mask = first(source_length, source.shape[-1])
        generated, left = (
            jnp.broadcast_to(expand_to(jnp.asarray(count, jnp.int32), length.ndim), length.shape)
            for count in (num_generated, remaining)
        )
        ends = jnp.asarray(eos_token_ids, jnp.int32).reshape(-1)
        keys = None if key is None else jax.random.split(key, length.shape)
        return cls(tokens, length, generated, left, ends, source, source_mask, key=keys, logits=logits)


def _without_padding(name: str, tokens: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Array]:
    tokens = jnp.asarray(tokens)
    if not tokens.ndim or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise TypeError(f"{name} must be rows of one or more integer ids, got {tokens.dtype} of shape {tokens.shape}")
    mask = jnp.broadcast_to(jnp.asarray(True if mask is None else mask, bool), tokens.shape)
    return close_gaps(tokens.astype(jnp.int32), mask), mask.sum(axis=-1, dtype=jnp.int32)
