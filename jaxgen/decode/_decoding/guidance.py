"""Classifier-free guidance. A negative prompt is a second row of the batch, so a step reads the weights once."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.logits import log_softmax
from jaxgen._core.programs import Program
from jaxgen._core.pytree import place_rows
from jaxgen._core.types import Tensor
from jaxgen._protocols.cache import Cache
from jaxgen.strategies._prompts import Prompts


def guided(logprobs: Float[Array, "*rows vocab"], negative: Float[Array, "*rows vocab"], scale: Tensor) -> Array:
    """`negative + scale * (logprobs - negative)`, in log-probabilities. A token that the model bans stays banned."""
    return jnp.where(jnp.isneginf(logprobs), logprobs, logprobs + (scale - 1) * (logprobs - log_softmax(negative)))


class Paired(Cache):
    """A cache whose row `2 b` is prompt b's and row `2 b + 1` its negative prompt's. Its methods count prompts."""

    both: Cache
    start: Int[Array, " batch"]  # The position of the prompt's last token, which the first step feeds.
    last_token: Int[Array, " batch"]  # What the negative prompt is fed in its place.
    shift: Int[Array, " batch"]  # How much longer the negative prompt is.

    def doubled(self, tokens: Any, start: Any, mask: Any) -> tuple[Array, Array, Array]:
        """A step's input, for both rows."""
        is_last = (start == self.start)[:, None, None] & (np.arange(tokens.shape[-1]) == 0)
        negative = jnp.where(is_last, self.last_token[:, None, None], tokens)
        return _interleaved(tokens, negative), self._lengths(start), mask.repeat(2, axis=0)

    def fork(self, width: int, slots: int, reorders: bool) -> Self:
        return self.replace(both=self.both.fork(width, slots, reorders))

    def follow(self, parents: Int[Array, "batch n"]) -> Self:
        return self.replace(both=self.both.follow(parents.repeat(2, axis=0)))

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        return self.replace(both=self.both.rewind(self._lengths(lengths)))

    def take(self, rows: Int[Array, " rows"]) -> Self:
        taken = Cache.take(self.replace(both=None), rows)
        return taken.replace(both=self.both.take(_interleaved(2 * rows, 2 * rows + 1)))

    def place(self, row: Int[Array, ""] | int, other: Self) -> Self:
        placed = place_rows(self.replace(both=None), row, other.replace(both=None))
        return placed.replace(both=self.both.place(2 * row, other.both))

    def _lengths(self, lengths: Int[Array, " batch"]) -> Array:
        return _interleaved(lengths, jnp.maximum(lengths + self.shift, 0))


def _interleaved(even: Array, odd: Array) -> Array:
    return jnp.stack([even, odd], axis=1).reshape(-1, *even.shape[1:])


@Program
def paired(cache: Cache, lengths: Int[Array, " batch"], negative_cache: Cache, negative: Prompts) -> Paired:
    rows = jnp.arange(batch := len(lengths))
    both = cache.take(jnp.tile(rows, 2)).place(batch, negative_cache).take(_interleaved(rows, batch + rows))
    return Paired(both, lengths - 1, negative.last_token[:, 0], negative.lengths - lengths)


def unpaired(cache: Cache) -> Cache:
    """The prompts' own cache."""
    return _even_rows(cache) if isinstance(cache, Paired) else cache


@Program
def _even_rows(cache: Paired) -> Cache:
    return cache.both.take(2 * jnp.arange(len(cache.shift)))
