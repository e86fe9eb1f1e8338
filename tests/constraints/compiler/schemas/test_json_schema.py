"""Which JSON texts a schema lets through, against `jsonschema`."""

import itertools
import json
import re

import pytest
from support.text.constrained import INTEGER, NULL, STRING, accepted, closed, samples, validator_of
from support.text.constrained import schema_constraint as build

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
    "idle keywords": {
        **INTEGER,
        "x-origin": 1,
        "id": "a",
        "example": 2,
        "self": {},
        "contentMediaType": "a/b",
        "_format": 1,
    },
    "anything": {},
    "any array": {"type": "array"},
    "any object": {"type": "object"},
    "required of any type": {"type": "object", "required": ["a"]},
    "tree": {"type": ["array", "integer"], "items": {"$ref": "#"}},
    "anchor and $id": {
        "$id": "https://example.org/a",
        "$defs": {"b": {"$id": "b", "$defs": {"c": {"$anchor": "c", **STRING}}, "$ref": "#/$defs/c"}},
        "anyOf": [{"$ref": "b", "maxLength": 1}, {"$ref": "b#c", "minLength": 3}],
    },
    "pattern beside lengths": {**STRING, "pattern": "b", "minLength": 2, "maxLength": 2},
    "two patterns": {**STRING, "allOf": [{"pattern": "a"}, {"pattern": "b"}]},
    "lengths that disagree": {
        **STRING,
        "anyOf": [{"maxLength": 1}, {"pattern": "^a", "maxLength": 2}, {"const": "abc"}],
    },
    "multipleOf": {"type": "number", "multipleOf": 0.25, "not": {"const": 7}},
    "not": {"not": {"anyOf": [{"type": "array"}, {"type": "object"}, INTEGER, {"enum": ["a", None]}]}},
    "not a pattern": {**STRING, "not": {"pattern": "^a"}},
    "oneOf that overlaps": {"oneOf": [INTEGER, {"type": "number", "minimum": 0.5}]},
    "oneOf multiples": {**INTEGER, "oneOf": [{"multipleOf": 3}, {"multipleOf": 4}]},
    "oneOf required": closed({"a": {}, "b": {}, "c": {}}, oneOf=[{"required": ["a"]}, {"required": ["b", "c"]}]),
    "oneOf closed objects": {"oneOf": [closed({"a": {}, "b": INTEGER}), closed({"b": {}, "c": STRING})]},
    "oneOf arrays": {"type": "array", "oneOf": [{"items": INTEGER}, {"items": {"type": ["integer", "string"]}}]},
    "if": closed(
        {"a": {}, "b": {}, "c": {}},
        **{"if": {"properties": {"a": INTEGER}}, "then": {"required": ["b"]}, "else": {"properties": {"c": STRING}}},
    ),
    "dependentRequired": closed({"a": {}, "b": {}, "c": {}}, dependentRequired={"c": ["a"], "a": ["b"]}),
    "dependentSchemas": closed({"a": {}, "b": {}}, dependentSchemas={"b": {"properties": {"a": STRING}}}),
    "patternProperties": closed({"a": {}}, patternProperties={"^[ab]$": INTEGER, "^[bc]": {"enum": [1, "a"]}}),
    "other properties": {"type": "object", "properties": {"a": STRING}, "additionalProperties": INTEGER},
    "propertyNames": {"type": "object", "propertyNames": {"pattern": "^[ac]", "maxLength": 1}},
    "counted properties": closed({"a": {}, "b": {}, "c": {}}, minProperties=1, maxProperties=2),
    "counted map": {"type": "object", "minProperties": 2, "maxProperties": 2},
    "unevaluatedProperties": {
        "type": "object",
        "allOf": [{"properties": {"a": STRING}}],
        "unevaluatedProperties": INTEGER,
    },
    "unevaluatedItems": {"type": "array", "allOf": [{"prefixItems": [STRING]}], "unevaluatedItems": INTEGER},
    "unevaluatedItems and contains": {"type": "array", "contains": INTEGER, "unevaluatedItems": STRING},
    "unevaluatedItems and counted contains": {
        "type": "array",
        "allOf": [{"contains": INTEGER, "maxContains": 2}, {"contains": STRING, "minContains": 0}],
        "unevaluatedItems": False,
    },
    "unevaluatedItems and items": {
        "type": "array",
        "prefixItems": [STRING],
        "items": INTEGER,
        "unevaluatedItems": False,
    },
    "unevaluatedItems twice": {"type": "array", "allOf": [{"unevaluatedItems": INTEGER}], "unevaluatedItems": False},
    "unevaluatedProperties twice": {
        "type": "object",
        "allOf": [{"unevaluatedProperties": INTEGER}],
        "unevaluatedProperties": False,
    },
    "uniqueItems": {"type": "array", "items": {"enum": [1, "a", True]}, "uniqueItems": True},
    "contains": {"type": "array", "contains": STRING, "minContains": 2, "maxContains": 3},
    "draft 4": {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "type": ["integer", "array", "object"],
        **{"minimum": 1, "exclusiveMinimum": True, "maximum": 12, "exclusiveMaximum": False},
        **{"items": [STRING], "additionalItems": INTEGER},
        **{"properties": {"a": {}, "b": {}, "c": {}}, "additionalProperties": False},
        "dependencies": {"a": ["c"], "b": {"properties": {"c": STRING}}},
    },
}


