"""llguidance's parsers for the texts of a run, which the device knows only by their hashes."""

import collections
import concurrent.futures
import functools
import hashlib
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import llguidance
import numpy as np

from jaxgen._core.vocabulary import Vocabulary

LONGEST_GRAMMAR, MOST_SECONDS = 2**18, 5
_OPTIONS = '\n%llguidance {"no_forcing": true}'  # Otherwise only the tokenizer's own spelling of a text is allowed.
_LEAST_KEPT, _KEPT_PER_ROW = 256, 16


def as_lark(text: str) -> bytes:
    """A grammar in either syntax, as llguidance takes it."""
    if (size := len(text.encode(errors="replace"))) > LONGEST_GRAMMAR:
        raise ValueError(f"the grammar has {size:,} bytes, and the limit is {LONGEST_GRAMMAR:,}")
    return _within_time(lambda: (llguidance.grammar_from("grammar", text) + _OPTIONS).encode())


def first_hash(source: bytes) -> np.ndarray:
    """The hash of the empty text under this grammar."""
    return np.frombuffer(hashlib.sha256(source).digest()[:8], np.uint32)


def next_hash(before: Any, token: Any) -> Any:
    """The hash of a text with one more token, from `[..., 2]` and `[...]` uint32 arrays of NumPy or of JAX."""
    mixed = before ^ (token[..., None] + 1) * np.array([1, 0], np.uint32)
    for half in ([0, 1], [1, 0], [0, 1], [1, 0]):  # The rounds of a Feistel network, which loses no bit.
        other = mixed[..., ::-1] * np.uint32(0x85EBCA6B)
        other = (other ^ (other >> 15)) * np.uint32(0xC2B2AE35)
        mixed = mixed ^ (other ^ (other >> 13)) * np.array(half, np.uint32)
    return mixed


class Text(NamedTuple):
    """A hypothesis's new tokens: how many, the last, its hash, and the hash without that last one."""

    tokens: int
    token: int
    key: bytes
    parent: bytes


class _Seen(NamedTuple):
    """A text that a parser has read. The parser may have read on since, and is `None` if no match can follow."""

    mask: np.ndarray
    parser: "_Parser | None"
    consumed: int


class _Parser:
    def __init__(self, matcher: llguidance.LLMatcher, consumed: int = 0) -> None:
        self.matcher, self.consumed = matcher, consumed


