"""The decimal texts of the multiples of a number.

Some validators divide floats, and to them 0.07 is no multiple of 0.01. Only what passes both ways is written.
"""

import functools
import itertools
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np

from jaxgen.constraints._bounds import Bound, plain_pattern
from jaxgen.constraints._characters import Characters, single
from jaxgen.constraints._language import Language, explore, one_of
from jaxgen.constraints._pattern import full_matches

SHORT_DECIMAL = r"-?[0-9]+|-?[0-9]{1,9}\.[0-9]{1,6}"
"""Parsing these into a float loses no digit of a fraction."""

_LARGEST_MODULUS = 4_096
_TRIED, _TRIED_WHOLES = 5_000, 40_000


def is_multiple(value: float, step: float) -> set[bool]:
    """The verdicts of exact arithmetic and of that of floats."""
    exact = Fraction(str(value)) % Fraction(str(step)) == 0
    if isinstance(step, int):
        return {exact, value % step == 0}
    return {exact, abs(value) < 1e300 and (value / step).is_integer()}


def multiples(step: float, low: Bound, high: Bound) -> Language:
    """Holds other texts too, which are no numbers or are out of bounds."""
    exact = Fraction(str(step))
    if exact == step and _scaled(exact)[0] <= _LARGEST_MODULUS:
        return exact_multiples(exact)
    is_a_share = exact.numerator == 1 and exact.denominator <= 100
    language = _shares(exact.denominator) if is_a_share else _smallest(step, low, high)
    # So small an error in the step is rounded away wherever the value itself is exact, as quarters are.
    if exact.numerator < 100 and abs(Fraction(step) / exact - 1) <= Fraction(1, 2**54):
        quarters = exact_multiples(Fraction(exact.numerator, math.gcd(exact.denominator, 4)))
        language |= quarters & full_matches(r"-?[0-9]{1,9}(?:\.[0-9]+)?")
    return language


def exact_multiples(step: Fraction | int) -> Language:
    """Reads a number's digits into the remainder of its value, scaled until the step is whole."""
    modulus, places = _scaled(Fraction(step))

    def advance(state: tuple[int, int | None]) -> tuple[bool, list[tuple[Characters, tuple[int, int | None]]]]:
        remainder, read = state  # `read` counts the digits after the point.
        edges: list[tuple[Characters, tuple[int, int | None]]] = [(single("0"), state)]
        if read != places:
            after = None if read is None else read + 1
            edges = [(single(str(digit)), ((remainder * 10 + digit) % modulus, after)) for digit in range(10)]
        if read is None:
            edges += [(single("-"), state), (single("."), (remainder, 0))]
        return remainder * 10 ** (places - (read or 0)) % modulus == 0, edges

    start: tuple[int, int | None] = 0, None
    return explore(start, advance)


def _scaled(step: Fraction) -> tuple[int, int]:
    places = next(places for places in itertools.count() if (step * 10**places).denominator == 1)
    return int(step * 10**places), places


@functools.cache
def _shares(count: int) -> Language:
    """The multiples of `1 / count`. Which fractions pass changes only now and then as the whole part grows."""
    values = np.arange(_TRIED_WHOLES * count).reshape(-1, count) / count
    passes = values / (1 / count) % 1 == 0
    changes = np.flatnonzero((passes[1:] != passes[:-1]).any(axis=1)) + 1
    digits = [f"{Decimal(share) / count:f}"[2:] or "0" for share in range(count)]
    patterns = []
    for first, end in itertools.pairwise([0, *changes.tolist(), _TRIED_WHOLES]):
        fraction = rf"(?:\.(?:{'|'.join(itertools.compress(digits, passes[first]))})0*)"
        patterns.append(
            plain_pattern((first, 0), (end - 1, 0), fractions=False) + fraction + "?" * int(passes[first, 0])
        )
    return full_matches(f"-?(?:{'|'.join(patterns)})")


def _smallest(step: float, low: Bound, high: Bound) -> Language:
    """The multiples nearest to zero, tried one by one."""
    exact = Fraction(str(step))
    first = -math.inf if low[0] == -math.inf else math.ceil(Fraction(low[0]) / exact)
    last = math.inf if high[0] == math.inf else math.floor(Fraction(high[0]) / exact)
    first = int(max(first, min(-_TRIED // 2, last - _TRIED)))
    tried = (count * Decimal(str(step)) for count in range(first, int(min(last, first + _TRIED)) + 1))
    passed = (value for value in tried if is_multiple(float(value), step) == {True})
    return one_of(f"{form:f}" for value in passed for form in (value, value.normalize()))
