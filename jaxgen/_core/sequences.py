"""What lists of tokens have in common."""

from collections.abc import Sequence


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two sequences of one type agree on, from their first."""
    low, high = 0, min(len(one), len(other))
    while low < high:  # A bisection, since slices are compared much faster than single tokens.
        middle = (low + high + 1) // 2
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
