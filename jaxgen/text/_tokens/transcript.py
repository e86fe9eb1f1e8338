"""The text of one result as it grows. Streams and plain calls both use it, which is why they agree."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxgen.text._tokens.detokenize import Detokenizer


class Likeliest(NamedTuple):
    """The model's likeliest tokens at one place."""

    tokens: list[int]
    logprobs: list[float]


class Transcript:
    """Takes tokens until one completes a stop string, or is one of the `last_tokens`.

    Attributes:
        tokens: Those taken so far, the one that completes a stop string included.
        logprobs: The model's log-probability of each.
        likeliest: For each, if they were asked for. It may go on past them.
        texts: The text of the first few, which is final and holds no part of a stop string. In the end, of all.
        stopped: Whether one of those has ended the text.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        last_tokens: Container[int],
        thought: "ThoughtTracker | None" = None,
    ) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.likeliest: list[Likeliest] = []
        self.texts: list[str] = []
        self.stopped = False
        self._detokenizer, self._scanner, self._last_tokens = detokenizer, StopScanner(stops), last_tokens
        self._thought, self._scanned, self._characters = thought, 0, 0

    @property
    def stop_string(self) -> str | None:
        """The one that was found in the text, if any."""
        return self._scanner.found

    def extend(self, tokens: Iterable[int], logprobs: Iterable[float], likeliest: Iterable[Likeliest] = ()) -> None:
        """Adds tokens. Those that come after the text has stopped are dropped."""
        self.likeliest += likeliest
        for token, logprob in zip(tokens, logprobs, strict=True):
            if self.stopped:
                return
            self.tokens.append(int(token))
            self.logprobs.append(float(logprob))
            self._detokenizer.push(self.tokens[-1])
            if self.tokens[-1] in self._last_tokens:
                self.close()
                self.stopped = True
            self._scan()

    def close(self) -> None:
        """Lets go of the text that was held back, since no token follows."""
        self._detokenizer.close()
        self._scan()
        if not self.stopped:
            self.texts += self._detokenizer.pieces[len(self.texts) :]

    def _scan(self) -> None:
        pieces = self._detokenizer.pieces
        while not self.stopped and self._scanned < self._detokenizer.settled:
            piece = pieces[self._scanned]
            if self._thought is not None:
                self._scanner.pass_over(self._thought.share(self.tokens[self._scanned], piece), self._thought.closing)
            self.stopped = self._scanner.finds_stop(piece)
            self._scanned += 1
            if self.stopped:
                del self.tokens[self._scanned :], self.logprobs[self._scanned :]
        while len(self.texts) < self._scanned:
            piece, room = pieces[len(self.texts)], self._scanner.safe - self._characters
            if len(piece) > room and not self.stopped:
                return
            self.texts.append(piece[:room])
            self._characters += len(self.texts[-1])


class ThoughtTracker:
    """Says which text belongs to an answer's thought: that is all up to its closing tag, and the blanks after that.

    Args:
        tags: What opens and closes a thought.
        is_open: Whether the prompt has opened it.
        special: The text of each special token, which a tag may be made of.
    """

    def __init__(self, tags: tuple[str, str], is_open: bool, special: Mapping[int, str]) -> None:
        self._opening, self.closing = (tag.strip() for tag in tags)
        self._special, self._is_open, self._has_begun, self._is_over, self._text = special, is_open, is_open, False, ""

    def share(self, token: int, piece: str) -> int:
        """How many characters at the start of the next token's piece belong to it."""
        if self._is_over:
            return 0
        self._text += piece or self._special.get(token, "")
        while True:
            if self._is_open:
                _, found, rest = self._text.partition(self.closing)
                self._text, self._is_open = rest if found else self._text[-len(self.closing) :], not found
                if self._is_open:
                    return len(piece)
            self._text = self._text.lstrip()
            if not (self._opening and self._text.startswith(self._opening)):
                self._is_over = not self._opening.startswith(self._text)
                return max(len(piece) - len(self._text), 0) * self._has_begun
            self._text, self._is_open, self._has_begun = self._text.removeprefix(self._opening), True, True


class StopScanner:
    """Keeps only the end of the text that may be the start of a stop string.

    Attributes:
        safe: How many characters are sure to be in no stop string. Once one is found, where it starts.
        found: The stop string that was found.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.safe = 0
        self.found: str | None = None
        self._stops, self._doubtful = stops, ""
        self._thought_end, self._closing = 0, ""

    def pass_over(self, characters: int, closing: str) -> None:
        """The next piece begins with so many characters of a thought, which only its closing tag can stop."""
        if characters:
            self._thought_end, self._closing = self.safe + len(self._doubtful) + characters, closing

    def finds_stop(self, piece: str) -> bool:
        """Reads the next piece, and says whether it completes a stop string."""
        text = self._doubtful + piece
        first = max(self._thought_end - self.safe, 0)
        found = ((text.find(stop, 0 if self._closing in stop else first), stop) for stop in self._stops)
        if starts := [(start, stop) for start, stop in found if start >= 0]:
            start, self.found = min(starts)
            self.safe += start
            return True
        start = next((at for at in range(len(text)) if self._may_begin_stop(text[at:])), len(text))
        self.safe, self._doubtful = self.safe + start, text[start:]
        return False

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
