"""Bans and biases for given tokens and sequences of tokens."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgen._arguments import check_in_vocabulary, token_ids
from jaxgen._buckets import power_of_two
from jaxgen._pytree import static
from jaxgen.transforms._base import Logits, Setup, Transform
from jaxgen.transforms._builtin import Historic, at_tokens, token_back
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import Setting
from jaxgen.transforms._token_sets import TokenSet, pad_rows


def suppress_tokens(suppress_tokens: Any) -> Transform:
    """Sets the logits of these ids to `-inf` at every step, as in transformers. Takes one list, or one per prompt."""
    return Suppress(TokenSet.of("suppress_tokens", suppress_tokens), inverted=False)


def allow_tokens(allow_tokens: Any) -> Transform:
    """Sets the logits of all other ids, end ids included, to `-inf`. Takes one list, or one per prompt."""
    return Suppress(TokenSet.of("allow_tokens", allow_tokens), inverted=True)


class Suppress(Transform):
    tokens: TokenSet
    inverted: bool = static()

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        return jnp.where(self.tokens.against(logits) ^ self.inverted, -jnp.inf, logits)

    def check(self, setup: Setup) -> None:
        self.tokens.check(setup)


def suppress_at_start(begin_suppress_tokens: Any) -> Transform:
    """Sets the logits of these ids to `-inf` for the first new token, as transformers' `begin_suppress_tokens` does."""
    return SuppressAtStart(TokenSet.of("begin_suppress_tokens", begin_suppress_tokens))


class SuppressAtStart(Historic):
    tokens: TokenSet
    after_forced_first: bool = static(default=False)

    def apply(self, logits: Logits, context: Context) -> Logits:
        # A token that `force_first` forces is no choice, so in a config the start is the token after it.
        delay = self.after_forced_first & (context.length - context.num_generated == 1)
        return jnp.where((context.num_generated == delay)[..., None] & self.tokens.against(logits), -jnp.inf, logits)

    def check(self, setup: Setup) -> None:
        self.tokens.check(setup)


def sequence_bias(sequence_bias: Mapping[tuple[int, ...], Any] | Iterable[Sequence[Any]]) -> Transform:
    """Adds a sequence's bias to its last token wherever the history ends with the rest of it, as in transformers.

    Takes `{(id, ...): bias}` or `[[[id, ...], bias], ...]`. A bias is a number, `-inf`, or one of those per prompt.
    """
    biases = {}
    for pair in sequence_bias.items() if isinstance(sequence_bias, Mapping) else sequence_bias:
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise TypeError(f"sequence_bias must hold pairs of a sequence of ids and a bias, got {pair!r}")
        bias = np.asarray(pair[1])
        if bias.dtype.kind not in "if" or bias.ndim > 1 or not np.all(bias < math.inf):
            raise ValueError(f"a bias in sequence_bias must be a number, -inf, or one per prompt, got {pair[1]!r}")
        biases[_sequence("sequence_bias", pair[0])] = bias
    return SequenceBias.of("sequence_bias", biases, spares_ends=False)


def bad_words(bad_words_ids: Iterable[Sequence[int]]) -> Transform:
    """Bans the last token of a sequence of ids wherever the history ends with the rest of it.

    As in transformers, a word that is just an end id is not banned; use `min_new_tokens` or `suppress_tokens`.
    """
    banned = {_sequence("bad_words_ids", word): np.asarray(-math.inf) for word in bad_words_ids}
    return SequenceBias.of("bad_words_ids", banned, spares_ends=True)


def _sequence(name: str, ids: Any) -> tuple[int, ...]:
    if isinstance(ids, numbers.Number | str) or not len(ids):
        raise ValueError(f"each sequence in {name} must be a list of one or more ids, got {ids!r}")
    return token_ids(name, ids)


class SequenceBias(Historic):
    backwards: Int[Array, "sequences longest"]  # Last token first; -1 is filler.
    biases: Float[Array, "*batch sequences"]
    name: str = static()
    spares_ends: bool = static()

    @classmethod
    def of(cls, name: str, biases: dict[tuple[int, ...], np.ndarray], spares_ends: bool) -> "SequenceBias":
        spare = power_of_two(len(biases), 8) - len(biases)
        if len({bias.shape for bias in biases.values()} - {()}) > 1:
            raise ValueError(f"the per-prompt biases of {name} differ in length")
        values: Any = np.stack(np.broadcast_arrays(*biases.values(), *[0.0] * spare), axis=-1).astype(np.float32)
        return cls(pad_rows([ids[::-1] for ids in biases] + [()] * spare), values, name, spares_ends)

    def apply(self, logits: Logits, context: Context) -> Logits:
        last, before = self.backwards[:, 0], self.backwards[:, 1:]
        history = token_back(context, jnp.arange(1, self.backwards.shape[1]))
        matches: Bool[Array, "batch n sequences"] = ((before < 0) | (before == history[:, :, None])).all(axis=-1)
        if self.spares_ends:
            matches &= (before[:, 0] >= 0) | ~jnp.isin(last, context.eos_token_ids)
        biases = jnp.broadcast_to(self.biases[..., None, :], matches.shape).astype(logits.dtype)
        return at_tokens(logits, last, matches & (last >= 0)).add(biases, mode="drop")

    def check(self, setup: Setup) -> None:
        check_in_vocabulary(self.name, self.backwards, setup.vocab_size)
        Setting(np.empty(self.biases.shape[:-1]), self.name).check(setup.batch_size)
