"""A pushdown automaton over bytes, with one counter for a string's characters and one for a container's items."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxgen.constraints._compiler.automata.characters import ALL, NONE, Characters
from jaxgen.constraints._compiler.automata.encoding import character_automaton, split_single_bytes
from jaxgen.constraints._compiler.automata.language import Language
from jaxgen.constraints._compiler.limits import MAX_STATES, check_time, too_large

DEAD = 0  # No match starts with the text so far.
ENDED = 1  # A match was followed by an end token.
RETURN = 2  # A nested value is complete: pop the stack, and go on from the state that was on it.
START = 3  # Nothing has been read.

UNCOUNTED = np.iinfo(np.int32).max


class Push(NamedTuple):
    """A call: a state that reads no byte, pushes `resume` on the stack, and jumps to `entry`.

    Attributes:
        deepens: Whether it counts towards `max_depth`.
        allowance: How many items may be counted (by entering a state of `Automaton.counting`) before the return.
    """

    entry: int
    resume: int
    deepens: bool
    allowance: int


class Automaton:
    """Reads UTF-8 from `START`, and is in a `final` state with an empty stack after exactly the texts that match.

    Attributes:
        rooms: In a string with a maximum length, that length less the fewest characters that must still come.
        between_characters: The states of such strings that lie between two characters.
        counting: The states that count one more item of an array or object.
        calls: The states that push.
    """

    def __init__(self) -> None:
        self._successors = np.zeros((MAX_STATES, 256), np.int32)  # Pages take no memory until they are written.
        self._shared: dict[tuple[object, ...], np.ndarray] = {}
        self.rooms = [UNCOUNTED] * (START + 1)
        self.final, self.counting, self.between_characters = {ENDED}, set[int](), set[int]()
        self.calls: dict[int, Push] = {}

    @classmethod
    def of(cls, language: Language) -> "Automaton":
        automaton = cls()
        states = [automaton.add() for _ in language.rows]
        for state, row in zip(states, language.rows, strict=True):
            automaton.connect(state, [(characters, states[target]) for characters, target in row])
        automaton.final.update(state for state, is_final in zip(states, language.final, strict=True) if is_final)
        automaton.start_at(states[0])
        return automaton

    def __len__(self) -> int:
        return len(self.rooms)

    @property
    def successors(self) -> Int32[np.ndarray, "states 256"]:
        return self._successors[: len(self)]

    def add(self, room: float = float("inf")) -> int:
        if len(self) == MAX_STATES:
            raise too_large(f"its automaton has more than {MAX_STATES:,} states")
        self.rooms.append(UNCOUNTED if room in (float("inf"), UNCOUNTED) else int(room))
        return len(self) - 1

    def start_at(self, state: int) -> None:
        self.start = state
        self._successors[START] = self._successors[state]
        if state in self.final:
            self.final.add(START)

    def connect(self, state: int, row: Iterable[tuple[Characters, int]], is_quoted: bool = False) -> None:
        """Adds the bytes of each set of characters: their UTF-8, and in a JSON string their escapes."""
        check_time()
        row = list(row)
        parts = [(*split_single_bytes(characters, is_quoted), target) for characters, target in row]
        longer: dict[int, Characters] = {}
        for _, rest, target in parts:
            if rest:
                longer[target] = longer.get(target, NONE) ^ rest
        # A needless escape, such as \u0061 for "a", takes extra states, so only a row that takes any character has it.
        if is_quoted and len(row) == 1 and row[0][0] == ALL:
            longer = {row[0][1]: ALL}
        if longer:
            self._successors[state] = self._first_bytes(tuple(longer.values()), tuple(longer), is_quoted)
        for plain, _, target in parts:
            self._successors[state, plain] = target

    def _first_bytes(self, sets: tuple[Characters, ...], targets: tuple[int, ...], is_quoted: bool) -> np.ndarray:
        """Adds the states in the middle of multi-byte characters. Rows with the same sets and targets share them."""
        if (key := (sets, targets, is_quoted)) not in self._shared:
            rows, reached = character_automaton(sets, is_quoted)
            counted = {index: self.rooms[one] for index, one in enumerate(targets) if self.rooms[one] != UNCOUNTED}
            rooms = (max((counted[i] for i in some if i in counted), default=UNCOUNTED) for some in reached[:-1])
            inner = [self.add(room) for room in rooms]
            filled = np.array([DEAD, *targets, *inner], np.int32)[rows]
            self._successors[inner] = filled[:-1]
            self._shared[key] = filled[-1].copy()
        return self._shared[key]

    def wastes(self, successors: Int32[np.ndarray, "bytes states"]) -> Int32[np.ndarray, "bytes states"]:
        """How many optional characters or items each transition adds. A match can always be finished with none."""
        rooms, states = np.array(self.rooms, np.int32), np.arange(len(self))
        wastes = np.isin(states, list(self.counting)).astype(np.int32)[successors]
        counted = np.flatnonzero(rooms != UNCOUNTED)
        after = rooms[successors[:, counted]]
        used = np.isin(counted, list(self.between_characters)) + rooms[counted] - after
        wastes[:, counted] += np.where(after == UNCOUNTED, 0, used)
        return wastes
