"""The JSON texts of the numbers that a schema allows.

Some validators test `multipleOf` by dividing floats, and to them 0.07 is no multiple of 0.01. Only what passes both
that way and in exact arithmetic is written.
"""

import functools
import itertools
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np

from jaxgen.constraints._compiler.automata.characters import Characters, single
from jaxgen.constraints._compiler.automata.language import NO_TEXT, Language, explore, one_of
from jaxgen.constraints._compiler.limits import cached, check_time
from jaxgen.constraints._compiler.patterns.python import full_matches
from jaxgen.constraints._compiler.patterns.ranges import (
    EXACT,
    WIDEST,
    Bound,
    integer_bounds,
    moved_inward,
    plain_pattern,
)

_EXACT_FLOATS = 10**15
_FRACTION = r"(?:\.[0-9]+)?"
_WITHIN_FLOATS = (
    rf"-?(?:0|[1-9][0-9]*){_FRACTION}[eE](?:-[0-9]+|\+?[0-9]{{1,2}})|-?[1-9]{_FRACTION}[eE]\+?[12][0-9]{{2}}"
)
_EXPONENTS = [("-(?:0[5-9]|[1-9][0-9])", 1e-99, 1e-4), (r"\+(?:1[6-9]|2[0-9])", 1e16, 1e30)]  # As Python writes them.
_SHORT = r"-?[0-9]+|-?[0-9]{1,9}\.[0-9]{1,6}"  # Parsing these into a float loses no digit of a fraction.
_LARGEST_MODULUS = 4_096
_TRIED, _TRIED_WHOLES = 5_000, 40_000


@cached(256)
def numbers(low: Bound, high: Bound, whole: bool | None, steps: tuple[float, ...], gaps: tuple[int, ...]) -> Language:
    """The JSON numbers within the bounds that are multiples of all `steps` and of no `gaps`.

    `whole` says that they must be integers, or must not. All this holds whether or not a parser rounds to floats.
    """
    low, high = moved_inward(low, high)
    if whole is False or any(isinstance(step, float) for step in steps):
        low, high = max(low, (-_EXACT_FLOATS, 0)), min(high, (_EXACT_FLOATS, 0))
    if low > high:
        return NO_TEXT
    is_huge = low[0] >= WIDEST or high[0] <= -WIDEST
    language = _huge_integers(low, high) if is_huge else full_matches(plain_pattern(low, high, fractions=False))
    if not (whole or gaps or is_huge):
        decimals, is_free = full_matches(plain_pattern(low, high, fractions=True)), not steps and whole is None
        language |= decimals | _with_exponents(low, high) if is_free else decimals & full_matches(_SHORT)
    if whole is False:
        language &= full_matches(r".*\..*[1-9].*")
    for step in steps:
        language &= _multiples(step, low, high)
    for gap in gaps:
        language -= _exact_multiples(gap)
    return language if language or whole or steps else _ends(low, high)


def _ends(low: Bound, high: Bound) -> Language:
    """The two ends of a range that is too narrow for the decimal places that are written, such as 1e-40 to 1e-39."""
    ends = (math.nextafter(limit, side * math.inf) if side else limit for limit, side in (low, high) if abs(limit) < 1)
    return one_of(repr(end) for end in ends if end and low <= (end, 0) <= high)


def _huge_integers(low: Bound, high: Bound) -> Language:
    """The integers of a range on one side of zero. A pattern of them would nest one level deeper for each digit."""
    least, most = integer_bounds(low, high)
    sign, least, most = ("", least, most) if least > 0 else ("-", -most, -least)
    bounds = [str(limit) for limit in (least, most) if limit != math.inf]
    longest = len(bounds[-1]) + 1

    # A state is the number of digits read, and how they compare with as many digits of each bound: -1, 0 or 1.
    def step(state: tuple[int, ...]) -> tuple[bool, list[tuple[Characters, tuple[int, ...]]]]:
        count, *orders = state
        if count < 0:
            return False, [(single(sign), (0, *orders))]
        edges = []
        for digit in "0123456789"[count == 0 :]:
            ahead = (bound[count : count + 1] for bound in bounds)
            after = [order or (digit > other) - (digit < other) for order, other in zip(orders, ahead, strict=True)]
            edges.append((single(digit), (min(count + 1, longest), *after)))
        is_within = (count, orders[0]) >= (len(bounds[0]), 0)
        return is_within and (most == math.inf or (count, orders[1]) <= (len(bounds[1]), 0)), edges

    return explore((-len(sign), *[0] * len(bounds)), step)


def _with_exponents(low: Bound, high: Bound) -> Language:
    """Numbers with an exponent. No DFA can compare them with a bound, so only forms wholly within it are allowed."""
    if low[0] == -math.inf and high[0] == math.inf:
        return full_matches(_WITHIN_FLOATS)
    forms = (
        f"{sign}[1-9]{_FRACTION}e{exponents}"
        for sign, least, most in [("", low[0], high[0]), ("-", -high[0], -low[0])]
        for exponents, smallest, largest in _EXPONENTS
        if least < smallest and largest < most
    )
    return functools.reduce(Language.__or__, map(full_matches, forms), NO_TEXT)


def is_multiple(value: float, step: float) -> set[bool]:
    """The answers of exact and of floating-point arithmetic: `{True}`, `{False}`, or both where they disagree."""
    exact = Fraction(str(value)) % Fraction(str(step)) == 0
    check_time()
    if isinstance(step, int):
        return {exact, Fraction(value) % step == 0}
    return {exact, abs(value) < 1e300 and (value / step).is_integer()}


def _multiples(step: float, low: Bound, high: Bound) -> Language:
    """The multiples of `step`. It also holds malformed and out-of-range texts, so intersect it with a range."""
    exact = Fraction(str(step))
    if exact == step and _scaled(exact)[0] <= _LARGEST_MODULUS:
        return _exact_multiples(exact)
    is_unit_fraction = exact.numerator == 1 and exact.denominator <= 100
    language = (
        _unit_fraction_multiples(exact.denominator) if is_unit_fraction else _multiples_near_zero(step, low, high)
    )
    # If the step's rounding error is this small, dividing an exact float, such as a quarter, gives an exact result.
    if exact.numerator < 100 and abs(Fraction(step) / exact - 1) <= Fraction(1, 2**54):
        quarters = _exact_multiples(Fraction(exact.numerator, math.gcd(exact.denominator, 4)))
        language |= quarters & full_matches(r"-?[0-9]{1,9}(?:\.[0-9]+)?")
    return language


def _exact_multiples(step: Fraction | int) -> Language:
    """A DFA whose state is the remainder of the digits so far, after scaling by ten until the step is an integer."""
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
def _unit_fraction_multiples(count: int) -> Language:
    """The multiples of `1 / count`. Runs of integer parts that pass with the same fractions share a pattern."""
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


def _multiples_near_zero(step: float, low: Bound, high: Bound) -> Language:
    """The multiples nearest to zero, tried one by one."""
    exact = Fraction(str(step))
    first = -math.inf if low[0] == -math.inf else math.ceil(Fraction(low[0]) / exact)
    last = math.inf if high[0] == math.inf else math.floor(Fraction(high[0]) / exact)
    first = int(max(first, min(-_TRIED // 2, last - _TRIED)))
    parsed = int if isinstance(step, int) else float
    tried = (EXACT.multiply(count, Decimal(str(step))) for count in range(first, int(min(last, first + _TRIED)) + 1))
    passed = (value for value in tried if is_multiple(parsed(value), step) == {True})
    return one_of(f"{form:f}" for value in passed for form in (value, value.normalize(EXACT)))
