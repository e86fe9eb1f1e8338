"""Regular expressions for the decimal numbers in a range."""

import decimal
import math
from collections.abc import Iterable
from decimal import Decimal
from typing import TypeAlias

Bound: TypeAlias = tuple[float, int]
"""A limit, and 0 if it is allowed itself, 1 for "just above" or -1 for "just below". Bounds compare as tuples."""

_FRACTION = r"(?:\.[0-9]+)?"
_FINEST = Decimal("1e-30")  # Finer bounds move inward: each digit of a bound nests the pattern one level deeper.
WIDEST = 10**31  # Likewise for larger ones. See `moved_inward`.
EXACT = decimal.Context(prec=decimal.MAX_PREC)


def integer_bounds(low: Bound, high: Bound) -> tuple[float, float]:
    """The least and the greatest integer within the bounds; infinite where there is no bound."""
    least = low[0] if low[0] == -math.inf else math.floor(low[0]) + 1 if low[1] else math.ceil(low[0])
    most = high[0] if high[0] == math.inf else math.ceil(high[0]) - 1 if high[1] else math.floor(high[0])
    return least, most


def moved_inward(low: Bound, high: Bound) -> tuple[Bound, Bound]:
    """Cuts a finite range at `WIDEST` where it crosses that, since each digit of a bound takes states."""
    if low[0] < -WIDEST < high[0] and low[0] != -math.inf:
        low = -WIDEST, 0
    if low[0] < WIDEST < high[0] != math.inf:
        high = WIDEST, 0
    return low, high


def plain_pattern(low: Bound, high: Bound, *, fractions: bool) -> str:
    """The numbers within the bounds that have no exponent."""
    if fractions:
        least, most = _inclusive(low, decimal.ROUND_CEILING), _inclusive(high, decimal.ROUND_FLOOR)
    else:
        least, most = map(Decimal, integer_bounds(low, high))
    return _signed(least, most, fractions) if least <= most else r"[^\x00-\U0010ffff]"


def _inclusive(bound: Bound, rounding: str) -> Decimal:
    # Parsers round to a float, so 0.99999999999999999 is not below 1: the limit is the next float.
    limit, side = bound
    if 2**53 < abs(limit) < math.inf:  # Such a limit may lie between two floats.
        side = 1 if rounding == decimal.ROUND_CEILING else -1
    exact = Decimal(repr(math.nextafter(limit, side * math.inf) if side else limit))
    return exact if exact.is_infinite() else exact.quantize(_FINEST, rounding, EXACT)


def _signed(least: Decimal, most: Decimal, fractions: bool) -> str:
    sides = ("", least, most), ("-", most.copy_negate(), least.copy_negate())
    return _either(sign + _unsigned(max(Decimal(0), low), high, fractions) for sign, low, high in sides if high >= 0)


def _unsigned(least: Decimal, most: Decimal, fractions: bool) -> str:
    """Splits the range by the number of digits before the point."""
    low, narrowest = _digits(least)
    high, widest = (None, math.inf) if most.is_infinite() else _digits(most)
    if narrowest == widest:
        return _between(low, high, narrowest, fractions)
    patterns = [_between(low, None, narrowest, fractions)]
    if widest - narrowest > 1:
        patterns.append("[1-9]" + _repeat("[0-9]", narrowest, widest - 2) + _FRACTION * fractions)
    if high is not None:
        patterns.append(_between("1", high, int(widest), fractions))
    return _either(patterns)


def _digits(number: Decimal) -> tuple[str, int]:
    """The digits without the point and the trailing zeros, and how many places come before the point."""
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    return (whole + fraction).rstrip("0"), len(whole)


def _between(low: str, high: str | None, places: int, fractions: bool) -> str:
    """The pattern of a number's remaining digits, `places` of which come before the point.

    `low` and `high` are the remaining digits of each bound, for as long as the number's digits have equalled the
    bound's. Once they differ, that bound no longer matters: `low` is then empty, or `high` is `None`.
    """
    if not low and not high:
        digit = "[0-9]" if high is None else "0"
        return f"{digit}*" if places < 0 else _repeat(digit, places, places) + rf"(?:\.{digit}+)?" * fractions
    first, last = int(low[:1] or 0), 9 if high is None else int(high[:1] or 0)
    digits: dict[tuple[str, str | None], str] = {}
    for value in range(first, last + 1):
        rest = low[1:] if value == first else "", high[1:] if value == last and high is not None else None
        digits[rest] = digits.get(rest, "") + str(value)
    pattern = _either(f"[{alike}]{_between(*rest, places - 1, fractions)}" for rest, alike in digits.items())
    pattern = rf"\.{pattern}" if places == 0 else pattern
    return f"(?:{pattern})?" if places <= 0 and not low else pattern


def _either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def _repeat(pattern: str, least: int, most: float) -> str:
    return f"{pattern}{{{least},{'' if most == math.inf else most}}}"
