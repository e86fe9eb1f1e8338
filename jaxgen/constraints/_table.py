"""The automaton over tokens, in the form that the device reads."""

import re
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from jaxgen._core.buckets import power_of_two
from jaxgen._core.pytree import PyTree
from jaxgen._core.vocabulary import NEVER_FIRST, Vocabulary
from jaxgen.constraints._automaton import DEAD, RETURN, START, UNCOUNTED, Automaton
from jaxgen.constraints._distances import UNREACHABLE, shortest_ways
from jaxgen.constraints._limits import MAX_TABLE_BYTES, too_large
from jaxgen.constraints._moves import NOWHERE, Moves

N = TypeVar("N")

NO_PART = -1
MOST_PARTS = 12

# Filler costs next to nothing, so the smallest table is large enough for most constraints to share one compilation.
_LEAST_STATES, _LEAST_GROUPS, _LEAST_EDGES, _LEAST_COMPOUNDS = 2**11, 2**11, 2**17, 2**9
_SHIFT = 5
_WORD = 1 << _SHIFT
_BATCH = 64


class Action(NamedTuple, Generic[N]):
    """What entering a state does. Most do nothing, and `Push` says what the fields of a call mean.

    Attributes:
        counts: Whether it uses up one of its frame's allowance.
        depth: How much deeper the shortest way through the call and what follows it goes.
        owed: The tokens that finish the caller's frame after the return.
        room: That of the entry.
    """

    counts: N
    entry: N
    resume: N
    deepens: N
    allowance: N
    depth: N
    owed: N
    room: N


class States(PyTree):
    """What is known of each state.

    Attributes:
        distances: The fewest tokens that reach the return or the end.
        depths: How much deeper those tokens go.
        rooms: As in `Automaton`.
        actions: Each one's `Action`, as a row.
    """

    distances: Int[Array, " states"]
    depths: Int[Array, " states"]
    rooms: Int[Array, " states"]
    actions: Int[Array, "states 8"]


class Table(PyTree):
    """Where each token leads from each state.

    Pieces of text that lead to the same place from every state form a group. Most groups lead nowhere from most states,
    so a bit says whether there is an edge, and counting the bits before it finds the edge.

    A token with a byte that works the stack or starts a counter, such as `"},{"`, is a compound: it is read in parts,
    each such byte being one.

    Attributes:
        groups: Each token's group, up to the last token that is text.
        kinds: The same, but a compound has `num_groups` plus its row in `compounds`.
        compounds: The groups of the parts, and then `NO_PART`. They come in batches, the longest first.
        most_parts: The most parts in each batch.
        bits: For each state, one bit per group.
        offsets: How many bits are set before each word of `bits`.
        targets: The state that each edge leads to, in the order of the bits.
        wastes: How many characters more than were needed it adds to a string with a greatest length.
    """

    groups: Int[Array, " tokens"]
    kinds: Int[Array, " tokens"]
    compounds: Int[Array, "batches batch parts"]
    most_parts: Int[Array, " batches"]
    bits: UInt32[Array, "states words"]
    offsets: Int[Array, "states words"]
    targets: Int[Array, " edges"]
    wastes: Int[Array, " edges"]
    states: States

    @property
    def num_groups(self) -> int:
        return self.bits.shape[1] * _WORD

    def kind_of(self, tokens: Int[Array, "..."]) -> Int[Array, "..."]:
        """A model may have more ids than its tokenizer."""
        return jnp.take(self.kinds, tokens, mode="fill", fill_value=NOWHERE)

    def follow(self, states: Int[Array, "..."], groups: Int[Array, "..."]) -> tuple[Array, Array]:
        """The target and the waste of each edge. The arguments broadcast."""
        word, bit = (
            states * self.bits.shape[1] + (groups >> _SHIFT),
            jnp.uint32(1) << (groups & (_WORD - 1)).astype(jnp.uint32),
        )
        bits = jnp.take(self.bits, word, mode="clip")
        edge = jnp.take(self.offsets, word, mode="clip")
        edge += jax.lax.population_count(bits & (bit - 1)).astype(jnp.int32)
        targets = jnp.where(bits & bit, jnp.take(self.targets, edge, mode="clip"), DEAD)
        return targets, jnp.take(self.wastes, edge, mode="clip")

    def relies_on(self, tokens: Iterable[int]) -> bool:
        """Whether a match would be further from some state without these tokens. Runs on the host."""
        groups = np.asarray(self.groups)
        removed = [token for token in tokens if token < len(groups) and groups[token] != NOWHERE]
        if not removed:
            return False
        bits = np.unpackbits(np.asarray(self.bits).view(np.uint8), axis=1, bitorder="little")
        sources, used = np.nonzero(bits)
        targets, wastes = (np.asarray(array)[: len(sources)] for array in (self.targets, self.wastes))
        distances, depths = np.asarray(self.states.distances), np.asarray(self.states.depths)
        nearer = (distances[targets] < distances[sources]) & (depths[targets] <= depths[sources]) & (wastes == 0)
        needy, served = (sources[nearer & np.isin(used, some)] for some in (groups, np.delete(groups, removed)))
        return not np.isin(needy, served).all()


