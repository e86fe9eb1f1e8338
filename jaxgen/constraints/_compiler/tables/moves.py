"""Runs each token's bytes through an automaton, from every state at once."""

from collections.abc import Iterable

import numpy as np

from jaxgen.constraints._compiler.automata.pushdown import DEAD, Automaton
from jaxgen.constraints._compiler.limits import check_table_size, check_time, reserve
from jaxgen.constraints._compiler.tables.layout import NOWHERE

_STAY = 1  # The move of the empty piece. `NOWHERE` is that of a piece that no match holds.


class Moves:
    """Gives each piece of text the number of its move. Pieces that behave alike get the same number.

    A move is the list of states from which a piece can be read without the stack, with the state that it leads to from
    each. Tens of thousands of tokens make only hundreds of moves, so extending each move by each byte once, and
    remembering the result, is far less work than reading every token from every state.

    Attributes:
        edges: For each move, its sources, targets and wastes as a `[3, n]` array.
    """

    def __init__(self, automaton: Automaton) -> None:
        alike: dict[bytes, int] = {}
        self._alphabet = bytes(alike.setdefault(row.tobytes(), len(alike)) for row in automaton.successors.T.copy())
        self._successors = np.frombuffer(b"".join(alike), np.int32).reshape(len(alike), -1)
        self._wastes = automaton.wastes(self._successors)
        self._numbers: dict[bytes, int] = {}
        self._extensions: list[dict[int, int]] = []
        self._size = 0
        self.edges: list[np.ndarray] = []
        states = np.arange(DEAD + 1, len(automaton), dtype=np.int32)
        everywhere = np.stack([states, states, np.zeros_like(states)])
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

    def _extend(self, move: int, byte: int) -> int:
        check_time()
        targets = self._successors[byte].take(self.edges[move][1])
        alive = targets.nonzero()[0]
        edges = self.edges[move].take(alive, axis=1)
        edges[2] += self._wastes[byte].take(edges[1])
        edges[1] = targets.take(alive)
        return self._number(edges)

    def _number(self, edges: np.ndarray) -> int:
        key = edges.tobytes()
        if key not in self._numbers:
            reserve(len(key) + 512)
            check_table_size(size := self._size + len(key))
            self._size, self._numbers[key] = size, len(self.edges)
            self.edges.append(np.frombuffer(key, np.int32).reshape(edges.shape))
            self._extensions.append({})
        return self._numbers[key]
