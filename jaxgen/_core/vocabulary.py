"""The bytes that each token adds to the text."""

import collections
import dataclasses
import functools
import re
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
NEVER_FIRST = b"\xff"
"""Marks a token that may not start the text. UTF-8 never has this byte, and automata skip it except at the start."""

_CONTINUATIONS = bytes(range(0x80, 0xC0))  # In UTF-8, the bytes that begin no character.
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a visible Latin-1 byte as itself, and the other bytes as the code points from 256 up.
_HIDDEN_BYTES = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
_TO_LATIN_1 = dict.fromkeys(_HIDDEN_BYTES, 0x100) | dict(enumerate(_HIDDEN_BYTES, start=0x100))


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The tokens that are text, by id. Special tokens are not.

    Attributes:
        pieces: What each token adds. It may hold part of a character.
        openings: What it adds as the first token, where SentencePiece drops its leading space.
        strips: Whether decoding drops all white space at both ends of the text, as Marian's does.
    """

    pieces: dict[int, bytes]
    openings: dict[int, bytes]
    strips: bool = False

    def has(self, character: str) -> bool:
        """Whether some token holds the character, or some tokens make it up."""
        if character in self._characters:
            return True
        return not "\ud800" <= character <= "\udfff" and self._is_made_of(character.encode(), self._distinct)

    def require_characters(self, text: str, needed_by: str) -> None:
        for character in dict.fromkeys(text):
            if not self.has(character):
                raise ValueError(f"the tokenizer cannot spell {character!r}, which {needed_by} needs")

    def spells(self, text: str) -> bool:
        """Whether some tokens decode to exactly this text."""
        return not text or self._is_made_of(text.encode(), self._distinct_openings)

    def _is_made_of(self, text: bytes, openings: set[bytes]) -> bool:
        """Whether the text is one of `openings` followed by any pieces."""
        cuts = collections.deque([0] if b"" in openings else [], maxlen=self._longest)  # Where a piece could start.
        for end in range(1, len(text) + 1):
            if end - (cuts[-1] if cuts else 0) > self._longest:
                return False
            is_opening = end <= self._longest and text[:end] in openings
            if is_opening or any(text[cut:end] in self._distinct for cut in reversed(cuts)):
                cuts.append(end)
        return len(text) in cuts

    @functools.cached_property
    def marked_pieces(self) -> dict[int, bytes]:
        """The pieces as automata read them.

        An automaton allows for one dropped leading space. A token that changes in any other way when it comes first is
        marked with `NEVER_FIRST`.
        """
        if self.openings is self.pieces:
            return self.pieces
        return {
            index: piece if self.openings[index] == piece.removeprefix(b" ") else NEVER_FIRST + piece
            for index, piece in self.pieces.items()
            if NEVER_FIRST not in piece
        }

    @functools.cached_property
    def missing_bytes(self) -> np.ndarray:
        """As `transforms.thinking_budget` takes them."""
        table = np.zeros(max(self.pieces) + 1, np.int8)
        table[list(self.pieces)] = list(map(_missing_bytes, self.pieces.values()))
        return table

    @functools.cached_property
    def _longest(self) -> int:
        return max(map(len, self.pieces.values()))

    @functools.cached_property
    def _distinct(self) -> set[bytes]:
        return set(self.pieces.values())

    @functools.cached_property
    def _distinct_openings(self) -> set[bytes]:
        return set(self.openings.values())

    @functools.cached_property
    def _characters(self) -> set[str]:
        return set(b"\xff".join(self.pieces.values()).decode(errors="ignore"))


def _missing_bytes(piece: bytes) -> int:
    start = piece.rstrip(_CONTINUATIONS)
    following = min(len(piece) - len(start), 3)
    if not start:
        return -following
    return max(sum(start[-1] >= least for least in (0xC0, 0xE0, 0xF0)) - following, 0)


_cache: weakref.WeakKeyDictionary[Any, tuple[Any, Vocabulary]] = weakref.WeakKeyDictionary()


def vocabulary_of(tokenizer: "PreTrainedTokenizerBase") -> Vocabulary:
    """A tokenizer's vocabulary, which is cached until the tokenizer gains a token."""
    if not hasattr(tokenizer, "all_special_ids"):
        raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")
    added = {} if _is_mistrals(tokenizer) else tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
    version = set(added), special
    if tokenizer not in _cache or _cache[tokenizer][0] != version:
        _cache[tokenizer] = (
            version,
            (_read_mistrals if _is_mistrals(tokenizer) else _read_vocabulary)(tokenizer, special),
        )
    return _cache[tokenizer][1]


