"""Rounds sizes up, so that nearby ones share a compilation."""


def bucket(size: int) -> int:
    """Multiples of 16 up to 128, then four steps per doubling: past 64, at most a fifth of a bucket is filler."""
    step = max(16, 1 << max((size - 1).bit_length() - 3, 0))
    return max(1, -(-size // step)) * step


def power_of_two(size: int, minimum: int = 1) -> int:
    """The least power of two that holds `size`, for things whose filler costs next to nothing."""
    return max(minimum, 1 << max(size - 1, 0).bit_length())