@pytest.mark.parametrize("case", SCHEMAS)
def test_exactly_the_valid_values_pass(case):
    validator = validator_of(SCHEMAS[case])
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


def test_json_text_as_people_save_it():
    assert accepted(build('\ufeff{\r\n"type": "string", "maxLength": 1.0}'), ['"a"', '"ab"']) == ['"a"']


def test_many_optional_properties():
    texts = ['{"p0": 1}', '{"p3": 1, "p99": 2}', '{"p99": 2, "p3": 1}', '{"p3": 1, "p3": 1}']
    assert accepted(build(closed({f"p{index}": INTEGER for index in range(100)})), texts) == texts[:2]


@pytest.mark.parametrize("keyword", ["$dynamicRef", "$recursiveRef", "maxlength", "min_items", "requried"])
def test_a_keyword_that_is_not_enforced_or_seems_misspelt_is_named_with_its_place(keyword):
    with pytest.raises(ValueError, match=re.escape(f"{keyword!r} at #/properties/a/items/anyOf/1 is not a keyword")):
        build(closed({"a": {"items": {"anyOf": [NULL, {**STRING, keyword: "#a"}]}}}))


def test_listed_properties_are_all_that_is_written_unless_the_schema_asks_for_more():
    texts = [
        "{}",
        '{"a": 1}',
        '{"b": 1}',
        '{"a": 1, "b": 1}',
        '{"b": 1, "a": 1}',
        '{"a": 1, "a": "x"}',
        '{"\\u0061": "x"}',
    ]
    assert accepted(build({"type": "object", "properties": {}}), texts) == texts[:1]
    assert accepted(build({"properties": {"a": INTEGER}}), texts) == texts[:2]
    assert accepted(build({"properties": {"a": INTEGER}, "additionalProperties": True}), texts) == texts[:4]


@pytest.mark.parametrize("least", [2, 3, 5])
def test_a_name_that_repeats_counts_once_towards_min_properties(least):
    constraint = build({"additionalProperties": NULL, "propertyNames": {"maxLength": 1}, "minProperties": least})
    assert accepted(constraint, ['{"a": null, "a": null, "a": null, "a": null, "a": null}']) == []
    assert min(len(json.loads(text)) for text in samples("bytes", constraint, 200)) == least


def test_many_unique_values_come_in_any_order_at_first_and_then_in_the_schemas():
    texts = ["[30, 2]", "[1, 2, 3, 20, 39]", "[2, 2]", "[1, 2, 3, 2]", "[1, 20, 3]"]
    assert accepted(build({"items": {**INTEGER, "minimum": 0, "maximum": 39}, "uniqueItems": True}), texts) == texts[:2]


def test_what_is_enforced_by_writing_less_warns():
    with pytest.warns(UserWarning, match="'uniqueItems' at # .* at most one item"):
        assert accepted(build({"items": STRING, "uniqueItems": True}), ['["a"]', '["a", "a"]']) == ['["a"]']
    with pytest.warns(UserWarning, match="no value .* at #/properties/a, so it is left out"):
        assert accepted(build(closed({"a": {**STRING, "enum": [1]}})), ["{}", '{"a": 1}']) == ["{}"]


ENDLESS = closed({"next": {"$ref": "#/properties/a"}}, required=["next"])


def test_an_optional_property_that_would_nest_for_ever_is_left_out():
    with pytest.warns(UserWarning, match="at #/properties/a requires a property .* so it is left out"):
        assert accepted(build(closed({"a": ENDLESS})), ["{}", '{"a": {}}']) == ["{}"]


