"""How large a constraint may get. Each stage checks as it goes, so that an error comes before the cost does."""

MAX_STATES = 50_000
MAX_TABLE_BYTES = 2**27
MAX_PATTERN_LENGTH = 2**23
MAX_ALTERNATIVES = 2_000
BUILD_CPU_SECONDS = 3
BUILD_MEMORY_BYTES = 2**29


def too_large(reason: str) -> ValueError:
    return ValueError(
        f"the constraint is too large: {reason}. Lower its counts (such as {{m,n}}, maxLength and maxItems), "
        r"or narrow its character classes ([A-Za-z] takes one state, and \w, which covers Unicode, hundreds)"
    )
