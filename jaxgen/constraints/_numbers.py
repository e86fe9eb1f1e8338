"""The JSON texts of the numbers that a schema allows."""

import functools
import math

from jaxgen.constraints._bounds import Bound, plain_pattern
from jaxgen.constraints._language import NO_TEXT, Language
from jaxgen.constraints._multiples import SHORT_DECIMAL, exact_multiples, multiples
from jaxgen.constraints._pattern import full_matches

_WIDEST = 10**31  # Wider bounds, such as the largest float, move inward: each of their digits takes states.
_EXACT_FLOATS = 10**15
_FRACTION = r"(?:\.[0-9]+)?"
_WITHIN_FLOATS = (
    rf"-?(?:0|[1-9][0-9]*){_FRACTION}[eE](?:-[0-9]+|\+?[0-9]{{1,2}})|-?[1-9]{_FRACTION}[eE]\+?[12][0-9]{{2}}"
)
_EXPONENTS = [("-(?:0[5-9]|[1-9][0-9])", 1e-99, 1e-4), (r"\+(?:1[6-9]|2[0-9])", 1e16, 1e30)]  # As Python writes them.


@functools.lru_cache(maxsize=256)
def numbers(low: Bound, high: Bound, whole: bool | None, steps: tuple[float, ...], gaps: tuple[int, ...]) -> Language:
    """The JSON numbers within the bounds that are multiples of all `steps` and of no `gaps`.

    `whole` says that they must be integers, or must not. All this holds whether or not a parser rounds to floats.
    """
    if low[0] < -_WIDEST < high[0] and low[0] != -math.inf:
        low = -_WIDEST, 0
    if low[0] < _WIDEST < high[0] != math.inf:
        high = _WIDEST, 0
    if whole is False or any(isinstance(step, float) for step in steps):
        low, high = max(low, (-_EXACT_FLOATS, 0)), min(high, (_EXACT_FLOATS, 0))
    language = full_matches(plain_pattern(low, high, fractions=False))
    if not (whole or gaps):
        decimals, is_free = full_matches(plain_pattern(low, high, fractions=True)), not steps and whole is None
        language |= decimals | _with_exponents(low, high) if is_free else decimals & full_matches(SHORT_DECIMAL)
    if whole is False:
        language &= full_matches(r".*\..*[1-9].*")
    for step in steps:
        language &= multiples(step, low, high)
    for gap in gaps:
        language -= exact_multiples(gap)
    return language


def _with_exponents(low: Bound, high: Bound) -> Language:
    """No finite automaton can compare these with a bound, so only forms that are sure to be within it are written."""
    if low[0] == -math.inf and high[0] == math.inf:
        return full_matches(_WITHIN_FLOATS)
    forms = (
        f"{sign}[1-9]{_FRACTION}e{exponents}"
        for sign, least, most in [("", low[0], high[0]), ("-", -high[0], -low[0])]
        for exponents, smallest, largest in _EXPONENTS
        if least < smallest and largest < most
    )
    return functools.reduce(Language.__or__, map(full_matches, forms), NO_TEXT)
