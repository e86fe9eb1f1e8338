"""The limits on time and memory hold in every stage of building, and for each thread by itself."""

import concurrent.futures
import contextlib
import itertools
import threading
import time
import tracemalloc
import warnings
import weakref

import numpy as np
import pydantic
import pytest
from support.text.constrained import INTEGER, STRING, accepted, closed, tokenizer, toy_tokenizer

from jaxgen.constraints import choice, json_schema, regex
from jaxgen.constraints._compiler import limits
from jaxgen.constraints._compiler.patterns.python import full_matches


def letters(count):
    return [chr(0x4E00 + index) for index in range(count)]


def nested(wrap, depth, inner=STRING):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def chained(link, depth=40):
    """Definitions that each refer to the next."""
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(depth)}
    return {"$defs": {**definitions, f"d{depth}": {"minLength": 1}}}


FIRST = {"$ref": "#/$defs/d0"}
NESTED_RANGES = "|".join(f"[a-{letter}]{letter}" for letter in letters(20_000))

# Without a check in its stage, each of these takes minutes.
SLOW = {
    "letters in any case": (regex, lambda: "(?i)" + "".join(letters(5000))),
    "one large class in any case": (regex, lambda: "(?i)[" + "".join(map(chr, range(0x10000, 0x18000, 2))) + "]"),
    "optional repeats": (regex, lambda: "(a?){20000}"),
    "repeats of nothing": (regex, lambda: "(?:" + "a{0}" * 5000 + "){40000}"),
    "classes that overlap": (regex, lambda: NESTED_RANGES),
    "endless options": (choice, lambda: map(str, itertools.count())),
    "subsets of lookaheads": (json_schema, lambda: {"pattern": "".join(f"(?:(?={c})|)" for c in letters(40))}),
    "unicode properties": (json_schema, lambda: {"pattern": "[" + r"\p{L}" * 50_000 + "]"}),
    "failing a shared part": (
        json_schema,
        lambda: {**chained(lambda ref: {"allOf": [ref, ref]}), **INTEGER, "not": FIRST},
    ),
    "many contains": (json_schema, lambda: {"allOf": [{"contains": {"const": n}} for n in range(40)]}),
    "two long enums": (json_schema, lambda: {"allOf": [{"enum": list(range(n, 40_000))} for n in (0, 1)]}),
    "many properties": (json_schema, lambda: closed({f"p{n}": INTEGER for n in range(40_000)})),
    "many unknown keys": (json_schema, lambda: {f"additionalProp{n}": n for n in range(100_000)}),
    "minProperties": (json_schema, lambda: {"minProperties": 10**9}),
    "a model's many fields": (
        json_schema,
        lambda: pydantic.create_model(
            "Model", **{f"f{n}": (pydantic.constr(pattern=f"a{n}"), ...) for n in range(2000)}
        ),
    ),
}


@pytest.mark.parametrize("case", SLOW)
def test_every_stage_stops_when_time_is_up(case, monkeypatch):
    monkeypatch.setattr(limits, "BUILD_CPU_SECONDS", 0.2)
    build, argument, words = SLOW[case][0], SLOW[case][1](), tokenizer("bytes")
    start = time.thread_time()
    with pytest.raises(ValueError, match="the constraint is too large"):
        build(words, argument)
    assert time.thread_time() - start < limits.BUILD_CPU_SECONDS + 5


LARGE = {
    "a dict used twice at each level": (json_schema, lambda: nested(lambda one: closed({"a": one, "b": one}), 40)),
    "a list used twice at each level": (json_schema, lambda: {"default": nested(lambda one: [one, one], 40)}),
    "a string used many times": (json_schema, lambda: {"examples": ["a" * 10**6] * 10**4}),
    "a long pattern": (regex, lambda: "()" * 10**6),
    "a long option": (choice, lambda: ["a" * 10**6]),
    "a long constant": (json_schema, lambda: {"const": "a" * 10**6}),
    "a long name": (json_schema, lambda: closed({"a" * 10**6: STRING})),
    "large sets of states": (regex, lambda: "(a?){2000}"),
    "classes that overlap": (regex, lambda: NESTED_RANGES[: 7 * 2000 - 1]),
    **{name: SLOW[name] for name in ("endless options", "subsets of lookaheads", "many contains")},
}


