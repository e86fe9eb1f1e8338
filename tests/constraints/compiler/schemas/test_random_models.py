"""Random pydantic models, each of which accepts all that is written for it, unless building names its field."""

import collections
import dataclasses
import datetime
import enum
import itertools
import random
import re
import uuid
import warnings
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import Field
from support.text.constrained import least_budget, samples, schema_constraint
from typing_extensions import TypeAliasType, TypedDict

Level = enum.IntEnum("Level", {"LOW": 1, "MIDDLE": 4, "HIGH": 9})
Word = enum.StrEnum("Word", {"A": "a", "AB": "ab", "BBBB": "bbbb"})
Mixed = enum.Enum("Mixed", {"PAIR": (1, 2), "ONE": 1})

# For each family of types, the checks that apply to it. Any of them can hold together.
BOUNDS = {"ge": [0, 2], "gt": [-1, 1], "le": [4, 10], "lt": [5, 9]}
LENGTHS = {"min_length": [1, 2], "max_length": [2, 3]}
FAMILIES = [
    (
        [int, float, int | float, int | None, Level, Literal[0, 4, 12], Any, pydantic.StrictFloat, bool | int],
        BOUNDS | {"multiple_of": [2, 4]},
    ),
    ([float, pydantic.FiniteFloat], BOUNDS | {"multiple_of": [0.5, 0.1]}),
    ([pydantic.ByteSize, Decimal | int], BOUNDS),
    ([Decimal], BOUNDS | {"max_digits": [3], "decimal_places": [0, 1]}),
    (
        [str, str | None, Word, Literal["b", "ab", "aaaa"], Word | str, pydantic.constr(strip_whitespace=True)],
        LENGTHS | {"pattern": ["^a", "b$", re.compile("^[^c]*$", re.IGNORECASE)]},
    ),
    ([bytes, pydantic.Base64Bytes, pydantic.Base64UrlBytes, pydantic.SecretStr, pydantic.SecretBytes], LENGTHS),
    ([pydantic.HttpUrl, pydantic.AnyUrl, pydantic.RedisDsn], {"min_length": [12], "max_length": [18, 19]}),
    ([set, frozenset, list, dict, tuple, str | list[int], tuple[int, bool]], LENGTHS),
    ([datetime.date, datetime.timedelta], {}),
    ([datetime.datetime, datetime.time, pydantic.NaiveDatetime, uuid.UUID, complex, Mixed, bool], {}),
]
VALIDATORS = [
    pydantic.BeforeValidator(lambda value: value),
    pydantic.AfterValidator(lambda value: value),
    pydantic.WrapValidator(lambda value, handler: handler(value)),
]
CONFIGS = [
    *[{}] * 4,
    {"str_strip_whitespace": True, "str_max_length": 24},
    {"str_to_lower": True, "extra": "allow"},
    {"val_json_bytes": "base64", "extra": "forbid"},
    {"val_json_bytes": "hex", "ser_json_temporal": "seconds"},
    {"regex_engine": "python-re", "ser_json_bytes": "base64"},
]


def annotated(rng, annotation, checks):
    for name in rng.sample(sorted(checks), rng.randint(0, min(len(checks), 3))):
        validators = rng.sample(VALIDATORS, rng.randrange(2))
        annotation = Annotated[annotation, *validators, Field(**{name: rng.choice(checks[name])})]
    return annotation


def random_type(rng, depth):
    if depth == 0 or rng.random() < 0.5:
        types, checks = rng.choice(FAMILIES)
        return annotated(rng, rng.choice(types), checks)
    inner = random_type(rng, depth - 1)
    key = rng.choice([str, int, Word, annotated(rng, str, LENGTHS), Annotated[int, Field(ge=0)]])
    sized = [list[inner], Sequence[inner], collections.deque[inner], tuple[inner, ...], set[inner], dict[key, inner]]
    others = [
        inner | None,
        TypeAliasType("Alias", inner),
        TypedDict("Record", {"x": inner}),
        NamedTuple("Row", [("x", inner)]),
        dataclasses.make_dataclass("Data", [("x", inner)]),
        pydantic.create_model("Inner", x=(inner, ...)),
    ]
    return annotated(rng, rng.choice(sized), LENGTHS) if rng.random() < 0.6 else rng.choice(others)


def check_random(seed):
    rng = random.Random(seed)
    return check(random_type(rng, 2), rng.choice(CONFIGS))


def check(annotation, config):
    """Whether the model was built with no warning or error, and sampled."""
    model = pydantic.create_model("Model", __config__=config, x=(annotation, ...))
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            constraint = schema_constraint(model)
    except (ValueError, UserWarning) as problem:
        # A named tuple's field goes by its position, and a type alias is defined apart from the fields that use it.
        assert re.search(r"\.x has|/properties/x|/Row/prefixItems/0|\$defs/\w*Alias", str(problem)), (
            annotation,
            config,
        )
        return False
    if least_budget(constraint) > 60:
        return False
    for text in samples("bytes", constraint, 200):
        try:
            model.model_validate_json(text)
        except (pydantic.ValidationError, TypeError) as error:
            pytest.fail(f"{annotation} with {config} rejects {text}: {error}")
    return True


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)])
def test_what_is_written_is_accepted_or_the_field_is_named(seeds):
    assert sum(map(check_random, seeds)) >= 0.7 * len(seeds)


@pytest.mark.slow
@pytest.mark.parametrize(("types", "checks"), [family for family in FAMILIES if family[1]])
def test_each_check_on_each_type(types, checks):
    cases = itertools.product(types, [[], VALIDATORS[1:2]], checks.items())
    results = [check(Annotated[kind, *after, Field(**{name: values[-1]})], {}) for kind, after, (name, values) in cases]
    assert sum(results) >= 0.7 * len(results)
