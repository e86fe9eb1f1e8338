"""`dry`: a penalty that grows with the length of the repeat that a token would extend."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgen._core.arguments import check_in_vocabulary, token_ids
from jaxgen._core.types import Tensor
from jaxgen.transforms._base import Logits, Setup, Transform
from jaxgen.transforms._builtin import Historic, at_tokens, is_among, token_back
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import PerPrompt, Setting

_LARGEST_FACTOR = 1e30


def dry(
    multiplier: PerPrompt, base: PerPrompt = 1.75, allowed_length: PerPrompt = 2, breakers: Iterable[int] = ()
) -> Transform:
    """Subtracts `multiplier * base ** (n - allowed_length)` from a token that would extend a repeat of n tokens.

    This is "Don't repeat yourself" (Weidmann 2024). The repeat is the longest end of the prompt and the output that has
    come before, followed by that token. It counts if `n >= allowed_length`, and neither it nor the token holds one of
    the ids in `breakers`, such as a line break's. The power is capped at 1e30.
    """
    allowed = Setting.count("dry's allowed_length", allowed_length)
    breakers = np.array(token_ids("dry's breakers", breakers), np.int32)
    return Dry(
        Setting.real("dry's multiplier", multiplier, 0, 1e6), Setting.real("dry's base", base, 1), allowed, breakers
    )


class Dry(Historic):
    multiplier: Setting
    base: Setting
    allowed_length: Setting
    breakers: Int[Tensor, " breakers"]

    def apply(self, logits: Logits, context: Context) -> Logits:
        base, allowed = self.base.against(logits), self.allowed_length.against(logits)
        most = jnp.where(base > 1, np.log(_LARGEST_FACTOR) / jnp.log(jnp.where(base > 1, base, 2)), 0)
        may_repeat = context.mask & ~jnp.take(is_among(self.breakers, logits.shape[-1]), context.tokens, mode="clip")
        lengths = _repeat_lengths(context, may_repeat, allowed + jax.lax.stop_gradient(most))
        penalties = self.multiplier.against(logits) * base ** jnp.clip(lengths - allowed, 0, most)
        counts = (lengths >= allowed) & may_repeat
        return logits - at_tokens(jnp.zeros_like(logits), context.tokens, counts).max(penalties, mode="drop")

    def check(self, setup: Setup) -> None:
        super().check(setup)
        check_in_vocabulary("dry's breakers", self.breakers, setup.vocab_size)


def _repeat_lengths(context: Context, may_repeat: Bool[Array, "batch n slots"], most: Array) -> Array:
    """For each place, how many of the tokens just before it are the last ones of the text, up to about `most`."""
    text, places = jnp.where(may_repeat, context.tokens, -2), jnp.arange(may_repeat.shape[-1])

    def compare(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        back, agrees, lengths = loop
        agrees &= (places >= back) & (jnp.roll(text, back, axis=-1) == token_back(context, back))
        return back + 1, agrees & (back < most), lengths + agrees

    return jax.lax.while_loop(lambda loop: loop[1].any(), compare, (jnp.int32(1), may_repeat, jnp.zeros_like(text)))[2]
