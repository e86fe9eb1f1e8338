"""Which JSON texts a schema lets through, against `jsonschema`."""

import datetime
import enum
import itertools
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.constrained import accepted, samples, tokenizer

from jaxgen import constraints
from jaxgen.constraints._numbers import integer_pattern, number_pattern

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}


def build(schema):
    return constraints.json_schema(tokenizer("bytes"), schema)


def closed(properties, **more):
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


SCALARS = [
    None,
    True,
    False,
    0,
    1,
    -1,
    7,
    12,
    100,
    0.5,
    -2.25,
    "",
    "a",
    "ab",
    "abc",
    "ba",
    "b",
    "1",
    'a"',
    "\\",
    "a\n",
    "é",
]
ARRAYS = [list(items) for size in range(5) for items in itertools.product([1, "a"], repeat=size)]
OBJECTS = [
    {name: value for name, value in zip("abc", values, strict=True) if value is not None}
    for values in itertools.product([None, 1, "a"], repeat=3)
]
VALUES = [*SCALARS, *ARRAYS, *OBJECTS, {'a"\\.': 1}, {'a"\\x': 1}, [[1], []], [{"a": 1}]]

SCHEMAS = {
    "types": {"type": ["null", "boolean", "number", "string"]},
    "annotations": {"$id": "urn:a", "title": "A", "description": "B", "default": 1, "$comment": "C", **INTEGER},
    "integer bounds": {**INTEGER, "minimum": -0.5, "exclusiveMaximum": 12},
    "number bounds": {"type": "number", "exclusiveMinimum": -2.25, "maximum": 7},
    "lengths": {**STRING, "minLength": 1, "maxLength": 2},
    "keywords of another type": {"type": ["integer", "string"], "maxLength": 1, "minimum": 7, "minItems": 9},
    "unanchored pattern": {**STRING, "pattern": "b"},
    "half-anchored pattern": {**STRING, "pattern": "^b|c$"},
    "pattern with escapes": {**STRING, "pattern": r"^a?[^a-z]\Z"},
    "pattern within lengths": {**STRING, "pattern": r"^[a-c]{1,2}\Z", "minLength": 1, "maxLength": 2},
    "enum": {"enum": [1, "é", 'a"', None, [1, "a"], {"a": 1}, [], {}]},
    "enum and type": {"enum": [1, True, "a", 0.5], "type": ["integer", "string"]},
    "enum and limits": {
        "enum": [1, 12, "a", "abc", "b", [1], ["a"]],
        "maximum": 7,
        "maxLength": 2,
        "pattern": "a",
        "items": STRING,
    },
    "const in enum": {"enum": [0, 1, True], "const": True},
    "array": {"type": "array", "items": INTEGER, "uniqueItems": False},
    "array sizes": {"type": "array", "items": {"enum": [1, "a"]}, "minItems": 2, "maxItems": 3},
    "empty array": {"type": "array", "maxItems": 0},
    "nested arrays": {"type": "array", "items": {"type": "array", "items": INTEGER}},
    "tuple": {"type": "array", "prefixItems": [INTEGER, STRING], "items": False},
    "tuple and more": {"type": "array", "prefixItems": [STRING], "items": INTEGER, "minItems": 3},
    "tuple cut short": {"type": "array", "prefixItems": [INTEGER, STRING, STRING], "minItems": 1, "maxItems": 2},
    "all optional": closed({"a": INTEGER, "b": STRING, "c": INTEGER}),
    "middle required": closed({"a": INTEGER, "b": STRING, "c": INTEGER}, required=["b"]),
    "ends required": closed({"a": INTEGER, "b": STRING, "c": INTEGER}, required=["c", "a"]),
    "forbidden property": closed({"a": False, "b": STRING}),
    "name to escape": closed({'a"\\.': INTEGER}),
    "empty object": closed({}),
    "map": {"type": "object", "additionalProperties": INTEGER},
    "anyOf and siblings": {**STRING, "anyOf": [{"maxLength": 1}, {"minLength": 3}, NULL]},
    "anyOf required": closed({"a": INTEGER, "b": INTEGER}, anyOf=[{"required": ["a"]}, {"required": ["b"]}]),
    "allOf": {"allOf": [{"type": "number", "minimum": 1}, {**INTEGER, "maximum": 12}]},
    "allOf of objects": {
        "allOf": [closed({"a": {"enum": [1, "a"]}, "b": STRING}), {"properties": {"a": INTEGER, "c": INTEGER}}]
    },
    "oneOf by type": {"oneOf": [INTEGER, STRING]},
    "oneOf by range": {**INTEGER, "oneOf": [{"maximum": 0}, {"minimum": 7}]},
    "oneOf by tag": {"oneOf": [closed({"a": {"const": tag}, "b": STRING}, required=["a"]) for tag in (1, "a")]},
    "$ref and siblings": {"$defs": {"a/b": STRING, "c": {"$ref": "#/$defs/a~1b"}}, "$ref": "#/$defs/c", "minLength": 2},
}