@pytest.mark.parametrize("case", LARGE)
def test_every_stage_stops_when_memory_is_used_up(case, monkeypatch):
    monkeypatch.setattr(limits, "BUILD_BYTES", 2**22)
    build, argument, words = LARGE[case][0], LARGE[case][1](), tokenizer("bytes")
    json_schema(words, {"type": "null"})  # Imports and reading the tokenizer are no part of a build.
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"too large: (?!.*CPU seconds)"):
            build(words, argument)
        assert tracemalloc.get_traced_memory()[1] < 4 * limits.BUILD_BYTES
    finally:
        tracemalloc.stop()


def test_what_builds_leave_in_the_caches_is_bounded(monkeypatch):
    monkeypatch.setattr(limits, "BUILD_BYTES", 2**20)
    monkeypatch.setattr(limits._caches, "_size", 0)
    first = weakref.ref(full_matches("the first"))
    assert first() is not None
    for count in range(400, 405):
        with limits.within_limits("it"):
            full_matches(f"a{{{count}}}")
    assert first() is None


def test_a_part_that_allof_reaches_in_a_trillion_ways_is_read_once():
    schema = {**chained(lambda ref: {"allOf": [ref, ref]}), **FIRST}
    assert accepted(json_schema(tokenizer("bytes"), schema), ['""', '"a"']) == ['"a"']


@pytest.mark.parametrize("start", ["[", r"\p{", "(?<"])
def test_a_pattern_of_unclosed_brackets_is_scanned_once(start):
    with pytest.raises(ValueError, match="not a valid regular expression"):
        json_schema(tokenizer("bytes"), {"pattern": start * 100_000})


def test_a_long_option_that_cannot_be_spelt_is_scanned_once():
    with pytest.raises(ValueError, match="cannot spell the option that starts with 'cc"):
        choice(toy_tokenizer("ab", "c"), ["c" * 60_000 + "a" * 60_000])


def test_a_shortest_value_of_a_trillion_bytes_is_too_large():
    schema = {**chained(lambda ref: closed({"a": ref, "b": ref}, required=["a", "b"])), **FIRST}
    with pytest.raises(ValueError, match="too large: its shortest value has over"):
        json_schema(tokenizer("bytes"), schema)


def test_threads_that_build_at_once_get_the_tables_that_one_thread_gets():
    words = tokenizer("bytes")
    schemas = [closed({"a": {"pattern": f"^[a-f]{{{n}}}é"}, "b": {"maximum": 7 * n + 0.5}}) for n in (1, 1, 2, 2, 3, 3)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        together = list(pool.map(json_schema, itertools.repeat(words), schemas))
    for schema, constraint in zip(schemas, together, strict=True):
        assert all(map(np.array_equal, constraint.matcher.table, json_schema(words, schema).matcher.table))


def test_a_build_is_not_charged_for_another_threads(monkeypatch):
    monkeypatch.setattr(limits, "BUILD_CPU_SECONDS", 0.5)
    words, has_started, may_go_on = tokenizer("bytes"), threading.Event(), threading.Event()

    def options():
        yield "yes"
        has_started.set()
        may_go_on.wait()
        yield "no"

    with concurrent.futures.ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(may_go_on.set)
        waiting = pool.submit(choice, words, options())
        assert has_started.wait(60)
        with pytest.raises(ValueError, match=r"could not be built in 0\.5 CPU seconds"):
            pool.submit(regex, words, "(a?){20000}").result()
    assert accepted(waiting.result(), ["yes", "no", "a"]) == ["yes", "no"]


@pytest.mark.filterwarnings("error")
def test_a_class_that_re_warns_of_is_built_without_changing_the_filters_that_threads_share(monkeypatch):
    schema, texts = {"pattern": "^[[a&&b||~~+--]$"}, ['"["', '"&"', '","', '"-"', '"."']
    with monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")
        constraint = json_schema(tokenizer("bytes"), schema)
    assert accepted(constraint, texts) == texts[:4]
