"""The automaton over tokens, in the form that the device reads."""

import collections
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt16, UInt32

from jaxgen._buckets import power_of_two
from jaxgen._pytree import PyTree
from jaxgen.constraints._automaton import DEAD, Automaton
from jaxgen.constraints._limits import MAX_TABLE_BYTES, too_large
from jaxgen.constraints._moves import NOWHERE, Moves
from jaxgen.constraints._vocabulary import Vocabulary

# Two states follow `DEAD` and come before the automaton's own: before the first token, and after the end token.
START, ENDED = 1, 2
UNREACHABLE = np.iinfo(np.int32).max

# Filler costs next to nothing, so the smallest table is large enough for most constraints to share one compilation.
_LEAST_STATES, _LEAST_GROUPS, _LEAST_EDGES = 2**10, 2**11, 2**17
_WORD = 32


class Table(PyTree):
    """Where each token leads from each state.

    Tokens that lead to the same place from every state form a group. Most groups lead nowhere from most states, so a
    bit says whether there is an edge, and counting the bits before it finds the edge's target.

    Attributes:
        groups: Each token's group, up to the last token that is text.
        bits: For each state, one bit per group.
        offsets: How many bits are set before each word of `bits`.
        targets: The state that each edge leads to, in the order of the bits.
        distances: The fewest tokens that complete a match from each state.
    """

    groups: Int[Array, " tokens"]
    bits: UInt32[Array, "states words"]
    offsets: Int[Array, "states words"]
    targets: UInt16[Array, " edges"]
    distances: Int[Array, " states"]

    @property
    def num_groups(self) -> int:
        return self.bits.shape[1] * _WORD

    def group_of(self, tokens: Int[Array, "..."]) -> Int[Array, "..."]:
        """A model may have more ids than its tokenizer."""
        return jnp.take(self.groups, tokens, mode="fill", fill_value=NOWHERE)

    def follow(self, states: Int[Array, "..."], groups: Int[Array, "..."]) -> Int[Array, "..."]:
        """The state after a token of each group. The arguments broadcast."""
        word, bit = (states, groups // _WORD), jnp.uint32(1) << (groups % _WORD).astype(jnp.uint32)
        bits = self.bits[word]
        edge = self.offsets[word] + jax.lax.population_count(bits & (bit - 1)).astype(jnp.int32)
        return jnp.where(bits & bit, jnp.take(self.targets, edge, mode="clip").astype(jnp.int32), DEAD)

    def relies_on(self, tokens: Iterable[int]) -> bool:
        """Whether a match would be further from some state without these tokens. Runs on the host."""
        groups = np.asarray(self.groups)
        removed = [token for token in tokens if token < len(groups) and groups[token] != NOWHERE]
        if not removed:
            return False
        bits = np.unpackbits(np.asarray(self.bits).view(np.uint8), axis=1, bitorder="little")
        (sources, used), distances = np.nonzero(bits), np.asarray(self.distances)
        nearer = distances[np.asarray(self.targets)[: len(sources)]] < distances[sources]
        kept = np.isin(used, np.delete(groups, removed))
        return not np.isin(sources[nearer], sources[nearer & kept]).all()


def build_table(automaton: Automaton, vocabulary: Vocabulary) -> Table:
    groups, sources, used, targets = _edges(automaton, vocabulary)
    final = np.concatenate([[False, automaton.final[automaton.start], True], automaton.final[DEAD + 1 :]])
    distances = _distances(sources, targets, final)
    if distances[START] == UNREACHABLE:
        raise ValueError("the tokenizer cannot spell any text that matches: no sequence of its tokens gives one")

    states = power_of_two(len(final), _LEAST_STATES)
    words = power_of_two(int(groups.max()) + 1, min(_LEAST_GROUPS, power_of_two(len(groups) + 1, _WORD))) // _WORD
    edges = power_of_two(len(targets), _LEAST_EDGES)
    if 8 * states * words + 2 * edges > MAX_TABLE_BYTES:
        raise too_large(f"its table would take more than {MAX_TABLE_BYTES >> 20} MiB")
    bits = np.zeros((states, words), np.uint32)
    np.bitwise_or.at(bits, (sources, used // _WORD), np.uint32(1) << (used % _WORD).astype(np.uint32))
    counts = np.bitwise_count(bits)
    table = (
        groups,
        bits,
        counts.cumsum(dtype=np.int32).reshape(bits.shape) - counts,
        np.pad(targets[np.argsort(sources, kind="stable")], (0, edges - len(targets))),
        np.pad(distances, (0, states - len(distances)), constant_values=UNREACHABLE),
    )
    with jax.ensure_compile_time_eval():  # Built inside the caller's jit, the table is still known to `check`.
        return Table(*jax.device_put(table))


def _edges(automaton: Automaton, vocabulary: Vocabulary) -> tuple[np.ndarray, ...]:
    """Each token's group, and then the source, group and target of each edge, in the order of the groups."""
    moves = Moves(automaton)
    later = moves.of(vocabulary.pieces.values())
    first = later if vocabulary.openings is vocabulary.pieces else moves.of(vocabulary.openings.values())
    from_start = {move: moves.target(move, automaton.start) for move in set(first)}
    behaviours = [(move, from_start[opening]) for move, opening in zip(later, first, strict=True)]
    # Sorted, the tokens that lead nowhere are group `NOWHERE`.
    number = {behaviour: group for group, behaviour in enumerate(sorted({(NOWHERE, DEAD), *behaviours}))}
    groups = np.full(max(vocabulary.pieces) + 1, NOWHERE, np.int32)
    groups[list(vocabulary.pieces)] = [number[behaviour] for behaviour in behaviours]

    def pairs(move: int, opened: int) -> np.ndarray:
        opening = np.array([[START], [opened + ENDED]], np.uint16)
        return np.hstack([moves.pairs[move] + ENDED, opening]) if opened != DEAD else moves.pairs[move] + ENDED

    by_group = [pairs(*behaviour) for behaviour in number]
    sources, targets = np.hstack(by_group)
    return groups, sources, np.repeat(np.arange(len(number), dtype=np.int32), [p.shape[1] for p in by_group]), targets


def _distances(sources: np.ndarray, targets: np.ndarray, final: np.ndarray) -> np.ndarray:
    """A breadth-first search backwards from the final states."""
    order = np.argsort(targets, kind="stable")
    predecessors = np.split(sources[order], np.searchsorted(targets[order], np.arange(1, len(final))))
    distances = np.where(final, 0, UNREACHABLE).astype(np.int32)
    queue = collections.deque(np.flatnonzero(final).tolist())
    while queue:
        state = queue.popleft()
        found = predecessors[state][distances[predecessors[state]] == UNREACHABLE]
        distances[found] = distances[state] + 1
        queue.extend(set(found.tolist()))
    return distances
