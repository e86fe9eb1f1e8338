"""Builds the table of an automaton for one vocabulary."""

import re

import numpy as np

from jaxgen._core.buckets import power_of_two
from jaxgen._core.vocabulary import NEVER_FIRST, Vocabulary
from jaxgen.constraints._compiler.automata.pushdown import RETURN, START, UNCOUNTED, Automaton
from jaxgen.constraints._compiler.limits import check_table_size, check_time
from jaxgen.constraints._compiler.tables.distances import UNREACHABLE, shortest_ways
from jaxgen.constraints._compiler.tables.layout import MOST_PARTS, NO_PART, NOWHERE, WORD_BITS, Action, Table
from jaxgen.constraints._compiler.tables.moves import Moves

# Padding costs next to nothing, so the smallest table is large enough for most constraints to share one compilation.
_LEAST_STATES, _LEAST_GROUPS, _LEAST_EDGES, _LEAST_COMPOUNDS = 2**11, 2**11, 2**17, 2**9
_BATCH = 64


def build_table(automaton: Automaton, vocabulary: Vocabulary) -> Table[np.ndarray]:
    _add_first_token_edges(automaton, vocabulary)
    moves, pieces = Moves(automaton), vocabulary.marked_pieces
    whole = np.full(max(pieces) + 1, NOWHERE)
    whole[list(pieces)] = moves.of(pieces.values())
    parts = {token: moves.of(cut) for token, cut in _compounds(automaton, pieces).items()}
    whole[[token for token, cut in parts.items() if len(cut) > MOST_PARTS]] = NOWHERE
    parts = {token: cut for token, cut in parts.items() if len(cut) <= MOST_PARTS and NOWHERE not in cut}

    # A group is the rank of a move among those in use. `NOWHERE` is the least move, so it keeps its number.
    kept = np.union1d(whole, [NOWHERE, *(move for cut in parts.values() for move in cut)])
    groups = kept.searchsorted(whole).astype(np.int32)
    sources, targets, wastes = np.hstack([moves.edges[move] for move in kept])
    used = np.repeat(np.arange(len(kept), dtype=np.int32), [moves.edges[move].shape[1] for move in kept])
    del moves

    states = power_of_two(len(automaton), _LEAST_STATES)
    least = power_of_two(len(groups) + 1, WORD_BITS)
    words = power_of_two(len(kept), min(_LEAST_GROUPS, least)) // WORD_BITS
    edges = power_of_two(len(targets), _LEAST_EDGES)
    check_table_size(8 * (states * words + edges))
    check_time()
    bits = np.zeros(states * words, np.uint32)
    np.add.at(bits, sources * words + used // WORD_BITS, np.uint32(1) << (used % WORD_BITS).astype(np.uint32))
    counts, order = np.bitwise_count(bits), np.argsort(sources, kind="stable")

    check_time()
    rows: dict[tuple[int, ...], int] = {}
    kinds = groups.copy()
    for token, cut in sorted(parts.items(), key=lambda item: -len(item[1])):
        kinds[token] = words * WORD_BITS + rows.setdefault(tuple(kept.searchsorted(cut).tolist()), len(rows))
    compounds = np.full((power_of_two(len(rows), _LEAST_COMPOUNDS), MOST_PARTS), NO_PART, np.int32)
    for row, groups_of_parts in zip(compounds, rows, strict=False):
        row[: len(groups_of_parts)] = groups_of_parts
    batches = compounds.reshape(-1, _BATCH, MOST_PARTS)

    # Distances use only the edges that can always be taken: whole tokens that use up none of a counter's room.
    is_sure = (wastes == 0) & np.isin(np.arange(len(kept)), groups)[used]
    distances, depths = shortest_ways(automaton, sources[is_sure], targets[is_sure])
    return Table(
        groups=groups,
        kinds=kinds,
        compounds=batches,
        most_parts=(batches[:, 0] != NO_PART).sum(axis=-1, dtype=np.int32),
        bits=bits.reshape(states, words),
        offsets=(counts.cumsum(dtype=np.int32) - counts).reshape(states, words),
        targets=_padded(targets[order], edges),
        wastes=_padded(wastes[order], edges),
        distances=_padded(distances, states, UNREACHABLE),
        depths=_padded(depths, states),
        rooms=_padded(automaton.rooms, states, UNCOUNTED),
        actions=_actions(automaton, states, distances, depths),
    )


def _padded(values: list[int] | np.ndarray, size: int, padding: int = 0) -> np.ndarray:
    return np.pad(np.asarray(values, np.int32), (0, size - len(values)), constant_values=padding)


def _add_first_token_edges(automaton: Automaton, vocabulary: Vocabulary) -> None:
    """SentencePiece drops the first token's leading space, so the start skips one. Other states skip `NEVER_FIRST`."""
    if vocabulary.openings is not vocabulary.pieces:
        automaton.successors[START, ord(" ")] = automaton.start
        automaton.successors[START + 1 :, NEVER_FIRST[0]] = range(START + 1, len(automaton))


def _compounds(automaton: Automaton, pieces: dict[int, bytes]) -> dict[int, list[bytes]]:
    """The tokens that must be followed part by part, and their parts."""
    acts = np.zeros(len(automaton), bool)
    acts[[RETURN, *automaton.calls, *automaton.counting]] = True
    has_counted_strings = min(automaton.rooms) != UNCOUNTED
    marks = bytes(byte for byte in b'"[]{},' if acts[automaton.successors[:, byte]].any()) + b'"' * has_counted_strings
    if not marks:
        return {}
    mark = re.compile(b"([%s])" % re.escape(marks))
    return {token: list(filter(None, mark.split(piece))) for token, piece in pieces.items() if mark.search(piece)}


def _actions(automaton: Automaton, size: int, distances: list[int], depths: list[int]) -> np.ndarray:
    actions = np.zeros((size, len(Action._fields)), np.int32)
    actions[list(automaton.counting), Action._fields.index("counts")] = 1
    for state, call in automaton.calls.items():
        if distances[state] != UNREACHABLE:
            actions[state] = Action[int](0, *call, depths[state], distances[call.resume], automaton.rooms[call.entry])
    return actions
