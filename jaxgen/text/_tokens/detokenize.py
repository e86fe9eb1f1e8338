"""Turns tokens into text one at a time, in time linear in their number."""

import re
from collections.abc import Sequence

from jaxgen.text._tokens.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_BYTES_PER_CHARACTER = 4
_LONGEST_WINDOW = 24

# Every unfinished form of what transformers' clean-up rewrites: " .", " ' ", " n't", " 've", " 're" and the like.
_MAY_BE_TIDIED = re.compile(r" [ 'nvr]*\Z")


class Detokenizer:
    """Gives each token its piece of the text. The pieces, joined, are what the tokenizer decodes from all the tokens.

    A token's text depends on its neighbours, so each is decoded at the end of a short window of those before it.
    A character that spans tokens belongs to the last of them.

    Attributes:
        pieces: The text of each token so far.
        settled: How many of them are final.
    """

    def __init__(
        self, tokenizer: Tokenizer, after: Sequence[int] = (), *, skip_special: bool = True, tidy: bool = True
    ) -> None:
        self.pieces: list[str] = []
        self.settled = 0
        self._tokenizer, self._skip_special, self._tidy = tokenizer, skip_special, tidy and tokenizer.tidies
        self._may_be_tidied = False
        self._held = ""  # What the window's last bytes decode to, while they may be the start of a character.
        self._newest = 0  # The last token that has text.
        self._anchor = self._last_whole_tokens(after)
        self._pending: list[int] = []
        self._seen = tokenizer.decode(self._anchor)

    def push(self, token: int) -> None:
        """Adds a token."""
        piece = ""
        if self._has_text(token):
            if self._held and not self._tidy:
                self.settled = len(self.pieces)
            self._newest, piece = len(self.pieces), self._read(token)
        self.pieces.append(piece)
        if self._tidy:
            self._may_be_tidied = bool(_MAY_BE_TIDIED.search(" " * self._may_be_tidied + piece))
        if not self._held and not self._may_be_tidied:
            self._settle()

    def close(self) -> None:
        """Settles every piece, since no token follows."""
        if self._held:
            self.pieces[self._newest] += self._held
            self._held = ""
        self._settle()

    def _has_text(self, token: int) -> bool:
        return self._tokenizer.has(token) and not (self._skip_special and token in self._tokenizer.special)

    def _last_whole_tokens(self, tokens: Sequence[int]) -> list[int]:
        """The shortest end of the tokens that does not begin inside a character."""
        end = [token for token in tokens[-_LONGEST_WINDOW:] if self._has_text(token)]
        tails = (end[-count:] for count in range(1, _BYTES_PER_CHARACTER + 1))
        return next((tail for tail in tails if not self._tokenizer.decode(tail).startswith(_BROKEN)), end[-1:])

    def _read(self, token: int) -> str:
        self._pending.append(token)
        text = self._tokenizer.decode(self._anchor + self._pending)
        if not text.startswith(self._seen):
            # With byte fallback, one unfinished character spoils the whole run of bytes that it is in.
            self._anchor, self._seen, text = [], "", self._tokenizer.decode(self._pending)
        new = text[len(self._seen) :]
        if not new and not self._held:
            return ""  # Marian's tokenizer strips its text, so a space shows only once a word follows it.
        if not new.endswith(_BROKEN):
            self._anchor, self._pending, self._held = self._pending, [], ""
            self._seen = self._tokenizer.decode(self._anchor)
        elif len(self._pending) < _LONGEST_WINDOW:
            whole = new.rstrip(_BROKEN)
            new, self._held, self._seen = whole, new[len(whole) :], self._seen + whole
        else:
            # No token has ended on a whole character for a long time. Only the last character can still be mended.
            self._anchor, self._pending = [], self._pending[-_BYTES_PER_CHARACTER:]
            new, self._held, self._seen = new[:-1], _BROKEN, self._tokenizer.decode(self._pending)[:-1]
        return new

    def _settle(self) -> None:
        if self._tidy:
            fresh = self.pieces[self.settled :]
            self.pieces[self.settled :] = _share(self._tokenizer.wrapped.clean_up_tokenization("".join(fresh)), fresh)
        self.settled = len(self.pieces)


def _share(tidied: str, pieces: list[str]) -> list[str]:
    """Cuts a text into the pieces that it was made from by leaving characters out."""
    shares, end = [], 0
    for piece in pieces:
        start = end
        for character in piece:
            end += tidied.startswith(character, end)
        shares.append(tidied[start:end])
    return shares


def token_texts(tokenizer: Tokenizer, tokens: Sequence[int], after: Sequence[int]) -> list[str]:
    """The text of each token as it was written, special tokens included."""
    # After nothing but a start token, a leading space is SentencePiece's own.
    after = () if all(token in tokenizer.special for token in after) else after
    detokenizer = Detokenizer(tokenizer, after, skip_special=False, tidy=False)
    for token in tokens:
        detokenizer.push(token)
    detokenizer.close()
    return detokenizer.pieces


def texts_in_place(
    tokenizer: Tokenizer, others: Sequence[Sequence[int]], tokens: Sequence[int], after: Sequence[int]
) -> list[list[str]]:
    """For each of the tokens, the text that some others would have had in its place."""
    history = [*after, *tokens]
    befores = (history[max(at - _LONGEST_WINDOW, 0) : at] for at in range(len(after), len(history)))
    return [_texts_after(tokenizer, row, before) for row, before in zip(others, befores, strict=True)]


def _texts_after(tokenizer: Tokenizer, tokens: Sequence[int], before: Sequence[int]) -> list[str]:
    """After an ASCII character, a token's text is its own bytes, which are quicker to look up than to decode."""
    vocabulary = tokenizer.vocabulary
    pieces = {} if vocabulary is None or vocabulary.strips else vocabulary.pieces
    is_plain = bool(before) and pieces.get(before[-1], b"\xff")[-1:].isascii()

    def text(token: int) -> str:
        own = pieces[token].decode(errors="replace") if is_plain and token in pieces else _BROKEN
        return token_texts(tokenizer, [token], before)[0] if _BROKEN in own else own

    return list(map(text, tokens))
