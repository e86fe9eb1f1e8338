"""The stack and the counters, against brute force on a vocabulary whose tokens cross many brackets."""

import itertools
import json

import jax
import numpy as np
import pytest
from support import toys
from support.text.constrained import (
    INTEGER,
    NULL,
    STRING,
    accepted,
    closed,
    least_budget,
    samples,
    schema_constraint,
    text_of,
    toy_tokenizer,
    validator_of,
)

from jaxgen import constraints, decode
from jaxgen import transforms as tx

PIECES = ["[", "]", ",", '"', "a", "[[", "]]", "],[", "[]", '","', 'a"]', "aa"]
WORDS = toy_tokenizer(*PIECES)
MODEL = toys.trigram(toys.trigram_table(len(WORDS), seed=1), eos_token_id=0)
TREE = {"type": ["array", "string"], "items": {"$ref": "#"}, "maxLength": 2, "minLength": 1}


def depth_of(value):
    parts = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, parts), default=0) if isinstance(value, list | dict) else 0


def is_valid(text, schema, max_depth):
    try:
        value = json.loads(text)
    except ValueError:
        return False
    return depth_of(value) <= max_depth and validator_of(schema).is_valid(value)


def test_scoring_allows_exactly_the_valid_spellings():
    constraint = constraints.json_schema(WORDS, TREE, max_depth=2)
    starts = [(1,), (4,), (6,), (9,)]
    sequences = [(*s, *rest) for s in starts for n in range(4) for rest in itertools.product(range(1, 13), repeat=n)]
    targets = toys.padded([(*sequence, 0) for sequence in sequences])
    scores = decode.score(
        MODEL, [1, 2], targets["input_ids"][None], target_mask=targets["attention_mask"][None], transform=constraint
    ).token_scores[0]
    expected = [s for s in sequences if is_valid(text_of(WORDS, list(s)), TREE, 2)]
    assert len(expected) > 40
    assert list(itertools.compress(sequences, np.isfinite(scores).all(axis=-1))) == expected


STRATEGIES = {"sample": decode.Sample(200), "beam": decode.Beam(6, num_return_sequences=6, do_sample=True)}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_tree_always_closes_within_the_budget_and_the_depth(strategy):
    schema = {**TREE, "maxItems": 6}
    constraint = constraints.json_schema(WORDS, schema, max_depth=4)
    transform = tx.chain(constraint, tx.sequence_bias({(1,): 2.0, (6,): 2.0, (8,): 3.0}))
    depths = set()
    for budget in (least_budget(constraint), 4, 7, 12, 30):
        options = {"max_new_tokens": 32, "max_length": budget + 2, "key": jax.random.key(budget)}
        out = decode.generate(MODEL, [1, 2], strategy=STRATEGIES[strategy], transform=transform, **options)
        assert np.isfinite(out.scores[0, 0])
        for tokens in itertools.compress(out.tolist()[0], np.isfinite(out.scores[0])):
            assert is_valid(text_of(WORDS, tokens), schema, 4)
            depths.add(depth_of(json.loads(text_of(WORDS, tokens))))
    assert max(depths) == 4


def test_a_draft_changes_no_token_of_a_tree():
    options = {"max_new_tokens": 24, "strategy": decode.Sample(), "key": jax.random.key(0)}
    options["transform"] = tx.chain(constraints.json_schema(WORDS, TREE), tx.sequence_bias({(6,): 3.0, (8,): 3.0}))
    prompts = [[6, 8, 6, 8, 7, 6], [1, 1, 2, 3, 1, 1]]
    out = decode.generate(MODEL, prompts, draft=decode.PromptLookup(), **options)
    assert out.tolist() == decode.generate(MODEL, prompts, **options).tolist()
    assert out.lengths.max() > 12


