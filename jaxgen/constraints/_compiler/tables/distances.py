"""How many tokens finish a match from each state."""

import heapq

import numpy as np
import scipy.sparse

from jaxgen.constraints._compiler.automata.pushdown import RETURN, Automaton

UNREACHABLE = np.iinfo(np.int32).max
_FURTHEST = 2**19  # Low enough for a whole stack of distances to add up in int32.


def shortest_ways(automaton: Automaton, sources: np.ndarray, targets: np.ndarray) -> tuple[list[int], list[int]]:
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
        distance, depth, state = heapq.heappop(heap)
        if distances[state] != UNREACHABLE or distance > _FURTHEST:
            continue
        distances[state], depths[state] = distance, depth
        for earlier in predecessors[starts[state] : starts[state + 1]].tolist():
            if not offered[earlier]:
                offered[earlier] = True
                heapq.heappush(heap, (distance + 1, depth, earlier))
        for caller in callers.get(state, ()):
            call = automaton.calls[caller]
            deepest = max(depths[call.entry] + call.deepens, depths[call.resume])
            heapq.heappush(heap, (distances[call.entry] + distances[call.resume], deepest, caller))
    return distances, depths
