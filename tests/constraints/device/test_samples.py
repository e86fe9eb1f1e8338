"""A random model, sampled under a constraint, against `re` and `jsonschema`."""

import functools
import json
import re

import jsonschema
import pytest
from support.grids import grid
from support.text.constrained import accepted, samples, tokenizer

from jaxgen import constraints


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties if required is None else required)}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}

# Each case is a kind of constraint, its argument, and texts that match.
ANY_TOKENIZER = {
    "choice": ("choice", ["yes", "yes please", "no", "café", "für 2 €"], ["yes", "yes please", "café", "für 2 €"]),
    "phone": ("regex", r"(\+\d{2} )?\d{3}-\d{2,4}", ["+44 555-0199", "555-01"]),
    "words": ("regex", r"(?i) ?[a-zé]+( [a-zé]+?){1,2}[.!]", ["Un Café noir!", "a b."]),
    "anything": ("regex", r"[^\ufffd]{2,5}", ["déjà", "a b"]),
    "arrays": (
        "json_schema",
        {
            "type": "array",
            "items": {"type": "array", "items": {"enum": ["été", 1.5, None]}, "maxItems": 2},
            "minItems": 1,
        },
        ['[["été", 1.5], [], [null]]'],
    ),
    "tuple": (
        "json_schema",
        {
            "prefixItems": [
                {"maxLength": 4},
                {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
                {"format": "date"},
            ],
            "minItems": 3,
        },
        ['["Zoé", 0.25, "2024-02-29"]'],
    ),
}
# T5 has no braces, no backslash and few scripts.
WHOLE_UNICODE = {
    "scripts": ("regex", r"[一-龥]{1,3}[😀-😎]\s\w[а-я]+", ["猫犬😀 éда", "龥😎\n字я"]),  # noqa: RUF001
    "nested": (
        "json_schema",
        record(who=record(name={"type": "string", "minLength": 1, "maxLength": 6}, age={"minimum": 0, "maximum": 120})),
        ['{"who": {"name": "Zoë 😀", "age": 120}}', r'{"who":{"name":"\ud83d\ude00\"\n","age":0}}'],
    ),
    "optional": (
        "json_schema",
        record(
            ["b"],
            a=INTEGER,
            b={"enum": ["猫", "犬"]},
            größe={"type": ["boolean", "null"]},
            d=record([], x=STRING, y=INTEGER),
        ),
        ['{"b": "猫"}', '{"a": -1, "b": "犬", "größe": null, "d": {"y": 2}}'],
    ),
    "records": (
        "json_schema",
        {
            "type": "array",
            "items": record(id={"pattern": r'^\w["\\\n]?$'}, n={"additionalProperties": INTEGER}),
            "minItems": 1,
        },
        [r'[{"id": "a\"", "n": {}}, {"id": "_", "n": {"猫": 1, "": 2}}]'],
    ),
}
CASES = ANY_TOKENIZER | WHOLE_UNICODE
SMALL = [(name, case) for name in ("bytes", "fallback") for case in CASES]
REAL = [(name, case) for name in ("gpt2", "smollm2", "t5") for case in (ANY_TOKENIZER if name == "t5" else CASES)]


@functools.cache
def build(name, case):
    kind, argument, _ = CASES[case]
    return getattr(constraints, kind)(tokenizer(name), argument)


def check_samples(name, case, count):
    kind, argument, _ = CASES[case]
    texts = samples(name, build(name, case), count)
    assert len(texts) == count
    assert len(set(texts)) > 1
    if kind == "json_schema":
        validator = jsonschema.Draft202012Validator(argument, format_checker=jsonschema.FormatChecker())
        for text in texts:
            validator.validate(json.loads(text))
    else:
        assert [t for t in texts if not (t in argument if kind == "choice" else re.fullmatch(argument, t))] == []


@pytest.mark.parametrize(
    ("name", "case"),
    grid(
        SMALL,
        [
            *(("bytes", case) for case in ("choice", "words", "nested")),
            ("fallback", "scripts"),
            ("fallback", "optional"),
        ],
    ),
)
def test_a_thousand_samples_match_on_small_vocabularies(name, case):
    check_samples(name, case, 1000)


@pytest.mark.parametrize(
    ("name", "case"),
    [("gpt2", "scripts"), ("gpt2", "optional"), ("smollm2", "nested"), ("t5", "words"), ("t5", "arrays")],
)
def test_samples_match_on_real_vocabularies(name, case):
    check_samples(name, case, 20)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "case"), REAL)
def test_a_thousand_samples_match_on_real_vocabularies(name, case):
    check_samples(name, case, 1000)


@pytest.mark.parametrize(
    ("name", "case"), grid(SMALL + REAL, [case for case in SMALL + REAL if case[0] not in ("bytes", "smollm2")])
)
def test_the_tokenizers_own_encoding_of_a_match_scores_finite(name, case):
    texts = CASES[case][2]
    assert accepted(build(name, case), texts, name) == texts
