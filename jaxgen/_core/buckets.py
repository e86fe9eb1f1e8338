"""Rounds sizes up, so that nearby ones share a compilation."""


def bucket(size: int) -> int:
    """Multiples of 16 up to 128, then four steps per doubling: past 64, at most a fifth of a bucket is padding."""
    step = max(16, 1 << max((size - 1).bit_length() - 3, 0))
    return max(1, -(-size // step)) * step


def power_of_two(size: int, minimum: int = 1) -> int:
    """The least power of two that holds `size`, for things whose padding costs next to nothing."""
    return max(minimum, 1 << max(size - 1, 0).bit_length())


def rung(size: int, minimum: int = 1) -> int:
    """The ladder 1, 2, 3, 4, 6, 8, 12, 16, 24, ...: two steps per doubling, so under a third of a rung is padding."""
    top = power_of_two(size)
    return max(minimum, top * 3 // 4 if size <= top * 3 // 4 and top > 2 else top)


def largest_divisor(size: int, most: int) -> int:
    """The size of the largest equal parts, of up to `most`, that `size` can be cut into."""
    return max(part for part in range(1, min(max(most, 1), size) + 1) if size % part == 0)