class Parsers:
    """The parsers for one vocabulary. Each follows its text from token to token, and is copied only where texts part.

    Attributes:
        size: The ids that a mask covers. Its bit with this index says whether the text is complete.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.size, self._vocabulary = max(vocabulary.pieces) + 1, vocabulary
        self.mask_bytes, self._tokenizer = self.size // 8 + 1, self._tokenizer_of(vocabulary.pieces)
        self._seen: collections.OrderedDict[bytes, _Seen] = collections.OrderedDict()
        self._lock, self._kept = threading.Lock(), _LEAST_KEPT

    def check(self, source: bytes) -> None:
        """Raises with llguidance's reason if it cannot serve this grammar."""

        def reason() -> str:
            matcher = self._matcher(self._tokenizer, source)
            matcher.compute_bitmask()
            return matcher.get_error()

        if error := _within_time(reason):
            raise ValueError(f"llguidance refuses the grammar: {error.strip():.1000}")

    def masks(self, texts: list[Text], whole: Callable[[int], tuple[bytes, np.ndarray]]) -> np.ndarray:
        """The bits of the tokens that may follow each text.

        `whole` gives the grammar and the tokens of the text with an index. It is asked only about a text whose start
        has not been seen, or has been forgotten.
        """
        with self._lock:
            self._kept = max(self._kept, _KEPT_PER_ROW * len(texts))
            masks = np.stack([self._find(text, functools.partial(whole, at)).mask for at, text in enumerate(texts)])
            while len(self._seen) > self._kept:
                self._seen.popitem(last=False)
        return masks

    def _find(self, text: Text, whole: Callable[[], tuple[bytes, np.ndarray]]) -> _Seen:
        if (seen := self._seen.pop(text.key, None)) is None:
            if text.tokens and (parent := self._seen.get(text.parent)) is not None:
                seen = self._after(parent, text.token, is_first=text.tokens == 1)
            elif (seen := self._from_the_start(text.key, *whole())) is None:
                return self._dead_end
        self._seen[text.key] = seen
        return seen

    def _from_the_start(self, key: bytes, source: bytes, tokens: np.ndarray) -> _Seen | None:
        """`None` if these tokens are not the text, as in a lane that holds no hypothesis."""
        if functools.reduce(next_hash, tokens.astype(np.uint32)[:, None], first_hash(source)[None]).tobytes() != key:
            return None
        matcher = self._matcher(self._tokenizer, source)
        if not len(tokens):
            return _Seen(self._first_mask(matcher, source), _Parser(matcher), 0)
        ids = [id for at, token in enumerate(tokens.tolist()) for id in self._ids(token, is_first=not at)]
        return self._reached(_Parser(matcher, len(ids))) if matcher.consume_tokens(ids) else self._dead_end

    def _after(self, parent: _Seen, token: int, *, is_first: bool) -> _Seen:
        if parent.parser is None or not (token < self.size and parent.mask[token // 8] >> token % 8 & 1):
            return self._dead_end
        parser, ids = parent.parser, self._ids(token, is_first=is_first)
        if parser.consumed != parent.consumed:  # It has gone on with a sibling.
            parser = _Parser(parser.matcher.deep_copy(), parent.consumed)
            parser.matcher.rollback(parent.parser.consumed - parent.consumed)
        parser.consumed += len(ids)
        return self._reached(parser) if parser.matcher.consume_tokens(ids) else self._dead_end

    def _reached(self, parser: _Parser) -> _Seen:
        mask = self._mask(parser.matcher)
        return self._dead_end if parser.matcher.is_error() else _Seen(mask, parser, parser.consumed)

    def _mask(self, matcher: llguidance.LLMatcher) -> np.ndarray:
        return np.frombuffer(matcher.compute_bitmask(), np.uint8, self.mask_bytes)

    @property
    def _dead_end(self) -> _Seen:
        return _Seen(np.zeros(self.mask_bytes, np.uint8), None, 0)

    def _ids(self, token: int, *, is_first: bool) -> list[int]:
        """What llguidance is given for a token. A first one may lose its space, and is then given byte by byte."""
        opening = self._vocabulary.openings.get(token)
        if not is_first or opening is None or opening == self._vocabulary.pieces[token]:
            return [min(token, self.size)]
        return [self.size + 1 + byte for byte in opening]

    def _first_mask(self, matcher: llguidance.LLMatcher, source: bytes) -> np.ndarray:
        if self._vocabulary.openings is self._vocabulary.pieces:
            return self._mask(matcher)
        bits = np.unpackbits(self._mask(self._matcher(self._first_tokenizer, source)), bitorder="little")
        bits[[token for token, opening in self._vocabulary.openings.items() if not opening]] = 1
        return np.packbits(bits, bitorder="little")

    @functools.cached_property
    def _first_tokenizer(self) -> llguidance.LLTokenizer:
        return self._tokenizer_of(self._vocabulary.openings)

    def _tokenizer_of(self, pieces: Mapping[int, bytes]) -> llguidance.LLTokenizer:
        """The ids that are text, then an end token, then each byte. llguidance marks other tokens with the byte 255."""
        tokens = [pieces.get(token) or b"\xff<%d>" % token for token in range(self.size + 1)]
        tokens += [bytes([byte]) for byte in range(256)]
        described = _Described(eos_token_id=self.size, bos_token_id=None, tokens=tokens)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(described))

    @staticmethod
    def _matcher(tokenizer: llguidance.LLTokenizer, source: bytes) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(tokenizer, source.decode(), log_level=0)


class _Described(types.SimpleNamespace):
    """A tokenizer, as llguidance's wrapper reads one. It spells a text byte by byte."""

    def __call__(self, text: bytes) -> list[int]:
        return [self.eos_token_id + 1 + byte for byte in text]


def _within_time(work: Callable[[], Any]) -> Any:
    """llguidance bounds its own work, so a thread that is given up on soon ends."""
    done: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return done.result(MOST_SECONDS)
    except TimeoutError:
        raise ValueError(f"the grammar takes more than the limit of {MOST_SECONDS} seconds to build") from None
