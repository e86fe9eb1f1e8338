"""What reading a piece of text does to every state of an automaton at once."""

from collections.abc import Iterable

import numpy as np

from jaxgen.constraints._automaton import DEAD, Automaton
from jaxgen.constraints._limits import MAX_TABLE_BYTES, too_large

NOWHERE, _STAY = 0, 1
"""The moves of a piece that no match holds, and of the empty piece."""


class Moves:
    """Numbers the distinct moves of the pieces that it is shown.

    A move is the list of states from which a piece can be read, with the state that it leads to from each. Tens of
    thousands of tokens make only hundreds of moves, so extending each move by each byte once, and remembering the
    result, is far less work than reading every token from every state.

    Attributes:
        pairs: For each move, its sources and its targets as a `[2, n]` array.
    """

    def __init__(self, automaton: Automaton) -> None:
        alike: dict[bytes, int] = {}
        self._alphabet = bytes(alike.setdefault(row.tobytes(), byte) for byte, row in enumerate(automaton.successors))
        self._successors = automaton.successors
        self._numbers: dict[bytes, int] = {}
        self._extensions: list[dict[int, int]] = []
        self._size = 0
        self.pairs: list[np.ndarray] = []
        everywhere = np.tile(np.arange(DEAD + 1, len(automaton.final), dtype=np.uint16), (2, 1))
        self._number(everywhere[:, :0])
        self._number(everywhere)

    def of(self, pieces: Iterable[bytes]) -> list[int]:
        moves = []
        for piece in pieces:
            move = _STAY
            for byte in piece.translate(self._alphabet):
                known = self._extensions[move]
                if byte not in known:
                    known[byte] = self._extend(move, byte)
                if (move := known[byte]) == NOWHERE:
                    break
            moves.append(move)
        return moves

    def target(self, move: int, state: int) -> int:
        sources, targets = self.pairs[move]
        at = sources.searchsorted(state)
        return int(targets[at]) if at < len(sources) and sources[at] == state else DEAD

    def _extend(self, move: int, byte: int) -> int:
        pairs = self.pairs[move].copy()
        pairs[1] = self._successors[byte].take(pairs[1])
        return self._number(pairs.compress(pairs[1], axis=1))

    def _number(self, pairs: np.ndarray) -> int:
        key = pairs.tobytes()
        if key not in self._numbers:
            if (size := self._size + len(key)) > MAX_TABLE_BYTES:
                raise too_large(f"its table would take more than {MAX_TABLE_BYTES >> 20} MiB")
            self._size, self._numbers[key] = size, len(self.pairs)
            self.pairs.append(np.frombuffer(key, np.uint16).reshape(pairs.shape))
            self._extensions.append({})
        return self._numbers[key]
