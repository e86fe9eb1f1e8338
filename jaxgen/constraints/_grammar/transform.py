"""The transform that masks the logits by a grammar. It is the one part of a step that calls the host."""

import functools
import math
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxgen._core.buckets import power_of_two
from jaxgen._core.pytree import static, where_rows
from jaxgen._core.types import Tensor
from jaxgen._core.vocabulary import Vocabulary
from jaxgen.constraints._grammar.parsers import Parsers, Text, as_lark, first_hash, next_hash
from jaxgen.transforms import Context, Setup, Transform
from jaxgen.transforms._after import state_of
from jaxgen.transforms._base import Logits
from jaxgen.transforms._builtin import is_among

_LEAST_BYTES = 4096
_lock = threading.Lock()


class _Place(NamedTuple):
    """The fields of a `Text`, and the length of the context that it ends with."""

    tokens: Int[Array, "batch n"]
    token: Int[Array, "batch n"]
    key: UInt32[Array, "batch n 2"]
    parent: UInt32[Array, "batch n 2"]
    length: Int[Array, "batch n"]


class Grammar(Transform):
    """The grammar's text is a leaf, so another grammar compiles nothing and the call of the host is a pure function."""

    source: UInt32[Tensor, " words"]  # Padded with zeros.
    first_key: UInt32[Tensor, " 2"]
    parsers: Parsers = static()

    spells_text = True
    takes_padding = True
    fewest_tokens = 1

    @classmethod
    def of(cls, text: str, vocabulary: Vocabulary) -> "Grammar":
        with _lock:  # One for each vocabulary, which keeps it.
            parsers = vars(vocabulary).get("_parsers") or vars(vocabulary).setdefault("_parsers", Parsers(vocabulary))
        parsers.check(source := as_lark(text))
        words = np.frombuffer(source.ljust(power_of_two(len(source), _LEAST_BYTES), b"\0"), np.uint32)
        return cls(words, first_hash(source), parsers)

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        place, size, vocab = state_of("a grammar", context), self.parsers.size, logits.shape[-1]
        numbers = jnp.stack([place.length, place.tokens, place.token], axis=-1).astype(jnp.uint32)
        bits = jax.pure_callback(
            functools.partial(_masks, self.parsers),
            jax.ShapeDtypeStruct((*place.tokens.shape, self.parsers.mask_bytes), jnp.uint8),
            jnp.concatenate([numbers, place.key, place.parent], axis=-1),
            context.tokens,
            jnp.asarray(self.source)[(None,) * place.tokens.ndim],
            vmap_method="expand_dims",
        )
        allowed = jnp.unpackbits(bits, axis=-1, bitorder="little") > 0
        as_text = jnp.pad(allowed[..., :size], [(0, 0)] * place.tokens.ndim + [(0, vocab - size)])
        allowed = jnp.where(is_among(context.eos_token_ids, vocab), allowed[..., size, None], as_text)
        return jnp.where(allowed, logits, -jnp.inf)

    def init(self, context: Context) -> _Place:
        zeros, key = jnp.zeros_like(context.length), jnp.broadcast_to(self.first_key, (*context.length.shape, 2))
        return _Place(zeros, zeros, key, key, context.length)

    def update(self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context) -> _Place:
        old = context.state
        new = _Place(old.tokens + 1, tokens, next_hash(old.key, tokens.astype(jnp.uint32)), old.key, context.length)
        is_end = (tokens[..., None] == context.eos_token_ids).any(axis=-1)
        return where_rows((context.length > old.length) & ~is_end, new, old)

    def check(self, setup: Setup) -> None:
        if self.parsers.size > setup.vocab_size:
            raise ValueError(
                f"the grammar's tokenizer has text at id {self.parsers.size - 1}, but the model's ids are 0 to "
                f"{setup.vocab_size - 1}: build the grammar with the model's own tokenizer"
            )
        if jax.process_count() > 1:
            raise ValueError("a grammar does not work on several hosts, since one host computes its masks; use a regex")


def _masks(parsers: Parsers, places: Any, tokens: Any, sources: Any) -> np.ndarray:
    """Each argument has the same leading axes, or 1 in place of one."""
    rows = np.broadcast_shapes(places.shape[:-1], tokens.shape[:-1], sources.shape[:-1])
    flat = np.broadcast_to(np.asarray(places), (*rows, places.shape[-1])).reshape(math.prod(rows), -1)

    def whole(at: int) -> tuple[bytes, np.ndarray]:
        index, (length, count) = np.unravel_index(at, rows), flat[at, :2].tolist()
        source, text = (np.broadcast_to(np.asarray(x), (*rows, x.shape[-1]))[index] for x in (sources, tokens))
        return source.tobytes().rstrip(b"\0"), text[max(length - count, 0) : length]

    texts = [Text(int(row[1]), int(row[2]), row[3:5].tobytes(), row[5:].tobytes()) for row in flat]
    return parsers.masks(texts, whole).reshape(*rows, -1)