def build_table(automaton: Automaton, vocabulary: Vocabulary) -> Table:
    _mind_the_first_token(automaton, vocabulary)
    moves, pieces = Moves(automaton), vocabulary.marked_pieces
    whole = np.full(max(pieces) + 1, NOWHERE)
    whole[list(pieces)] = moves.of(pieces.values())
    parts = {token: moves.of(cut) for token, cut in _compounds(automaton, pieces).items()}
    whole[[token for token, cut in parts.items() if len(cut) > MOST_PARTS]] = NOWHERE
    parts = {token: cut for token, cut in parts.items() if len(cut) <= MOST_PARTS and NOWHERE not in cut}

    # Sorted, what leads nowhere is group `NOWHERE`.
    kept = np.union1d(whole, [NOWHERE, *(move for cut in parts.values() for move in cut)])
    groups = kept.searchsorted(whole).astype(np.int32)
    sources, targets, wastes = np.hstack([moves.edges[move] for move in kept])
    used = np.repeat(np.arange(len(kept), dtype=np.int32), [moves.edges[move].shape[1] for move in kept])
    del moves

    states = power_of_two(len(automaton), _LEAST_STATES)
    least = power_of_two(len(groups) + 1, _WORD)
    words = power_of_two(len(kept), min(_LEAST_GROUPS, least)) // _WORD
    edges = power_of_two(len(targets), _LEAST_EDGES)
    if 8 * (states * words + edges) > MAX_TABLE_BYTES:
        raise too_large(f"its table would take more than {MAX_TABLE_BYTES >> 20} MiB")
    bits = np.zeros(states * words, np.uint32)
    np.add.at(bits, sources * words + used // _WORD, np.uint32(1) << (used % _WORD).astype(np.uint32))
    counts, order = np.bitwise_count(bits), np.argsort(sources, kind="stable")

    rows: dict[tuple[int, ...], int] = {}
    kinds = groups.copy()
    for token, cut in sorted(parts.items(), key=lambda item: -len(item[1])):
        kinds[token] = words * _WORD + rows.setdefault(tuple(kept.searchsorted(cut).tolist()), len(rows))
    compounds = np.full((power_of_two(len(rows), _LEAST_COMPOUNDS), MOST_PARTS), NO_PART, np.int32)
    for row, groups_of_parts in zip(compounds, rows, strict=False):
        row[: len(groups_of_parts)] = groups_of_parts
    batches = compounds.reshape(-1, _BATCH, MOST_PARTS)

    is_sure = (wastes == 0) & np.isin(np.arange(len(kept)), groups)[used]
    table = (
        groups,
        kinds,
        batches,
        (batches[:, 0] != NO_PART).sum(axis=-1, dtype=np.int32),
        bits.reshape(states, words),
        (counts.cumsum(dtype=np.int32) - counts).reshape(states, words),
        np.pad(targets[order], (0, edges - len(targets))),
        np.pad(wastes[order], (0, edges - len(targets))),
        _describe(automaton, states, *shortest_ways(automaton, sources[is_sure], targets[is_sure])),
    )
    with jax.ensure_compile_time_eval():  # Built inside the caller's jit, the table is still known to `check`.
        return Table(*jax.device_put(table))


def _mind_the_first_token(automaton: Automaton, vocabulary: Vocabulary) -> None:
    if vocabulary.openings is not vocabulary.pieces:
        automaton.successors[START, ord(" ")] = automaton.start
        automaton.successors[START + 1 :, NEVER_FIRST[0]] = range(START + 1, len(automaton))


def _compounds(automaton: Automaton, pieces: dict[int, bytes]) -> dict[int, list[bytes]]:
    """The tokens that must be read in parts, and their parts."""
    acts = np.zeros(len(automaton), bool)
    acts[[RETURN, *automaton.calls, *automaton.counting]] = True
    has_counted_strings = min(automaton.rooms) != UNCOUNTED
    marks = bytes(byte for byte in b'"[]{},' if acts[automaton.successors[:, byte]].any()) + b'"' * has_counted_strings
    if not marks:
        return {}
    mark = re.compile(b"([%s])" % re.escape(marks))
    return {token: list(filter(None, mark.split(piece))) for token, piece in pieces.items() if mark.search(piece)}


def _describe(automaton: Automaton, size: int, distances: list[int], depths: list[int]) -> States:
    def padded(values: list[int], filler: int) -> np.ndarray:
        return np.array(values + [filler] * (size - len(values)), np.int32)

    actions = np.zeros((size, len(Action._fields)), np.int32)
    actions[list(automaton.counting), Action._fields.index("counts")] = 1
    for state, call in automaton.calls.items():
        if distances[state] != UNREACHABLE:
            actions[state] = Action[int](0, *call, depths[state], distances[call.resume], automaton.rooms[call.entry])
    arrays = padded(distances, UNREACHABLE), padded(depths, 0), padded(automaton.rooms, UNCOUNTED), actions
    return States(*arrays)  # type: ignore[arg-type]
