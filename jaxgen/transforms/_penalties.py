"""Penalties and bans against repeating the history, or for and against repeating the source."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen._core.pytree import first
from jaxgen.transforms._base import Logits, Transform
from jaxgen.transforms._builtin import Historic, at_tokens, source_of, token_back
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import PerPrompt, Setting


def repetition_penalty(penalty: PerPrompt, prompt_ignore_length: PerPrompt = 0) -> Transform:
    """For each token in the history, divides a positive logit by `penalty` and multiplies a negative one by it.

    From Keskar et al. 2019. The history is prompt and output, less the first `prompt_ignore_length` real tokens.
    """
    ignored = Setting.count("prompt_ignore_length", prompt_ignore_length)
    return RepetitionPenalty(Setting.real("repetition_penalty", penalty, 0, above=True), ignored)


class RepetitionPenalty(Historic):
    penalty: Setting
    ignored: Setting

    def apply(self, logits: Logits, context: Context) -> Logits:
        counted = context.mask & ~first(self.ignored.against(context.length), context.tokens.shape[-1])
        return _scale(logits, context.tokens, counted, self.penalty.against(logits))


def source_repetition_penalty(penalty: PerPrompt) -> Transform:
    """`repetition_penalty(1 / penalty)` on the tokens of the source, so a value above 1 favours copying.

    This is transformers' `encoder_repetition_penalty`. A decoder's source is its prompt.
    """
    return SourceRepetitionPenalty(Setting.real("source_repetition_penalty", penalty, 0, above=True))


class SourceRepetitionPenalty(Historic):
    penalty: Setting

    def apply(self, logits: Logits, context: Context) -> Logits:
        return _scale(logits, *source_of(context), 1 / self.penalty.against(logits))


def _scale(logits: Logits, tokens: Int[Array, "batch #n k"], mask: Bool[Array, "batch #n k"], penalty: Array) -> Logits:
    entries = at_tokens(logits, tokens, mask)
    seen = entries.get(mode="fill", fill_value=0)
    # A ban is kept out of the product, where it would make the penalty's gradient NaN.
    finite = jnp.where(jnp.isinf(seen), 0, seen)
    scaled = jnp.where(jnp.isinf(seen), seen, jnp.where(seen < 0, finite * penalty, finite / penalty))
    return entries.set(scaled.astype(logits.dtype), mode="drop")


def presence_penalty(penalty: PerPrompt) -> Transform:
    """Subtracts `penalty` from each token that was generated at least once, as OpenAI's API and vLLM do."""
    return PresencePenalty(Setting.real("presence_penalty", penalty))


class PresencePenalty(Historic):
    penalty: Setting

    def apply(self, logits: Logits, context: Context) -> Logits:
        return logits - self.penalty.against(logits) * jnp.minimum(_times_generated(logits, context), 1)


def frequency_penalty(penalty: PerPrompt) -> Transform:
    """Subtracts `penalty` times the number of times that a token was generated, as OpenAI's API and vLLM do."""
    return FrequencyPenalty(Setting.real("frequency_penalty", penalty))


class FrequencyPenalty(Historic):
    penalty: Setting

    def apply(self, logits: Logits, context: Context) -> Logits:
        return logits - self.penalty.against(logits) * _times_generated(logits, context)


def _times_generated(logits: Logits, context: Context) -> Logits:
    generated = context.mask & ~first(context.length - context.num_generated, context.tokens.shape[-1])
    return at_tokens(jnp.zeros_like(logits), context.tokens, generated).add(1, mode="drop")


def no_repeat_ngram(ngram_size: PerPrompt) -> Transform:
    """Bans each token that would complete an n-gram already in the prompt or the output (Paulus et al. 2018).

    0 bans nothing.
    """
    return NoRepeatNgram(Setting.count("no_repeat_ngram's ngram_size", ngram_size))


class NoRepeatNgram(Historic):
    size: Setting

    def apply(self, logits: Logits, context: Context) -> Logits:
        return _ban_ngrams(logits, context, context.tokens, context.mask, self.size.against(logits))


def source_no_repeat_ngram(encoder_ngram_size: PerPrompt) -> Transform:
    """Bans each token that would complete an n-gram of the source. 0 bans nothing.

    This is transformers' `encoder_no_repeat_ngram_size` (Roller et al. 2021). A decoder's source is its prompt.
    """
    return SourceNoRepeatNgram(Setting.count("source_no_repeat_ngram's encoder_ngram_size", encoder_ngram_size))


class SourceNoRepeatNgram(Historic):
    size: Setting

    def apply(self, logits: Logits, context: Context) -> Logits:
        return _ban_ngrams(logits, context, *source_of(context), self.size.against(logits))


def _ban_ngrams(logits: Logits, context: Context, text: Array, mask: Array, size: Array) -> Logits:
    """Bans each token of `text` whose `size - 1` predecessors there are the last tokens of the context."""
    width = text.shape[-1]

    def compare(distance: Array, matches: Array) -> Array:
        agree = jnp.roll(text, distance, axis=-1) == token_back(context, distance)
        return matches & (agree | (distance >= size))

    ends = jnp.broadcast_to(mask & (size > 0) & (jnp.arange(width) >= size - 1), (*logits.shape[:2], width))
    ends = jax.lax.fori_loop(1, jnp.minimum(size.max(), width), compare, ends)
    return at_tokens(logits, text, ends).set(-jnp.inf, mode="drop")
