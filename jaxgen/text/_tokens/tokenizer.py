"""A transformers tokenizer, with its habits made explicit."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxgen._core.vocabulary import Vocabulary, vocabulary_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Tokenizer:
    """What a tokenizer does at this moment. Its owner may add tokens or change its language, so each call makes one.

    Attributes:
        processor: The transformers processor that prepares images, if there is one.
        prefix: The special ids that it puts before a text.
        suffix: Those that it puts after.
        special: The text of each special id.
        added: The id of each token that is never split, special or not, by its text.
        tidies: Whether its `decode` takes out the space before punctuation.
    """

    def __init__(self, wrapped: "PreTrainedTokenizerBase", processor: Any = None) -> None:
        if not (hasattr(wrapped, "all_special_ids") and callable(wrapped)):
            raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(wrapped).__name__}")
        self.wrapped, self.processor = wrapped, processor
        self.special: dict[int, str] = dict(zip(wrapped.all_special_ids, wrapped.all_special_tokens, strict=True))
        self.added = {text: id for id, text in self.special.items()}
        if isinstance(added := wrapped.added_tokens_decoder, Mapping):  # Mistral's own backend has none.
            self.added |= {token.content: id for id, token in added.items()}
            self.special |= {id: token.content for id, token in added.items() if token.special}

        ordinary = (id for id in reversed(range(wrapped.vocab_size)) if id not in self.special and self.has(id))
        probe = self.decode(list(itertools.islice(ordinary, 8)))
        bare, whole = self.encode(probe), wrapped(probe)["input_ids"]
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
        self.prefix: list[int] = whole[:start]
        self.suffix: list[int] = whole[start + len(bare) :]
        self.tidies = bool(wrapped.clean_up_tokenization_spaces) and (
            wrapped.decode(spaced := self.encode("a . b")) != self.decode(spaced)
        )

    @functools.cached_property
    def vocabulary(self) -> Vocabulary | None:
        """The bytes of its tokens, unless those depend on their neighbours."""
        try:
            return vocabulary_of(self.wrapped)
        except ValueError:
            return None

    def has(self, token: int) -> bool:
        """Whether it can decode this id. A model's vocabulary is often larger than its tokenizer's."""
        try:
            return self.wrapped.convert_ids_to_tokens(token) is not None
        except (LookupError, ValueError):
            return False

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone."""
        return self.wrapped(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode_from_start(self, text: str) -> list[int]:
        """The ids of the text after the prefix, which a text that was made by a chat template may have already."""
        ids = self.encode(text)
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids

    def encode_after(self, before: Sequence[int], text: str) -> list[int]:
        """The ids of a text that follows these tokens and leaves them as they are."""
        # At the start of a text SentencePiece would add a space.
        for lead in (self.decode(before[-1:]), "\n"):
            alone, joint = self.encode(lead), self.encode(lead + text)
            if alone and joint[: len(alone)] == alone:
                return joint[len(alone) :]
        return self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, with nothing skipped or tidied."""
        return self.wrapped.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def reads_alike(self, other: "Tokenizer", ids: Sequence[int]) -> bool:
        """Whether these ids are the same text to both."""
        if self.wrapped is other.wrapped:
            return True
        return self.wrapped.vocab_size == other.wrapped.vocab_size and self.decode(ids) == other.decode(ids)
