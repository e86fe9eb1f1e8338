"""What the loop asks of a model and of its cache."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._pytree import PyTree, place_rows, take_hypotheses


class Cache(PyTree):
    """What a model remembers between calls. A subclass is a frozen dataclass and a pytree.

    Every leaf has the prompts on its first axis. The methods here suit leaves shaped `[batch, n, ...]`, such as a
    recurrent state, so such a subclass only declares its fields.
    """

    def fork(self, width: int, slots: int, reorders: bool) -> Self:
        """Turns the cache of the prompts (`n` = 1) into that of `width` hypotheses per prompt.

        Args:
            width: The number of hypotheses per prompt.
            slots: How many more tokens each one may be fed.
            reorders: Whether `follow` will be called.
        """
        return jax.tree.map(lambda leaf: jnp.repeat(leaf, width, axis=1), self)

    def follow(self, parents: Int[Array, "batch n"]) -> Self:
        """Gives each hypothesis the memory of its parent, a hypothesis of the same prompt."""
        return take_hypotheses(self, parents)

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        """Forgets all but the first `lengths` tokens of each prompt's hypotheses. Only a draft needs it."""
        raise TypeError(f"a draft needs a cache that can drop its last tokens, and {type(self).__name__} has no rewind")

    def place(self, row: Int[Array, ""], other: Self) -> Self:
        """Overwrites the rows from `row` on with `other`, whose slots may be fewer. Only `generate_many` needs it."""
        return place_rows(self, row, other)


class Model:
    """The protocol of a model: a pytree whose leaves are its weights. Subclass it, and write three methods.

    Attributes:
        vocab_size: The width of the logits.
        eos_token_id: The default end id or ids.
        pad_token_id: The default filler past a row's end.
        max_positions: The size of the position table. Going past it is an error.
        trained_positions: For a model with no table, the length it was trained on. Going past it warns.
        decoder_start_token_id: The token that an encoder-decoder's output starts from. `None` for a decoder.
        source_vocab_size: The encoder's vocabulary, if it is not the decoder's.
        generation_config: The checkpoint's own generation settings.
    """

    vocab_size: int
    eos_token_id: int | tuple[int, ...] = ()
    pad_token_id: int | None = None
    max_positions: int | None = None
    trained_positions: int | None = None
    decoder_start_token_id: int | None = None
    source_vocab_size: int | None = None
    generation_config: Mapping[str, Any] = MappingProxyType({})

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether `input_ids` is a source for `encode`."""
        return self.decoder_start_token_id is not None

    def encode(self, source: Int[Array, "batch length"], mask: Bool[Array, "batch length"]) -> Any:
        """Encoder-decoders only: reads the right-padded source once. The result is handed to `init_cache`."""
        raise NotImplementedError(f"{type(self).__name__} has a decoder_start_token_id, so it must define encode")

    def init_cache(self, batch: int, slots: int, encoded: Any = None) -> Cache:
        """Makes an empty cache for `batch` prompts of up to `slots` tokens, with one hypothesis each."""
        raise NotImplementedError(f"{type(self).__name__} must define init_cache")

    def __call__(
        self,
        tokens: Int[Array, "batch n new"],
        positions: Int[Array, "batch n new"],
        mask: Bool[Array, "batch n new"],
        cache: Any,
    ) -> tuple[Float[Array, "batch n new hidden"], Cache]:
        """Feeds new tokens to each hypothesis, and returns their hidden states and the cache that includes them.

        Positions count a row's real tokens from 0. Real tokens come first; those whose `mask` is false must leave no
        trace in the cache, and their positions may lie past the position table.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__")

    def logits(self, hidden: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab"]:
        """Projects hidden states onto the vocabulary."""
        raise NotImplementedError(f"{type(self).__name__} must define logits")
