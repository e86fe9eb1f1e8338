"""How many tokens finish a match from each state."""

import heapq
import math

import numpy as np
import scipy

from jaxgen.constraints._compiler.automata.pushdown import DEAD, RETURN, START, Automaton
from jaxgen.constraints._compiler.limits import check_time

UNREACHABLE = np.iinfo(np.int32).max
FURTHEST = 2**19  # Low enough for a whole stack of distances to add up in int32.


def shortest_ways(
    automaton: Automaton, sources: np.ndarray, targets: np.ndarray, cost: int = 1
) -> tuple[list[int], list[int]]:
    """For each state, the fewest edges that lead to the return or the end, and the nesting that they need.

    This is Dijkstra's search backwards, in which a call's distance is known once those of its entry and of its resume
    state are (Knuth 1977). From a state with a distance there is always a token to one that is nearer and needs
    no more nesting.
    """
    size = len(automaton)
    reverse = scipy.sparse.csr_array((np.ones(len(sources), bool), (targets, sources)), (size, size))
    starts, predecessors = reverse.indptr.tolist(), reverse.indices
    callers: dict[int, list[int]] = {}
    for state, call in automaton.calls.items():
        callers.setdefault(call.entry, []).append(state)
        callers.setdefault(call.resume, []).append(state)

    distances, depths = [UNREACHABLE] * size, [0] * size
    offered = bytearray(size)
    heap = [(0, 0, state) for state in sorted({RETURN, *automaton.final})]
    while heap:
        check_time()
        distance, depth, state = heapq.heappop(heap)
        if distances[state] != UNREACHABLE or distance > FURTHEST:
            continue
        distances[state], depths[state] = distance, depth
        for earlier in predecessors[starts[state] : starts[state + 1]].tolist():
            if not offered[earlier]:
                offered[earlier] = True
                heapq.heappush(heap, (distance + cost, depth, earlier))
        for caller in callers.get(state, ()):
            call = automaton.calls[caller]
            deepest = max(depths[call.entry] + call.deepens, depths[call.resume])
            heapq.heappush(heap, (distances[call.entry] + distances[call.resume], deepest, caller))
    return distances, depths


def fewest_bytes(automaton: Automaton) -> float | None:
    """The length of the shortest match, whatever the tokenizer: infinite past `FURTHEST`, `None` if nothing matches."""
    rows = []
    for row in automaton.successors:
        check_time()
        rows.append(np.unique(row[row != DEAD]))
    edges = np.repeat(np.arange(len(rows)), list(map(len, rows))), np.concatenate(rows)
    if (length := shortest_ways(automaton, *edges)[0][START]) != UNREACHABLE:
        return length
    return None if shortest_ways(automaton, *edges, cost=0)[0][START] == UNREACHABLE else math.inf