@pytest.mark.parametrize("case", SCHEMAS)
def test_exactly_the_valid_values_pass(case):
    validator = jsonschema.Draft202012Validator(SCHEMAS[case])
    texts = [
        json.dumps(value, ensure_ascii=False, separators=s) for value in VALUES for s in [(", ", ": "), (",", ":")]
    ]
    expected = [text for text in texts if validator.is_valid(json.loads(text))]
    assert expected
    assert accepted(build(SCHEMAS[case]), texts) == expected


def test_only_well_formed_json_passes():
    good = ['[ "\\u00e9\\/", -0.5e+3 ]', '["\\ud83d\\ude00"]', '["\x7f"]', "[ ]", "[1E5]"]
    bad = ["[1,]", "[,1]", "[01]", "[1.]", "[+1]", "[٣]", '["\n"]', '["\\x"]', '["\\ud83d"]', '["\\u12"]', "[1", "[  ]"]
    assert accepted(build({"items": {"type": ["string", "number"]}}), good + bad) == good


def test_constants_outside_ascii_may_be_escaped():
    texts = [json.dumps({"größe": "😀"}, ensure_ascii=escaped) for escaped in (True, False)]
    assert accepted(build(closed({"größe": {"const": "😀"}})), texts) == texts


def test_a_pattern_passes_only_what_validators_agree_on():
    assert accepted(build({"pattern": r"^\d\D$"}), ['"1a"', '"1é"', '"٣a"', '"1٣"']) == ['"1a"', '"1é"']


LIMITS = st.one_of(
    st.integers(-1200, 1200), st.integers(-12000, 12000).map(lambda n: n / 100), st.sampled_from([0, 1, 10])
)


@settings(max_examples=200)
@given(LIMITS, LIMITS, st.sampled_from([0, 1, None]), st.sampled_from([0, -1, None]))
def test_number_patterns_hold_exactly_the_numbers_within_their_bounds(one, other, above, below):
    least, most = min(one, other), max(one, other) + 2
    low = (-float("inf"), 0) if above is None else (least, above)
    high = (float("inf"), 0) if below is None else (most, below)
    near = [
        centre + step for centre in (least, most, 0, 100, -1000) for step in (-10, -1, -0.01, -0.001, 0, 0.001, 0.1, 1)
    ]
    integers, numbers = re.compile(integer_pattern(low, high)), re.compile(number_pattern(low, high))
    for text in (f"{number:.{places}f}" for number in near for places in (0, 1, 2, 4)):
        inside = low <= (json.loads(text), 0) <= high
        assert bool(numbers.fullmatch(text)) == inside, text
        assert bool(integers.fullmatch(text)) == (inside and "." not in text), text


def test_a_number_that_would_round_onto_an_exclusive_bound_is_banned():
    texts = ["0.9999999999999999", "0.99999999999999999", "0.0000000001", "0.0", "1e-3"]
    assert accepted(build({"exclusiveMinimum": 0, "exclusiveMaximum": 1}), texts) == [texts[0], texts[2]]


