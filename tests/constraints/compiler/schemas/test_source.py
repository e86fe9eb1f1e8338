"""Schemas that are still in an envelope, and others that have keys but assert nothing."""

import json

import pytest
from support.text.constrained import INTEGER, STRING, accepted, closed
from support.text.constrained import schema_constraint as build

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

INNER = {"$defs": {"n": INTEGER}, **closed({"a": {"$ref": "#/$defs/n"}}, required=["a"])}
TEXTS = ['{"a": 1}', '{"a": "x"}', "{}", "1"]
ENVELOPES = {
    "schema": {"name": "x", "strict": True, "schema": INNER},
    "response format": {"type": "json_schema", "json_schema": {"name": "x", "schema": INNER}},
    "request": {"response_format": {"type": "json_object", "schema": INNER}},
    "function": {"name": "x", "description": "y", "parameters": INNER},
    "tool": {"type": "function", "function": {"name": "x", "parameters": INNER}},
    "inputSchema": {"name": "x", "inputSchema": INNER, "annotations": {"readOnlyHint": True}},
    "input_schema": {"name": "x", "input_schema": INNER, "cache_control": {"type": "ephemeral"}},
    "as text": json.dumps({"name": "x", "schema": INNER}),
}


@pytest.mark.parametrize("case", ENVELOPES)
def test_the_schema_inside_an_envelope_holds(case):
    assert accepted(build(ENVELOPES[case]), TEXTS) == TEXTS[:1]


def test_an_envelope_with_two_schemas_names_both():
    with pytest.raises(ValueError, match="under 'inputSchema' and one under 'outputSchema'"):
        build({"name": "x", "inputSchema": INNER, "outputSchema": STRING})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "string", "age": "integer"}, r"at # has keys \('name', 'age'\) but asserts nothing"),
        ({"name": STRING, "parameters": STRING}, r"at # has keys \('name', 'parameters'\)"),
        ({"name": "x", "schema": json.dumps(INNER)}, r"at # has keys \('name', 'schema'\)"),
        ({"$defs": {"a": STRING}}, r"at # has keys \('\$defs'\)"),
        ({"title": STRING}, r"at # has keys \('title'\)"),
        ({"$defs": {"a": {"title": "A"}}, "$ref": "#/$defs/a"}, "at # has keys"),
        (closed({"a": {"name": "x", "schema": STRING}}), r"at #/properties/a has keys \('name', 'schema'\)"),
        (closed({"a": {"then": STRING}}), r"at #/properties/a has keys \('then'\)"),
        ({"type": "object", "a": STRING}, "'a' at # holds a schema but is not a keyword"),
        ({"type": "object", "a": STRING, "required": ["a"]}, "'a' at # holds a schema"),
        ({"name": "x", "parameters": INNER, "required": ["a"]}, "'parameters' at # holds a schema"),
        ({"type": "object", "schema": INNER}, "'schema' at # holds a schema but is not a keyword"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_keys_that_assert_nothing_warn_once_and_still_build(schema, message):
    with pytest.warns(UserWarning, match=message) as caught:
        constraint = build(schema)
    assert len(caught) == 1
    assert accepted(constraint, ['{"a": 1}'])


@pytest.mark.parametrize(
    "schema",
    [{}, True, closed({"a": {"description": "Any value.", "x-order": 1}}), {**closed({"a": {}}), "schema": STRING}],
    ids=str,
)
def test_allowing_any_value_on_purpose_is_quiet(schema):
    assert accepted(build(schema), ['{"a": 1}'])