def test_the_least_budget_of_a_bounded_string_is_that_of_brute_force():
    schema = {"type": "array", "items": {**STRING, "minLength": 3, "maxLength": 3}, "minItems": 1}
    texts = ((n, "".join(pieces)) for n in range(6) for pieces in itertools.product(PIECES, repeat=n))
    least = next(n for n, text in texts if text.startswith('["') and is_valid(text, schema, 1))
    assert least_budget(constraints.json_schema(WORDS, schema)) == least


def test_the_depth_is_the_callers():
    texts = ['{"a":[' * (depth // 2) + "[]" * (depth % 2) + "]}" * (depth // 2) for depth in (32, 33, 100, 101)]
    assert accepted(schema_constraint({}), texts) == texts[:1]
    assert accepted(schema_constraint({}, max_depth=100), texts) == texts[:3]


def test_depth_limits_only_what_is_recursive():
    schema = {"type": "array", "items": {"type": "array", "items": {}, "maxItems": 9}}
    assert accepted(schema_constraint(schema, max_depth=0), ["[[1]]", "[[[]]]"]) == ["[[1]]"]


@pytest.mark.parametrize(
    ("depth", "message"),
    [(0, "nested 1 deep, but max_depth is 0"), (-1, "max_depth"), (10**6, "max_depth must be at most 1,000")],
)
def test_bad_depths(depth, message):
    with pytest.raises(ValueError, match=message):
        schema_constraint({"type": "array", "items": {"$ref": "#"}}, max_depth=depth)


def test_each_array_and_map_keeps_its_own_count():
    inner = {
        "type": ["array", "object"],
        "items": NULL,
        "additionalProperties": NULL,
        "maxItems": 7,
        "maxProperties": 6,
    }
    values = [[[None] * items] * rows for rows in (0, 9, 10) for items in (7, 8)]
    values += [[dict.fromkeys("abcdefg"[:count])] for count in (6, 7)]
    schema, texts = {"type": "array", "items": inner, "maxItems": 9}, list(map(json.dumps, values))
    assert accepted(schema_constraint(schema), texts) == [text for text in texts if is_valid(text, schema, 2)]
    assert accepted(schema_constraint({"items": NULL, "maxItems": 10**12}), ["[null, null]"])


def test_recursive_alternatives_that_start_alike():
    def node(name, **operands):
        return closed({**operands, "op": {"const": name}}, required=[*operands, "op"])

    this = {"$ref": "#"}
    schema = {"oneOf": [INTEGER, node("-", a=this), node("+", a=this, b=this), node("len", a={"type": "object"})]}
    value = 1
    for _ in range(6):
        value = {"a": {"a": value, "op": "-"}, "b": 2, "op": "+"}
    good = [json.dumps(value), '{"a": {"x": [[]]}, "op": "len"}']
    constraint = schema_constraint(schema)
    assert accepted(constraint, [*good, good[0].replace('"-"', '"+"', 1), '{"a": {"x": 1}, "op": "-"}']) == good
    assert all(is_valid(text, schema, 99) for text in samples("bytes", constraint, 200))


def test_a_definition_that_is_used_a_trillion_times_is_built_once():
    definitions = {f"d{n}": closed({name: {"$ref": f"#/$defs/d{n + 1}"} for name in "ab"}) for n in range(40)}
    constraint = schema_constraint({"$defs": {**definitions, "d40": STRING}, "$ref": "#/$defs/d0"}, max_depth=0)
    texts = ['{"b":' * depth + '"x"' + " }" * depth for depth in (40, 39, 41)]
    assert accepted(constraint, texts) == texts[:1]


def test_a_shared_value_keeps_its_length():
    names = [f"p{n}" for n in range(250)]
    constraint = schema_constraint(closed({name: {**STRING, "maxLength": 2} for name in names}))
    texts = ['{"p0": "ab", "p249": "ab"}', '{"p0": "abc"}', '{"p249": "abc"}']
    assert np.any(constraint.matcher.table.actions)
    assert accepted(constraint, texts) == texts[:1]
