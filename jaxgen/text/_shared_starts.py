"""Finds the starts that prompts share."""

import itertools
from collections.abc import Sequence

from jaxgen._core.sequences import common_length
from jaxgen._protocols.model import Model

SHORTEST_START = 32
"""Prefilling fewer tokens takes about as long as the extra programs that would share them."""


def common_start(rows: Sequence[list[int]]) -> int:
    """How many tokens all rows agree on."""
    return common_length(min(rows, default=[]), max(rows, default=[]))


def can_share(model: Model, longest: int) -> bool:
    """Whether the start of a text of up to so many tokens has the same cache whatever follows it.

    An encoder looks ahead, and past a limit some rotary positions depend on the length of the whole text.
    """
    return not model.is_encoder_decoder and longest <= (model.rope_switch_length or longest)


def shared_starts(rows: Sequence[list[int]], overhead: int = 0) -> list[tuple[int, ...]]:
    """For each row, the lengths of the starts that are worth prefilling once for it and others, the shortest first.

    `overhead` is what one more start costs, counted in tokens.
    """
    found: list[tuple[int, ...]] = [()] * len(rows)
    order = sorted((index for index, row in enumerate(rows) if len(row) >= SHORTEST_START), key=rows.__getitem__)
    branches: list[tuple[tuple[int, ...], list[int]]] = [((), order)] if order else []
    while branches:  # A walk of the rows' trie.
        lengths, members = branches.pop()
        depth = common_length(rows[members[0]], rows[members[-1]])
        gain = depth - max(lengths, default=0)
        if len(members) > 1 and gain >= SHORTEST_START and (len(members) - 1) * gain >= overhead:
            lengths = (*lengths, depth)
        following = {index: rows[index][depth : depth + 1] for index in members}
        for token, group in itertools.groupby(members, following.__getitem__):
            if len(branch := list(group)) > 1 and token:
                branches.append((lengths, branch))
            for index in branch:
                found[index] = lengths
    return found
