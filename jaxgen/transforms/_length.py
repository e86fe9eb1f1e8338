"""Transforms that decide how a sequence starts, and when it may or must end."""

from collections.abc import Iterable

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxgen._core.arguments import check_in_vocabulary
from jaxgen._core.warn import warn
from jaxgen.transforms._base import Logits, Setup, Transform
from jaxgen.transforms._builtin import Historic, is_among
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import PerPrompt, Setting
from jaxgen.transforms._token_sets import TokenSet


def min_new_tokens(min_new_tokens: PerPrompt) -> Transform:
    """Bans every end id while `num_generated < min_new_tokens`, as in transformers."""
    return MinNewTokens(Setting.count("min_new_tokens", min_new_tokens))


class MinNewTokens(Historic):
    minimum: Setting

    def apply(self, logits: Logits, context: Context) -> Logits:
        return _ban_ends(logits, context, context.num_generated < self.minimum.against(context.length))


def min_length(min_length: PerPrompt) -> Transform:
    """Bans every end id while `length < min_length`, as in transformers. The prompt counts; its padding does not."""
    return MinLength(Setting.count("min_length", min_length))


class MinLength(Historic):
    minimum: Setting

    def apply(self, logits: Logits, context: Context) -> Logits:
        return _ban_ends(logits, context, context.length < self.minimum.against(context.length))


def _ban_ends(logits: Logits, context: Context, too_short: Bool[Array, "batch n"]) -> Logits:
    return jnp.where(too_short[..., None] & is_among(context.eos_token_ids, logits.shape[-1]), -jnp.inf, logits)


def force_first(bos_token_id: PerPrompt) -> Transform:
    """Forces this token after a lone start token (`length == 1`), as transformers' `forced_bos_token_id` does.

    That is the first new token of an encoder-decoder. After a longer prompt nothing is forced.
    """
    return ForceFirst(Setting.count("force_first's bos_token_id", bos_token_id))


class ForceFirst(Historic):
    token: Setting

    def apply(self, logits: Logits, context: Context) -> Logits:
        check_in_vocabulary(self.token.name, self.token.value, logits.shape[-1])
        return force(logits, jnp.arange(logits.shape[-1]) == self.token.against(logits), context.length == 1)

    def check(self, setup: Setup) -> None:
        super().check(setup)
        check_in_vocabulary(self.token.name, self.token.value, setup.vocab_size)
        if setup.prompt_lengths is not None and setup.prompt_lengths.min() > 1:
            warn("force_first (forced_bos_token_id) has no effect: it acts only after a prompt of one token")


def force_last(eos_token_id: int | Iterable[int]) -> Transform:
    """Allows only this id, or these, for the last token of the budget, as transformers' `forced_eos_token_id` does.

    Takes an id, a list of ids, or one list per prompt.
    """
    return ForceLast(TokenSet.of("force_last's eos_token_id", eos_token_id))


class ForceLast(Historic):
    tokens: TokenSet

    cuts_short = True

    def apply(self, logits: Logits, context: Context) -> Logits:
        return force(logits, self.tokens.against(logits), context.remaining == 1)

    def check(self, setup: Setup) -> None:
        self.tokens.check(setup)


def force(logits: Logits, allowed: Bool[Array, "..."], now: Bool[Array, "batch n"]) -> Logits:
    # NaN stays, so that a model that has failed still ends its row with `ERROR`.
    certain = jnp.where(jnp.isnan(logits), logits, 0.0)
    return jnp.where(now[..., None], jnp.where(allowed, certain, -jnp.inf), logits)


def exponential_length_decay(exponential_decay_length_penalty: tuple[PerPrompt, PerPrompt]) -> Transform:
    """Takes `(start, factor)`; past `start`, adds `|logit| * (factor ** (num_generated - start) - 1)` to end ids.

    This is transformers' `exponential_decay_length_penalty`. A banned end id stays banned.
    """
    if not isinstance(pair := exponential_decay_length_penalty, tuple | list) or len(pair) != 2:
        raise TypeError(f"exponential_length_decay takes one pair (start, factor), got {pair!r}")
    start = Setting.count("exponential_length_decay's start", pair[0])
    return ExponentialLengthDecay(start, Setting.real("exponential_length_decay's factor", pair[1], 0, above=True))


class ExponentialLengthDecay(Historic):
    start: Setting
    factor: Setting

    def apply(self, logits: Logits, context: Context) -> Logits:
        past = jnp.maximum(context.num_generated[..., None] - self.start.against(logits), 0)
        growth = jnp.minimum(self.factor.against(logits) ** past - 1, jnp.finfo(jnp.float32).max)
        raised = is_among(context.eos_token_ids, logits.shape[-1]) & jnp.isfinite(logits)
        return logits + jnp.abs(jnp.where(raised, logits, 0)) * growth
