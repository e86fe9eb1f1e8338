"""Regular languages, each as a minimal deterministic finite automaton (DFA) over characters."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import TypeAlias, TypeVar

from jaxgen.constraints._compiler.automata.characters import ALL, Characters, disjoint_union, holds, single, split
from jaxgen.constraints._compiler.limits import MAX_PATTERN_STATES, check_time, reserve, too_large

K = TypeVar("K", bound=Hashable)
Row: TypeAlias = tuple[tuple[Characters, int], ...]

_STATE_BYTES, _EDGE_BYTES = 512, 128  # Including the memory that minimising takes.


@dataclasses.dataclass(frozen=True, eq=False)
class Language:
    """A DFA that starts in state 0. Unless the language is empty, a final state can be reached from every state.

    Attributes:
        rows: For each state, sets of characters that do not overlap, and where each leads.
        final: Whether the text may end there.
    """

    rows: list[Row]
    final: list[bool]

    def __bool__(self) -> bool:
        return self.final[0] or bool(self.rows[0])

    def __contains__(self, text: str) -> bool:
        state: int | None = 0
        for character in text:
            check_time()
            if state is None:
                break
            state = next((target for among, target in self.rows[state] if holds(among, character)), None)
        return state is not None and self.final[state]

    def __and__(self, other: "Language") -> "Language":
        return _combine(self, other, lambda a, b: a and b)

    def __or__(self, other: "Language") -> "Language":
        return _combine(self, other, lambda a, b: a or b)

    def __sub__(self, other: "Language") -> "Language":
        return _combine(self, other, lambda a, b: a and not b)

    @functools.cached_property
    def shortest(self) -> dict[int, int]:
        """The fewest characters that lead from each state to a final one."""
        return _shortest(_predecessors(self.rows), self.final)


ANY_TEXT = Language([((ALL, 0),)], [True])
NO_TEXT = Language([()], [False])


def explore(start: K, step: Callable[[K], tuple[bool, Iterable[tuple[Characters, K]]]]) -> Language:
    """Builds a DFA breadth first. `step(state)` gives whether the state is final, and its edges, which are disjoint."""
    keys, numbers = [start], {start: 0}
    rows, final = [], []
    for key in keys:
        is_final, edges = step(key)
        row = []
        for characters, target in edges:
            if target not in numbers:
                reserve(_STATE_BYTES + 2 * sys.getsizeof(target))
                numbers[target] = len(keys)
                keys.append(target)
            row.append((characters, numbers[target]))
        if len(keys) > MAX_PATTERN_STATES:
            raise too_large(f"the automaton of a pattern has more than {MAX_PATTERN_STATES:,} states")
        reserve(_EDGE_BYTES * len(row))
        rows.append(tuple(row))
        final.append(is_final)
    return _minimal(rows, final)


def literal(text: str) -> Language:
    reserve(_STATE_BYTES * len(text))
    rows: list[Row] = [((single(character), at + 1),) for at, character in enumerate(text)]
    return Language([*rows, ()], [False] * len(text) + [True])


def one_of(texts: Iterable[str]) -> Language:
    children: list[dict[str, int]] = [{}]
    ends = set()
    for text in texts:
        check_time()
        node = 0
        for character in text:
            if (node := children[node].setdefault(character, len(children))) == len(children):
                reserve(2 * _STATE_BYTES)
                children.append({})
        ends.add(node)
    rows: list[Row] = []
    for row in children:
        check_time()
        rows.append(tuple((single(character), child) for character, child in row.items()))
    return _minimal(rows, [node in ends for node in range(len(rows))])


def of_length(least: int, most: float) -> Language:
    """All texts of `least` to `most` characters. `most` may be infinite."""
    if most == float("inf"):
        return explore(0, lambda count: (count == least, [(ALL, min(count + 1, least))]))
    return explore(0, lambda count: (count >= least, [(ALL, count + 1)] if count < most else []))


def _combine(one: Language, other: Language, keeps: Callable[[bool, bool], bool]) -> Language:
    def step(pair: tuple[int | None, ...]) -> tuple[bool, list[tuple[Characters, tuple[int | None, ...]]]]:
        alive = [(side, (one, other)[side], state) for side, state in enumerate(pair) if state is not None]
        final = {side for side, language, state in alive if language.final[state]}
        edges = ((among, (side, to)) for side, language, state in alive for among, to in language.rows[state])
        parts = ((among, dict(targets)) for among, targets in split(edges))
        row = [(among, (to.get(0), to.get(1))) for among, to in parts if len(to) == 2 or keeps(0 in to, 1 in to)]
        return keeps(0 in final, 1 in final), list(row)

    start: tuple[int | None, ...] = 0, 0
    return explore(start, step)


def _predecessors(rows: list[Row]) -> list[list[int]]:
    predecessors: list[list[int]] = [[] for _ in rows]
    for state, row in enumerate(rows):
        check_time()
        for _, target in row:
            predecessors[target].append(state)
    return predecessors


def _shortest(predecessors: list[list[int]], final: list[bool]) -> dict[int, int]:
    queue = [state for state, is_final in enumerate(final) if is_final]
    lengths = dict.fromkeys(queue, 0)
    for state in queue:
        check_time()
        for earlier in predecessors[state]:
            if earlier not in lengths:
                lengths[earlier] = lengths[state] + 1
                queue.append(earlier)
    return lengths


def _minimal(rows: list[Row], final: list[bool]) -> Language:
    """Minimises a DFA by partition refinement, and drops the states from which no final one can be reached."""
    predecessors = _predecessors(rows)
    blocks = _shortest(predecessors, final)  # States that behave alike are equally far from the end.
    if 0 not in blocks:
        return NO_TEXT

    def leads_to(state: int) -> dict[int, Characters]:
        check_time()
        sets: dict[int, list[Characters]] = {}
        for characters, target in rows[state]:
            if (block := blocks.get(target)) is not None:
                sets.setdefault(block, []).append(characters)
        return {block: disjoint_union(some) for block, some in sets.items()}

    sizes, unsettled = collections.Counter(blocks.values()), set(blocks)
    while unsettled:
        check_time()
        groups: dict[int, dict[Hashable, list[int]]] = collections.defaultdict(dict)
        for state in unsettled:
            if sizes[blocks[state]] > 1:
                groups[blocks[state]].setdefault(frozenset(leads_to(state).items()), []).append(state)
        unsettled = set()
        for block, alike in groups.items():
            parts = sorted(alike.values(), key=len)
            # The states that were not looked at keep the block's number. If there are none, its largest part does.
            for part in parts[:-1] if sum(map(len, parts)) == sizes[block] else parts:
                blocks.update(dict.fromkeys(part, len(sizes)))
                sizes[len(sizes)] = len(part)
                sizes[block] -= len(part)
                unsettled.update(earlier for state in part for earlier in predecessors[state])

    members = {blocks[state]: state for state in sorted(blocks)}
    numbers = {block: number for number, block in enumerate(members)}
    merged = [tuple((among, numbers[to]) for to, among in leads_to(state).items()) for state in members.values()]
    return Language(merged, [final[state] for state in members.values()])
