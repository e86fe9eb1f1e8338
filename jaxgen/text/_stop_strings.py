"""Finds stop strings on the device, in the bytes that the newest tokens spell."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from jaxgen._core.buckets import power_of_two
from jaxgen._core.pytree import PyTree, first
from jaxgen._core.vocabulary import vocabulary_of
from jaxgen.text._prompts.chats import require_unicode
from jaxgen.text._rules import string_list
from jaxgen.text._tokens.tokenizer import Tokenizer
from jaxgen.transforms._context import Context

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NO_BYTE, _ANY_BYTE = -1, -2


def stop_strings(tokenizer: "PreTrainedTokenizerBase", strings: str | Iterable[str]) -> "StopStrings":
    """Makes a `stop_when` that ends a hypothesis with the token that completes one of the strings.

    It runs inside the compiled loop, so it serves `jax.jit`, beam search and `generate_many`. Only the new text is
    searched, as its tokens spell it: before any clean-up of spaces, and without special tokens. A special token ends a
    hypothesis if it is one of the strings. Up to 4 strings of up to 16 bytes share one compilation.

    Args:
        tokenizer: The model's transformers tokenizer, with byte-level BPE or SentencePiece.
        strings: One or several.

    Example:
        ```python
        stop = jaxgen.text.stop_strings(tokenizer, [".", "END"])
        out = decode.generate(model, [[464, 3290]], max_new_tokens=32, stop_when=stop)
        ```
    """
    texts = string_list("strings", strings)
    stops, vocabulary = [require_unicode(text).encode() for text in texts], vocabulary_of(tokenizer)
    named = [token for token, text in Tokenizer(tokenizer).special.items() if text in texts]
    # One more id, with no text, stands for those that the model has beyond the tokenizer's.
    size = max(len(tokenizer), max(vocabulary.pieces) + 1, *(token + 1 for token in named)) + 1
    pieces = [table.get(token, b"") for table in (vocabulary.pieces, vocabulary.openings) for token in range(size)]

    holds_stop = np.zeros(2 * size, bool)
    for stop in stops:
        holds_stop |= [stop in piece for piece in pieces]
    holds_stop.reshape(2, size)[:, named] = True
    width = power_of_two(max(map(len, stops), default=0), 16)
    padded = np.full((power_of_two(len(stops), 4), width), _ANY_BYTE, np.int16)
    for row, stop in zip(padded, stops, strict=False):
        row[: len(stop)] = list(stop)
    edges = np.cumsum([0, *map(len, pieces)], dtype=np.int32)
    return StopStrings(*jax.device_put((np.frombuffer(b"".join(pieces), np.uint8), edges, holds_stop, padded)))


class StopStrings(PyTree):
    """A stop string lies inside the newest token, which a table says, or across its start, where bytes are compared.

    Each token has two pieces. The second half of the tables has what it spells as the first token of a text.

    Attributes:
        spelling: The bytes of all the pieces, joined.
        edges: Where each one starts, and where the last ends.
        holds_stop: Whether a piece has a whole stop string in it.
        stops: The bytes of each stop string.
    """

    spelling: UInt8[Array, " bytes"]
    edges: Int[Array, " pieces+1"]
    holds_stop: Bool[Array, " pieces"]
    stops: Int[Array, "stops width"]

    takes_padding = True

    def __call__(self, context: Context) -> Bool[Array, "batch n"]:
        is_new = context.mask & ~first(context.length - context.num_generated, context.tokens.shape[-1])
        return jnp.vectorize(self._ends, signature="(t),(t),(t),()->()")(
            context.tokens, context.mask, is_new, context.length - 1
        )

    def _ends(self, tokens: Array, is_real: Array, is_new: Array, newest: Array) -> Array:
        """For one hypothesis."""
        size, width = len(self.holds_stop) // 2, self.stops.shape[1]
        tokens = jnp.minimum(tokens, size - 1)
        has_text = is_real & (self.edges[tokens + 1] > self.edges[tokens])
        pieces = tokens + size * (jnp.cumsum(has_text) == has_text)
        lengths = (self.edges[pieces + 1] - self.edges[pieces]) * is_new
        ends = jnp.cumsum(lengths)

        # The bytes of the new text on either side of the newest token's start.
        places = ends[newest] - lengths[newest] + jnp.arange(-width, width)
        owners = jnp.minimum((ends <= places[:, None]).sum(axis=1), newest)
        around = self.spelling[self.edges[pieces[owners] + 1] - ends[owners] + places].astype(jnp.int16)
        around = jnp.where((places >= 0) & (places < ends[newest]), around, _NO_BYTE)

        begins, is_byte = jnp.arange(width), self.stops != _ANY_BYTE
        agrees = (around[begins[:, None, None] + begins] == self.stops) | ~is_byte
        crosses = begins[:, None] + is_byte.sum(axis=1) > width
        return is_new[newest] & (self.holds_stop[pieces[newest]] | (agrees.all(axis=-1) & crosses).any())
