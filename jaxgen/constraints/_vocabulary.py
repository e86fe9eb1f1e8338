"""The bytes that each token adds to the text."""

import dataclasses
import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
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
    """

    pieces: dict[int, bytes]
    openings: dict[int, bytes]

    def has(self, character: str) -> bool:
        """Whether some token holds the character, or some tokens make it up."""
        if character in self._characters:
            return True
        return not "\ud800" <= character <= "\udfff" and _is_made_of(character.encode(), self._distinct, self._distinct)

    def require_characters(self, text: str, needed_by: str) -> None:
        for character in text:
            if not self.has(character):
                raise ValueError(f"the tokenizer cannot spell {character!r}, which {needed_by} needs")

    def spells(self, text: str) -> bool:
        """Whether some tokens decode to exactly this text."""
        return not text or _is_made_of(text.encode(), self._distinct_openings, self._distinct)

    @functools.cached_property
    def _distinct(self) -> set[bytes]:
        return set(self.pieces.values())

    @functools.cached_property
    def _distinct_openings(self) -> set[bytes]:
        return set(self.openings.values())

    @functools.cached_property
    def _characters(self) -> set[str]:
        return set(b"\xff".join(self.pieces.values()).decode(errors="ignore"))


def _is_made_of(text: bytes, openings: set[bytes], pieces: set[bytes]) -> bool:
    cuts = [0] if b"" in openings else []
    for end in range(1, len(text) + 1):
        if text[:end] in openings or any(text[cut:end] in pieces for cut in reversed(cuts)):
            cuts.append(end)
    return len(text) in cuts


_read: weakref.WeakKeyDictionary[Any, tuple[Any, Vocabulary]] = weakref.WeakKeyDictionary()


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Reads a tokenizer, or recalls it if it has gained no token since."""
    if not hasattr(tokenizer, "convert_tokens_to_string"):
        raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")
    added = tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
    version = set(added), special
    if tokenizer not in _read or _read[tokenizer][0] != version:
        _read[tokenizer] = version, read_vocabulary(tokenizer, special)
    return _read[tokenizer][1]


def read_vocabulary(tokenizer: Any, special: set[int]) -> Vocabulary:
    """Learns the tokenizer's conventions from how it joins a few made-up tokens, whatever its class or backend."""

    def join(*tokens: str) -> str:
        return tokenizer.convert_tokens_to_string(list(tokens))

    if join("a", "##b</w>", "c") != "a##b</w>c":
        raise ValueError(
            f"{type(tokenizer).__name__} adds or removes text between tokens as it decodes; "
            "a constraint needs a byte-level BPE or SentencePiece tokenizer"
        )
    to_bytes: Callable[[str], bytes]
    if join("a", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}b") == "a b":
        to_bytes = _byte_level
    else:
        mark = _SPACE_MARK if join("a", f"{_SPACE_MARK}b") == "a b" else " "
        to_bytes = functools.partial(_sentencepiece, mark=mark, byte_fallback=join("a", "<0x41>") == "aA")
    tokens = {index: token for token, index in tokenizer.get_vocab().items() if index not in special and token}
    pieces = {index: to_bytes(token) for index, token in tokens.items()}
    if not pieces:
        raise ValueError("the tokenizer has only special tokens")
    if to_bytes is _byte_level or join(f"{_SPACE_MARK}a") != "a":
        return Vocabulary(pieces, pieces)
    if join(f"{_SPACE_MARK * 2}a") == " a":
        return Vocabulary(pieces, {index: piece.removeprefix(b" ") for index, piece in pieces.items()})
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
