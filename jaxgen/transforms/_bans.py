"""Bans and biases for given tokens and sequences of tokens."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from jaxgen._core.arguments import check_in_vocabulary, is_traced, token_ids
from jaxgen._core.buckets import power_of_two
from jaxgen._core.pytree import static
from jaxgen.transforms._base import Logits, Setup, Transform
from jaxgen.transforms._builtin import Builtin, Historic, at_tokens, token_back
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import check_rows
from jaxgen.transforms._token_sets import TokenSet, is_collection, pad_rows


def suppress_tokens(suppress_tokens: ArrayLike) -> Transform:
    """Sets the logits of these ids to `-inf` at every step, as in transformers. Takes one list, or one per prompt."""
    return Suppress(TokenSet.of("suppress_tokens", suppress_tokens), inverted=False)


def allow_tokens(allow_tokens: ArrayLike) -> Transform:
    """Sets the logits of all other ids, end ids included, to `-inf`. Takes one list, or one per prompt."""
    return Suppress(TokenSet.of("allow_tokens", allow_tokens), inverted=True)


class Suppress(Builtin):
    tokens: TokenSet
    inverted: bool = static()

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        return jnp.where(self.tokens.against(logits) ^ self.inverted, -jnp.inf, logits)

    def check(self, setup: Setup) -> None:
        self.tokens.check(setup)


def suppress_at_start(begin_suppress_tokens: ArrayLike) -> Transform:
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
    pairs = sequence_bias.items() if isinstance(sequence_bias, Mapping) else _listed("sequence_bias", sequence_bias)
    for pair in pairs:
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise TypeError(f"sequence_bias must hold pairs of a sequence of ids and a bias, got {pair!r}")
        biases[_sequence("sequence_bias", pair[0])] = _bias(pair[1])
    return SequenceBias.of("sequence_bias", biases, spares_ends=False)


def bad_words(bad_words_ids: Iterable[Any]) -> Transform:
    """Bans the last token of a sequence of ids wherever the history ends with the rest of it.

    Takes `[[id, ...], ...]`, or one such list per prompt. As in transformers, a word that is just an end id is not
    banned; use `min_new_tokens` or `suppress_tokens`.
    """
    name = "bad_words_ids"
    words = _listed(name, bad_words_ids)
    if not any(is_collection(word) and any(map(is_collection, word)) for word in words):
        return SequenceBias.of(name, {_sequence(name, word): -math.inf for word in words}, spares_ends=True)
    biases: dict[tuple[int, ...], Any] = {}
    for prompt, own_words in enumerate(words):
        for word in _listed(name, own_words):
            biases.setdefault(_sequence(name, word), np.zeros(len(words)))[prompt] = -math.inf
    return SequenceBias.of(name, biases, spares_ends=True)


def _listed(name: str, value: Any) -> list[Any]:
    if not is_collection(value):
        raise TypeError(f"{name} must be a list, got {value!r}")
    return list(value)


def _sequence(name: str, ids: object) -> tuple[int, ...]:
    if is_traced(ids):
        raise TypeError(f"the ids in {name} must be known on the host: build the transform outside jax.jit")
    if not is_collection(ids) or not (sequence := token_ids(name, ids)):
        raise ValueError(f"each sequence in {name} must be a list of one or more ids, got {ids!r}")
    return sequence


def _bias(value: object) -> Any:
    bias = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    is_number = jnp.issubdtype(bias.dtype, jnp.integer) or jnp.issubdtype(bias.dtype, jnp.floating)
    if not is_number or bias.ndim > 1 or not (is_traced(bias) or np.all(bias < math.inf)):
        raise ValueError(f"a bias in sequence_bias must be a number, -inf, or one per prompt, got {value!r}")
    return bias


class SequenceBias(Historic):
    backwards: Int[Array, "sequences longest"]  # Last token first; -1 is padding.
    biases: Float[Array, "*batch sequences"]
    name: str = static()
    spares_ends: bool = static()

    @classmethod
    def of(cls, name: str, biases: dict[tuple[int, ...], Any], spares_ends: bool) -> "SequenceBias":
        if len(shapes := {np.shape(bias) for bias in biases.values()} - {()}) > 1:
            raise ValueError(f"the per-prompt biases of {name} differ in length: {sorted(shapes)}")
        rows = next(iter(shapes), ())
        spare = power_of_two(len(biases), 8) - len(biases)
        xp: Any = jnp if is_traced(list(biases.values())) else np
        values = xp.stack([xp.broadcast_to(bias, rows) for bias in [*biases.values(), *[0.0] * spare]], axis=-1)
        backwards = pad_rows([ids[::-1] for ids in biases] + [()] * spare)
        return cls(backwards, values.astype(np.float32), name, spares_ends)

    def apply(self, logits: Logits, context: Context) -> Logits:
        self.check(Setup(logits.shape[-1], (), len(logits)))
        last, before = self.backwards[:, 0], self.backwards[:, 1:]
        history = token_back(context, jnp.arange(1, self.backwards.shape[1]))
        matches: Bool[Array, "batch n sequences"] = ((before < 0) | (before == history[:, :, None])).all(axis=-1)
        if self.spares_ends:
            matches &= (before[:, 0] >= 0) | ~jnp.isin(last, context.eos_token_ids)
        biases = jnp.broadcast_to(self.biases[..., None, :], matches.shape).astype(logits.dtype)
        return at_tokens(logits, last, matches & (last >= 0)).add(biases, mode="drop")

    def check(self, setup: Setup) -> None:
        check_in_vocabulary(self.name, self.backwards, setup.vocab_size)
        check_rows(self.name, self.biases.shape[:-1], setup.batch_size)
