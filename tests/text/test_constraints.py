"""A pipeline builds a constraint once, and never takes it for another."""

import copy
from unittest import mock

import pytest
from support.text.spelling import pipeline, tokenizer

from jaxgen import constraints
from jaxgen.text import _constraints
from jaxgen.text._tokens.tokenizer import Tokenizer


@pytest.fixture(autouse=True)
def _none_kept():
    _constraints._recent.clear()


def choice(wrapped, options):
    return _constraints.constrain(Tokenizer(wrapped), choices=options)[0]


def test_a_schema_is_built_again_only_once_it_has_changed():
    pipe, schema = pipeline("small", {"max_new_tokens": 4}), {"enum": [1]}
    with mock.patch.object(constraints, "json_schema", wraps=constraints.json_schema) as build:
        texts = [pipe("a", json_schema=schema).generations[0][0].text for _ in range(2)]
        assert (texts, build.call_count) == (["1", "1"], 1)
        schema["enum"][0] = 2
        assert pipe("a", json_schema=schema).generations[0][0].text == "2"


def test_a_tokenizer_that_has_gained_a_token_gets_a_new_constraint():
    wrapped, options = copy.deepcopy(tokenizer("small")), ["yes"]
    before = choice(wrapped, options)
    assert choice(wrapped, options) is before
    wrapped.add_tokens(["yes"])
    assert choice(wrapped, options) is not before


def test_the_least_recent_constraint_is_dropped(monkeypatch):
    monkeypatch.setattr(_constraints, "_KEPT_BYTES", 0)
    lists = [["a" * length] for length in range(1, 10)]
    built = [choice(tokenizer("small"), options) for options in lists]
    assert choice(tokenizer("small"), lists[1]) is built[1]
    assert choice(tokenizer("small"), lists[0]) is not built[0]


def test_a_prompts_own_schema_is_not_written_out_before_it_is_refused():
    schema = {"type": "integer"}
    for _ in range(60):
        schema = {"anyOf": [schema, schema]}
    with pytest.raises(ValueError, match="too large"):
        pipeline("small", {"max_new_tokens": 4})([{"prompt": "a", "json_schema": schema}])
