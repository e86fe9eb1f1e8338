"""Patterns of the JSON numbers within bounds."""

import decimal
import math
from decimal import Decimal
from typing import TypeAlias

from jaxgen.constraints._syntax import either, repeat

Bound: TypeAlias = tuple[float, int]
"""A limit, and 0 if it is allowed itself, 1 for "just above" or -1 for "just below". Bounds compare as tuples."""

_FRACTION = r"(?:\.[0-9]+)?"
_FINEST = Decimal("1e-30")  # Finer bounds move inward: each digit of a bound nests the pattern one level deeper.
_EXACT = decimal.Context(prec=decimal.MAX_PREC)


def integer_bounds(low: Bound, high: Bound) -> tuple[float, float]:
    """The least and the greatest integer within the bounds; infinite where there is no bound."""
    least = low[0] if low[0] == -math.inf else math.floor(low[0]) + 1 if low[1] else math.ceil(low[0])
    most = high[0] if high[0] == math.inf else math.ceil(high[0]) - 1 if high[1] else math.floor(high[0])
    return least, most


def integer_pattern(low: Bound, high: Bound) -> str:
    least, most = integer_bounds(low, high)
    return _signed(Decimal(least), Decimal(most), fractions=False)


def number_pattern(low: Bound, high: Bound) -> str:
    """A number with a bound is written with no exponent, since no finite automaton can compare those."""
    least, most = _inclusive(low, decimal.ROUND_CEILING), _inclusive(high, decimal.ROUND_FLOOR)
    if least > most:
        raise ValueError(f"no number with 30 decimal places or fewer lies between {low[0]} and {high[0]}")
    exponent = "(?:[eE][+-]?[0-9]+)?" if least.is_infinite() and most.is_infinite() else ""
    return _signed(least, most, fractions=True) + exponent


def _inclusive(bound: Bound, rounding: str) -> Decimal:
    # Parsers round to a float, so 0.99999999999999999 is not below 1: the limit is the next float.
    limit, side = bound
    exact = Decimal(repr(math.nextafter(limit, side * math.inf) if side else limit))
    return exact if exact.is_infinite() else exact.quantize(_FINEST, rounding, _EXACT)


def _signed(least: Decimal, most: Decimal, fractions: bool) -> str:
    sides = ("", least, most), ("-", most.copy_negate(), least.copy_negate())
    return either(sign + _unsigned(max(Decimal(0), low), high, fractions) for sign, low, high in sides if high >= 0)


def _unsigned(least: Decimal, most: Decimal, fractions: bool) -> str:
    """Splits the range by the number of digits before the point."""
    low, narrowest = _digits(least)
    high, widest = (None, math.inf) if most.is_infinite() else _digits(most)
    if narrowest == widest:
        return _between(low, high, narrowest, fractions)
    patterns = [_between(low, None, narrowest, fractions)]
    if widest - narrowest > 1:
        patterns.append("[1-9]" + repeat("[0-9]", narrowest, widest - 2) + _FRACTION * fractions)
    if high is not None:
        patterns.append(_between("1", high, int(widest), fractions))
    return either(patterns)


def _digits(number: Decimal) -> tuple[str, int]:
    """The digits without the point and the trailing zeros, and how many places come before the point."""
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    return (whole + fraction).rstrip("0"), len(whole)


def _between(low: str, high: str | None, places: int, fractions: bool) -> str:
    """The rest of a number with `places` more digits before its point, given the rest of each bound it has tied."""
    if not low and not high:
        digit = "[0-9]" if high is None else "0"
        return f"{digit}*" if places < 0 else repeat(digit, places, places) + rf"(?:\.{digit}+)?" * fractions
    first, last = int(low[:1] or 0), 9 if high is None else int(high[:1] or 0)
    digits: dict[tuple[str, str | None], str] = {}
    for value in range(first, last + 1):
        rest = low[1:] if value == first else "", high[1:] if value == last and high is not None else None
        digits[rest] = digits.get(rest, "") + str(value)
    pattern = either(f"[{alike}]{_between(*rest, places - 1, fractions)}" for rest, alike in digits.items())
    pattern = rf"\.{pattern}" if places == 0 else pattern
    return f"(?:{pattern})?" if places <= 0 and not low else pattern