def _is_mistrals(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether it wraps mistral-common, which transformers prefers where that is installed."""
    return hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer")


def _read_mistrals(tokenizer: "PreTrainedTokenizerBase", special: set[int]) -> Vocabulary:
    tekken = tokenizer.tokenizer.instruct_tokenizer.tokenizer
    if not hasattr(tekken, "id_to_byte_piece"):
        raise ValueError(
            "a constraint cannot read mistral-common's SentencePiece tokenizers: "
            "load the checkpoint's tokenizer.json, with transformers.PreTrainedTokenizerFast.from_pretrained"
        )
    pieces = {index: tekken.id_to_byte_piece(index) for index in range(tekken.n_words) if index not in special}
    return Vocabulary(pieces, pieces)


def _read_vocabulary(tokenizer: "PreTrainedTokenizerBase", special: set[int]) -> Vocabulary:
    """Learns the tokenizer's conventions from how it joins a few made-up tokens, whatever its class or backend."""

    def join(*tokens: str) -> str:
        return tokenizer.convert_tokens_to_string(list(tokens))

    tokenizer.decode([])  # Marian joins tokens in the language that it last decoded: make that the target's.
    if join("a", "##b</w>", "c") != "a##b</w>c":
        raise ValueError(
            f"{type(tokenizer).__name__} adds or removes text between tokens as it decodes; "
            "constraints and stop_strings need a byte-level BPE or SentencePiece tokenizer"
        )
    to_bytes: Callable[[str], bytes]
    if join("a", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}b") == "a b":
        to_bytes = _byte_level
    else:
        # The mark stands alone, since SentencePiece itself leaves it in a piece that it does not know.
        mark = _SPACE_MARK if join("a", _SPACE_MARK, "b") == "a b" else " "
        to_bytes = functools.partial(_sentencepiece, mark=mark, byte_fallback=join("a", "<0x41>") == "aA")
    ids = tokenizer.target_encoder if getattr(tokenizer, "separate_vocabs", False) else tokenizer.get_vocab()
    tokens = {index: token for token, index in ids.items() if index not in special and token}
    pieces = {index: to_bytes(token) for index, token in tokens.items()}
    if not pieces:
        raise ValueError("the tokenizer has only special tokens")
    if to_bytes is _byte_level or join(_SPACE_MARK, "a") != "a":
        return Vocabulary(pieces, pieces)
    strips = "a" in (join("a", _SPACE_MARK), join(_SPACE_MARK, _SPACE_MARK, "a"))
    if strips or join(f"{_SPACE_MARK * 2}a") == " a":
        return Vocabulary(pieces, {index: piece.removeprefix(b" ") for index, piece in pieces.items()}, strips)
    # The Metaspace decoder, which T5 has, drops every mark of the first token.
    return Vocabulary(pieces, {index: to_bytes(token.replace(_SPACE_MARK, "")) for index, token in tokens.items()})


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # An added token, which is stored as plain text.
        return token.encode()


def _sentencepiece(token: str, mark: str, byte_fallback: bool) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token) if byte_fallback else None
    return bytes.fromhex(byte[1]) if byte else token.replace(mark, " ").encode()
