"""Schemas made of random keywords, under which nothing that `jsonschema` rejects may be written."""

import json
import random

import pytest
from support.text.constrained import accepted, least_budget, samples, schema_constraint, validator_of

TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
NAMES = ["a", "b", "ab"]
SCALARS = [None, True, 0, 1, 2, 6, -1, 1.5, "", "a", "b", "ab", "abc", "a\n"]
DRAFTS = [f"http://json-schema.org/draft-0{n}/schema#" for n in (6, 7)] + [
    "https://json-schema.org/draft/2020-12/schema"
] * 4


def random_value(rng, depth=2):
    kind = rng.randrange(3) if depth else 0
    if kind == 1:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 2:
        return {name: random_value(rng, depth - 1) for name in NAMES if rng.random() < 0.5}
    return rng.choice(SCALARS)


def random_schema(rng, depth, is_inside=False):
    """A reference to the root comes only inside an array or an object, where it cannot loop."""
    if rng.random() < 0.1:
        return {"$ref": "#"} if is_inside else rng.random() < 0.8

    def here():
        return random_schema(rng, depth - 1, is_inside)

    def inner():
        return random_schema(rng, depth - 1, True)

    def count(*keywords):
        return {rng.choice(keywords): rng.choice([0, 1, 2, 2, 7][: 5 - (keywords[0][:3] == "min")])}

    patterns = ["^a", "b$", "^.$", "^(?!ab)"]
    leaves = [
        *[lambda: {"type": rng.sample(TYPES, rng.randint(1, 3))}] * 3,
        lambda: {"enum": [random_value(rng, rng.randrange(2)) for _ in range(3)]},
        lambda: {"const": random_value(rng, 1)},
        lambda: count("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        lambda: count("minLength", "minItems", "minProperties"),
        lambda: count("maxLength", "maxItems", "maxProperties"),
        lambda: {"multipleOf": rng.choice([2, 3, 0.5])},
        lambda: {"pattern": rng.choice(patterns)},
        lambda: {"required": rng.sample(NAMES, rng.randint(1, 2))},
        lambda: {"uniqueItems": True},
        lambda: {"dependentRequired": {rng.choice(NAMES): rng.sample(NAMES, 1)}},
    ]
    branches = [
        *[lambda: {rng.choice(["allOf", "anyOf", "oneOf", "oneOf"]): [here(), here()]}] * 3,
        *[lambda: {"not": here()}] * 2,
        *[lambda: {"properties": {name: inner() for name in NAMES if rng.random() < 0.6}}] * 3,
        lambda: {"if": here(), "then": here(), "else": here()},
        lambda: {rng.choice(["dependentSchemas", "dependencies"]): {rng.choice(NAMES): here()}},
        lambda: {rng.choice(["additionalProperties", "unevaluatedProperties", "propertyNames"]): inner()},
        lambda: {"patternProperties": {rng.choice(patterns): inner()}},
        lambda: {rng.choice(["items", "items", "unevaluatedItems"]): inner()},
        lambda: {"prefixItems": [inner(), inner()]},
        lambda: {"contains": inner(), **rng.choice([{}, count("minContains", "maxContains")])},
    ]
    makers = rng.sample(leaves + branches * 2 * (depth > 0), rng.randint(1, 3))
    return {keyword: value for make in makers for keyword, value in make().items()}


def check(seed):
    """Whether the schema was built."""
    rng = random.Random(seed)
    schema = {"$schema": rng.choice(DRAFTS), "allOf": [random_schema(rng, 3)]}
    try:
        constraint = schema_constraint(schema)
    except ValueError:
        return False
    texts = accepted(constraint, [json.dumps(random_value(rng)) for _ in range(64)])
    if least_budget(constraint) < 60:
        texts += samples("bytes", constraint, 200)
    validator = validator_of(schema)
    assert [text for text in texts if not validator.is_valid(json.loads(text))] == [], (seed, schema)
    return True


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 500), marks=pytest.mark.slow)])
def test_nothing_invalid_is_written(seeds):
    assert sum(map(check, seeds)) >= len(seeds) / 2  # Many random schemas allow nothing.