def test_dates_are_those_of_the_calendar():
    days = [(y, m, d) for y in (0, 1900, 2000, 2023, 2024) for m in range(14) for d in (0, 1, 28, 29, 30, 31, 32)]
    texts = [f'"{year:04}-{month:02}-{day:02}"' for year, month, day in days]
    validator = jsonschema.Draft202012Validator({"format": "date"}, format_checker=jsonschema.FormatChecker())
    assert accepted(build({"format": "date"}), texts) == [t for t in texts if validator.is_valid(json.loads(t))]


@pytest.mark.parametrize(
    ("name", "parse", "example"),
    [
        ("time", datetime.time.fromisoformat, "23:59:01.5+02:00"),
        ("date-time", datetime.datetime.fromisoformat, "2024-02-29T00:00:00Z"),
        ("uuid", uuid.UUID, str(uuid.UUID(int=2**127 - 12345))),
        ("ipv4", pydantic.TypeAdapter(pydantic.IPvAnyAddress).validate_python, "192.0.2.255"),
        (
            "email",
            jsonschema.Draft202012Validator({"format": "email"}, format_checker=jsonschema.FormatChecker()).validate,
            "a.b+c@mail.example.org",
        ),
    ],
)
def test_formats(name, parse, example):
    constraint = build({"format": name})
    assert accepted(constraint, [f'"{example}"', f'"{example}."']) == [f'"{example}"']
    for text in samples("bytes", constraint, 200):
        parse(json.loads(text))


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(default=9, ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    size: Size | None = None


class Owner(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    at: tuple[bool, float] | None = None
    toys: dict[str, int] = {}


def test_a_pydantic_model_accepts_every_sample():
    constraint = build(Owner)
    owners = [Owner.model_validate_json(text, strict=True) for text in samples("bytes", constraint, 200)]
    assert {type(owner.pet) for owner in owners} == {Cat, Dog}
    own = Owner(pet=Dog(size=Size.LARGE), at=(True, 1e-7), toys={"ball": 2}).model_dump_json()
    assert accepted(constraint, [own]) == [own]


def test_json_text_as_people_save_it():
    assert accepted(build('\ufeff{\r\n"type": "string", "maxLength": 1.0}'), ['"a"', '"ab"']) == ['"a"']


def test_many_optional_properties():
    texts = ['{"p0": 1}', '{"p3": 1, "p99": 2}', '{"p99": 2, "p3": 1}', '{"p3": 1, "p3": 1}']
    assert accepted(build(closed({f"p{index}": INTEGER for index in range(100)})), texts) == texts[:2]


UNENFORCED = {
    **{"multipleOf": 2, "uniqueItems": True, "contains": NULL, "minContains": 1, "unevaluatedItems": False},
    **{"not": NULL, "if": NULL, "then": NULL, "else": NULL, "$dynamicRef": "#a", "$id": "urn:b", "nullable": True},
    **{"minProperties": 2, "maxProperties": 2, "propertyNames": STRING, "patternProperties": {"a": NULL}},
    **{"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"a": NULL}, "unevaluatedProperties": False},
}


@pytest.mark.parametrize("keyword", UNENFORCED)
def test_a_keyword_that_is_not_enforced_is_named_with_its_place(keyword):
    with pytest.raises(ValueError, match=re.escape(f"{keyword!r} at #/properties/a/items/anyOf/1 is not a keyword")):
        build(closed({"a": {"items": {"anyOf": [NULL, {**STRING, keyword: UNENFORCED[keyword]}]}}}))


def doubling(levels):
    definitions = {f"d{n}": closed({name: {"$ref": f"#/$defs/d{n + 1}"} for name in "ab"}) for n in range(levels)}
    return {"$defs": {**definitions, f"d{levels}": STRING}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({**STRING, "maxlength": 3}, "'maxlength' at # .* did you mean 'maxLength'"),
        ({"items": {"$ref": "#"}}, r"'\$ref' at #/items makes # recursive"),
        (
            {"$defs": {"n": closed({"next": {"$ref": "#/$defs/n"}})}, "$ref": "#/$defs/n"},
            "n/properties/next .* recursive",
        ),
        ({"$ref": "#/$defs/gone"}, "gone, which is not in the schema"),
        ({"$ref": "other.json#/a"}, "must be a local pointer"),
        ({}, "the schema at # may be any JSON value"),
        ({"type": "array"}, "an item of the array at # may be any JSON value"),
        ({"prefixItems": [NULL], "minItems": 2}, "an item of the array at # may be any JSON value"),
        ({"type": "object"}, "a property of the object at # may be any JSON value"),
        ({"properties": {"a": {"title": "A"}}}, "the property 'a' of the object at # may be any"),
        ({"properties": {"a": NULL}, "required": ["b"]}, "the required property 'b' of the object at # may be any"),
        ({"properties": {"a": NULL}, "additionalProperties": NULL}, "'additionalProperties' at # cannot be a schema"),
        ({"oneOf": [STRING, INTEGER, {"type": "number"}]}, "'oneOf' at # .* alternatives 1 and 2"),
        ({"oneOf": [closed({"a": {"const": 1}}), closed({"a": {"const": 2}})]}, "'oneOf' at # cannot be enforced"),
        ({"pattern": "^a+$", "maxLength": 3}, "'maxLength' at # cannot be enforced beside a 'pattern'"),
        ({"pattern": "a", "maxLength": 3}, "'maxLength' at # cannot be enforced beside a 'pattern'"),
        ({"format": "email", "minLength": 30}, "'minLength' at # cannot be enforced"),
        ({"format": "date", "pattern": "^2"}, "more than one 'pattern' or 'format'"),
        ({"format": "uri"}, "'format' at # must be one that can be enforced .*got 'uri'"),
        ({"items": {"pattern": "("}}, "'pattern' at #/items is not a valid regular expression"),
        ({"items": {"pattern": "(?=a)"}}, "'pattern' at #/items has a lookahead"),
        (
            closed({"a": {**INTEGER, "minimum": 2, "maximum": 1}}),
            "no value is valid under the schema at #/properties/a",
        ),
        (closed({"a": {"minimum": 2, "maximum": 1}}), "no value is valid under the schema at #/properties/a"),
        (closed({}, required=["a"]), "no value is valid"),
        ({**STRING, "enum": [1]}, "no value is valid"),
        ({"enum": []}, "'enum' at # must be a list that is not empty"),
        ({"type": "str"}, "'type' at # must be one or several of null"),
        ({"maxLength": "3"}, "'maxLength' at # must be a whole number, got '3'"),
        ({"exclusiveMinimum": True}, "'exclusiveMinimum' at # must be a number"),
        ({"items": [NULL]}, "goes under 'prefixItems'"),
        ({"required": True}, "'required' at # must be a list of names"),
        ({"properties": {"a": "string"}}, "#/properties/a must be an object or a boolean"),
        ('{"type":\n"null",}', "not valid JSON: .* line 2"),
        ('{"type": "null", "type": "string"}', "'type' occurs twice"),
        ({"const": float("nan")}, "not valid JSON"),
        ("[]", "must be a JSON object"),
        ({"items": {"maxLength": 10_000}}, "too large: 'maxLength' at #/items is above 2,000"),
        ({"items": NULL, "maxItems": 10**9}, "too large: counting to"),
        (doubling(40), "too large: written out as one pattern"),
        ({"allOf": [{"anyOf": [{"minimum": 0}, {"minimum": 1}]}] * 40}, "too large: .* alternatives"),
        ('{"items":' * 400 + "{}" + "}" * 400, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_schemas(schema, message):
    with pytest.raises(ValueError, match=message):
        build(schema)


def test_an_instance_is_not_a_schema():
    with pytest.raises(TypeError, match="a dict, JSON text or a pydantic model class"):
        build(Cat())
