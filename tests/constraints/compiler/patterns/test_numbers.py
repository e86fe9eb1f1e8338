"""Which numbers a schema lets through."""

import json
import math
import re
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.text.constrained import accepted, validator_of
from support.text.constrained import schema_constraint as build

from jaxgen.constraints._compiler.patterns.numbers import numbers
from jaxgen.constraints._compiler.patterns.ranges import plain_pattern

LIMITS = st.one_of(
    st.integers(-1200, 1200), st.integers(-12000, 12000).map(lambda n: n / 100), st.sampled_from([0, 1, 10])
)


@settings(max_examples=200)
@given(LIMITS, LIMITS, st.sampled_from([0, 1, None]), st.sampled_from([0, -1, None]))
def test_number_patterns_hold_exactly_the_numbers_within_their_bounds(one, other, above, below):
    least, most = min(one, other), max(one, other) + 2
    low = (-math.inf, 0) if above is None else (least, above)
    high = (math.inf, 0) if below is None else (most, below)
    near = [
        centre + step for centre in (least, most, 0, 100, -1000) for step in (-10, -1, -0.01, -0.001, 0, 0.001, 0.1, 1)
    ]
    integers, decimals = (re.compile(plain_pattern(low, high, fractions=fractions)) for fractions in (False, True))
    for text in (f"{number:.{places}f}" for number in near for places in (0, 1, 2, 4)):
        inside = low <= (json.loads(text), 0) <= high
        assert bool(decimals.fullmatch(text)) == inside, text
        assert bool(integers.fullmatch(text)) == (inside and "." not in text), text


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"exclusiveMinimum": 0, "exclusiveMaximum": 1},
            ["0.9999999999999999", "0.0000000001", "2.5e-07"],
            ["0.99999999999999999", "0.0", "1e-400", "1e+16", "-1e-07"],
        ),
        ({"type": "number", "maximum": 2**63 - 1}, [str(2**63 - 1), "-1e+20"], [f"{2**63 - 1}.0", str(2**63)]),
        ({"type": "number", "maximum": 1.7976931348623157e308}, ["12.5", "1e+20"], ["1e+309"]),
        ({"type": "number"}, ["1e+299", "12E-400"], ["1e+309"]),
        ({"format": "int32"}, ["2147483647", "-2147483648"], ["2147483648", "-2147483649", "1.5"]),
        ({"type": "number", "format": "int64"}, [str(-(2**63))], [str(2**63)]),
        ({"type": "number", "not": {"type": "integer"}}, ["0.5"], ["1", "1.0", "1.00000000000000000001", "1.5e1"]),
        ({"type": "integer", "multipleOf": 86400}, ["0", "-172800"], ["86401", "8640"]),
    ],
)
def test_numbers_at_the_edges(schema, good, bad):
    assert accepted(build(schema), good + bad) == good


@pytest.mark.parametrize(("step", "places"), [(7, 0), (1.5, 1), (0.1, 1), (0.01, 2), (0.05, 2), (0.3, 1), (0.001, 3)])
def test_multiples_are_those_of_exact_arithmetic_and_of_floats(step, places):
    language, validator = numbers((-math.inf, 0), (math.inf, 0), None, (step,), ()), validator_of({"multipleOf": step})
    for count in [*range(-300, 2000), *range(2000, 10**8, 49_999), *range(0, 10**8, 1_234_525)]:
        value = Decimal(count).scaleb(-places)
        is_valid = value % Decimal(str(step)) == 0 and validator.is_valid(json.loads(str(value)))
        if count < 2000 or (step not in (0.3, 0.001) and value < 40_000):
            assert (str(value) in language) == is_valid, value
        else:
            assert is_valid or str(value) not in language, value


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 1e300, "maximum": 1e308},
        {"type": "integer", "exclusiveMinimum": -1e308, "exclusiveMaximum": -1e300},
        {"type": "integer", "minimum": 10**300 + 7, "maximum": 10**300 + 12},
        {"type": "number", "minimum": 10**400},
        {"type": "number", "minimum": -(10**400), "maximum": -(10**31)},
        {"type": "integer", "minimum": 10**40 + 1, "maximum": 10**41, "multipleOf": 3},
        {"type": "integer", "minimum": 10**40 + 1, "maximum": 10**40 + 10**6, "multipleOf": 10_007},
    ],
    ids=lambda schema: str(schema)[:60],
)
def test_huge_bounds(schema):
    limits = [int(limit) for keyword, limit in schema.items() if "imum" in keyword]
    step = schema.get("multipleOf", 1)
    values = {0, *(limit + offset for limit in limits for offset in (-1, 0, 1, -limit % step))}
    values |= {value for limit in limits for value in (limit * 10, limit // 10, -limit)}
    expected = [str(value) for value in values if validator_of(schema).is_valid(value)]
    assert expected
    assert accepted(build(schema), map(str, values)) == expected


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ({"minimum": 1e-300, "maximum": 1e-299}, ["1e-300", "1e-299"]),
        ({"exclusiveMinimum": 0, "maximum": 1e-299}, ["5e-324", "1e-299"]),
    ],
)
def test_a_range_finer_than_the_decimal_places_gives_its_ends(bounds, expected):
    texts = ["0", "5e-324", "1e-300", "1e-299", "1e-298"]
    assert accepted(build({"type": "number", **bounds}), texts) == expected