def test_without_a_type_another_kind_of_value_ends_a_recursion_through_contains():
    with pytest.warns(UserWarning, match="values of other types"):
        assert accepted(build({"contains": {"$ref": "#"}}), ["[[1]]", "[[]]"]) == ["[[1]]"]


def test_without_a_type_another_kind_of_value_ends_a_required_recursion():
    schema = closed({"a": {key: value for key, value in ENDLESS.items() if key != "type"}}, required=["a"])
    texts = ['{"a": {"next": {"next": 1}}}', '{"a": null}', '{"a": {"next": {}}}', "1"]
    assert [validator_of(schema).is_valid(json.loads(text)) for text in texts] == [True, True, False, False]
    with pytest.warns(UserWarning, match="at #/properties/a requires a property .* values of other types"):
        assert accepted(build(schema), texts) == texts[:2]


@pytest.mark.parametrize(
    ("draft", "schema"),
    [
        ("04", {"oneOf": [{"const": 1}, {"const": 7}, STRING]}),
        ("06", {"not": {"if": INTEGER, "then": False}}),
        ("07", {"definitions": {"a": {}}, "not": {"$ref": "#/definitions/a", **STRING}}),
    ],
)
def test_breaking_a_keyword_that_the_draft_ignores_does_not_fail_a_schema(draft, schema):
    schema = {
        "$schema": f"http://json-schema.org/draft-{draft}/schema#",
        "anyOf": [{"const": "x"}, {"const": 1}],
        **schema,
    }
    assert not any(map(validator_of(schema).is_valid, ["x", 1]))
    with pytest.raises(ValueError, match="no value is valid"):
        build(schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({**STRING, "maxlength": 3}, "'maxlength' at # .* did you mean 'maxLength'"),
        ({"$ref": "#"}, "at # is defined as itself"),
        ({"allOf": [{"$ref": "#"}, STRING]}, "is defined as itself"),
        (closed({"next": {"$ref": "#"}}, required=["next"]), "no value is valid: the schema at # requires a"),
        ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "the schema at # requires a property or an item"),
        ({"type": "array", "contains": {"$ref": "#"}}, "the schema at # requires a property or an item"),
        (closed({"a": ENDLESS}, required=["a"]), "no value is valid: the schema at #/properties/a requires a"),
        ({"type": "array", "contains": INTEGER, "items": STRING}, "no value is valid under the schema at #"),
        ({**STRING, "pattern": "^abc$", "maxLength": 2}, "no value is valid under the schema at #"),
        ({**INTEGER, "minimum": 1, "maximum": 6, "multipleOf": 7}, "no value is valid under the schema at #"),
        ({"$ref": "#/$defs/gone"}, "gone, which is not in the schema"),
        ({"$ref": "other.json#/a"}, "no other file is read"),
        ({"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 2}, "'divisibleBy' at # is not a"),
        ({"oneOf": [STRING, STRING]}, "no value is valid under the schema at #"),
        (False, "no value is valid"),
        (
            {"items": {"items": STRING, "uniqueItems": True, "minItems": 2}},
            "'uniqueItems' at #/items can be enforced only",
        ),
        ({"items": {"pattern": "("}}, "'pattern' at #/items is not a valid regular expression"),
        ({"items": {"pattern": "(?<=a)b"}}, "'pattern' at #/items has a lookbehind"),
        ({"patternProperties": {r"(a)\1": NULL}}, "of 'patternProperties' at # has a backreference"),
        ({"pattern": r"\p{Nonsense}"}, "'pattern' at # is not a valid regular expression"),
        ({"pattern": "[[:alpha:]]"}, "no POSIX classes"),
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
        ({"exclusiveMinimum": "1"}, "'exclusiveMinimum' at # must be a number"),
        ({"multipleOf": 0}, "'multipleOf' at # must be a number above 0"),
        ({"required": True}, "'required' at # must be a list of names"),
        ({"properties": {"a": "string"}}, "#/properties/a must be an object or a boolean"),
        ('{"type":\n"null",}', "not valid JSON: .* line 2"),
        ('{"type": "null", "type": "string"}', "'type' occurs twice"),
        ({"const": float("nan")}, "not valid JSON"),
        ("[]", "must be a JSON object"),
        ({"items": {"minLength": 10_000}}, "too large: 'minLength' at #/items is above 2,000"),
        ({"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}, "alternatives"),
        ('{"not":' * 900 + "{}" + "}" * 900, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_schemas(schema, message):
    with pytest.raises(ValueError, match=message):
        build(schema)


def test_a_list_is_not_a_schema():
    with pytest.raises(TypeError, match="a dict, JSON text or a pydantic model class"):
        build([STRING])
