"""The layout of the transition table, which the compiler writes and the device looks up."""

from typing import Generic, NamedTuple, TypeVar

A = TypeVar("A")

NOWHERE = 0
"""The group of the tokens that no match holds."""

WORD_BITS = 32
MOST_PARTS = 12
NO_PART = -1


class Action(NamedTuple, Generic[A]):
    """What entering a state does to the stack and the counters. For most states, every field is 0.

    Attributes:
        counts: Whether it counts one more item against the current frame's allowance.
        entry: For a call, the state that it jumps to. Otherwise `DEAD`.
        resume: The state that the call pushes, to go on from after the return.
        deepens: Whether the call counts towards `max_depth`.
        allowance: How many items may be counted inside the call.
        depth: The nesting that the shortest way through the call, and what follows it, needs.
        owed: The fewest tokens that the caller needs, after the return, to finish its own value.
        room: `Table.rooms` of the entry.
    """

    counts: A
    entry: A
    resume: A
    deepens: A
    allowance: A
    depth: A
    owed: A
    room: A


class Table(NamedTuple, Generic[A]):
    """Where each token leads from each state, in NumPy's arrays or in JAX's.

    Tokens that lead to the same place from every state form a group, and share a column. Most groups are banned in most
    states, so the table is sparse: a bit says whether there is an edge, and the number of bits set before it is the
    edge's index.

    A token with a byte that pushes, pops or counts, such as `"},{"`, is a compound. Where it leads depends on the
    stack, so it is followed part by part, and each such byte is a part of its own.

    Attributes:
        groups: `[tokens]`. Each token's group, up to the last token that is text.
        kinds: `[tokens]`. The same, but for a compound it is `num_groups` plus its row in `compounds`.
        compounds: `[batches, batch, MOST_PARTS]`. The groups of the parts, padded with `NO_PART`, the longest first.
        most_parts: `[batches]`. The most parts that a compound of each batch has.
        bits: `[states, words]`. One bit for each group.
        offsets: `[states, words]`. How many bits are set before each word of `bits`.
        targets: `[edges]`. The state that each edge leads to.
        wastes: `[edges]`. How many optional characters each edge adds to a string that has a maximum length.
        distances: `[states]`. The fewest tokens that reach the return or the end.
        depths: `[states]`. The further nesting that those tokens need.
        rooms: `[states]`. Inside a string with a maximum length, that length less the characters that must still come.
        actions: `[states, 8]`. Each state's `Action`.
    """

    groups: A
    kinds: A
    compounds: A
    most_parts: A
    bits: A
    offsets: A
    targets: A
    wastes: A
    distances: A
    depths: A
    rooms: A
    actions: A
