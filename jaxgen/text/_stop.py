"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Keeps only the end of the text that may be the start of a stop string.

    Attributes:
        safe: How many characters are sure to be in no stop string. Once one is found, where it starts.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.safe = 0
        self._stops, self._doubtful = stops, ""

    def finds_stop(self, piece: str) -> bool:
        """Reads the next piece, and says whether it completes a stop string."""
        text = self._doubtful + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.safe += min(starts)
            return True
        start = next((at for at in range(len(text)) if self._may_begin_stop(text[at:])), len(text))
        self.safe, self._doubtful = self.safe + start, text[start:]
        return False

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
