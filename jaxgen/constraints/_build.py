"""The three kinds of constraint. Each becomes an automaton over bytes, and then a table over tokens."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgen._core.arguments import whole_number
from jaxgen._core.buckets import power_of_two
from jaxgen._core.vocabulary import Vocabulary, vocabulary_of
from jaxgen._core.warn import warn
from jaxgen.constraints._automaton import START, Automaton
from jaxgen.constraints._constraint import Constraint
from jaxgen.constraints._distances import UNREACHABLE
from jaxgen.constraints._language import Language, one_of
from jaxgen.constraints._limits import MAX_DEPTH, time_limit
from jaxgen.constraints._pattern import PatternReader, full_matches
from jaxgen.constraints._pushdown import build_pushdown
from jaxgen.constraints._reader import Reader
from jaxgen.constraints._table import build_table
from jaxgen.transforms import Transform

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LEAST_STACK = 64


def choice(tokenizer: "PreTrainedTokenizerBase", options: Iterable[str]) -> Transform:
    """Makes the new text exactly one of `options`.

    Args:
        tokenizer: The model's transformers tokenizer.
        options: The allowed texts. Spaces count: after a prompt that ends in a word, most should start with one.

    Raises:
        ValueError: There is no option, or the tokenizer cannot spell one.

    Example:
        ```python
        verdict = constraints.choice(tokenizer, [" yes", " no"])
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, transform=verdict)
        ```
    """
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        raise TypeError(f"options must be a list of strings, got {options!r}")
    options = list(options)
    if not options:
        raise ValueError("options is empty: a choice needs at least one")
    vocabulary = vocabulary_of(tokenizer)
    for option in options:
        if not isinstance(option, str):
            raise TypeError(f"each option must be a string, got {option!r}")
        vocabulary.require_characters(option, f"the option {option!r}")
        if not vocabulary.spells(option):
            raise ValueError(f"the tokenizer cannot spell the option {option!r}: no sequence of its tokens gives it")
    with _within_limits("the choice"):
        return _compile_text(one_of(options), vocabulary)


def regex(tokenizer: "PreTrainedTokenizerBase", pattern: str) -> Transform:
    """Makes the new text pass `re.fullmatch(pattern, text)`.

    Args:
        tokenizer: The model's transformers tokenizer.
        pattern: In the syntax of Python's `re`, with flags inline, as in `(?i)yes|no`.

    Raises:
        ValueError: The pattern is broken or too large, needs text that the tokenizer cannot spell, or has a
            lookaround, a backreference, a word boundary, or an atomic group or possessive quantifier.

    Example:
        ```python
        year = constraints.regex(tokenizer, " [12][0-9]{3}")
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, transform=year)
        ```
    """
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a string, with any flags inline as in '(?i)yes|no'; got {pattern!r}")
    vocabulary, name = vocabulary_of(tokenizer), f"the pattern {pattern!r}"
    with _within_limits(name):
        return _compile_text(PatternReader(name, vocabulary).language(pattern), vocabulary)


def json_schema(
    tokenizer: "PreTrainedTokenizerBase", schema: Mapping[str, Any] | str | bool | type, *, max_depth: int = 32
) -> Transform:
    """Makes the new text a JSON value that is valid under `schema`, on one line, with properties in the schema's order.

    Args:
        tokenizer: The model's transformers tokenizer.
        schema: A JSON Schema (drafts 4 to 2020-12) as a dict or as JSON text, or a pydantic model.
        max_depth: How many arrays and objects of a recursive or free-form part may be open at once, up to 1,000.

    Raises:
        ValueError: The schema is broken or too large, has a keyword that would not be enforced, or needs text that
            the tokenizer cannot spell. The message gives the place in the schema.

    Example:
        ```python
        tree = {"type": "object", "properties": {"name": {"maxLength": 20}, "parts": {"items": {"$ref": "#"}}}}
        transform = constraints.json_schema(tokenizer, tree, max_depth=6)
        ```
    """
    try:
        from jaxgen.constraints._grammar import Grammar
        from jaxgen.constraints._schema import Document
    except ModuleNotFoundError as error:
        raise ImportError(f"JSON schemas need {error.name}: pip install 'jaxgen[constraints]'") from error

    if (max_depth := whole_number("max_depth", max_depth, 0)) > MAX_DEPTH:
        raise ValueError(f"max_depth must be at most {MAX_DEPTH:,}, got {max_depth:,}")
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        from jaxgen.constraints._pydantic import schema_of

        schema = schema_of(schema)
    if not isinstance(schema, Mapping | str | bool):
        raise TypeError(f"schema must be a dict, JSON text or a pydantic model class, got {schema!r}")
    vocabulary = vocabulary_of(tokenizer)
    with _within_limits("the schema"):
        grammar = Grammar(Document(schema), vocabulary)
        constraint = _compile(build_pushdown(grammar.start), vocabulary, max_depth)
    for message in dict.fromkeys(grammar.warnings):
        warn(message)
    return constraint


@contextlib.contextmanager
def _within_limits(name: str) -> Iterator[None]:
    try:
        with time_limit():
            yield
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None


def _compile_text(language: Language, vocabulary: Vocabulary) -> Transform:
    if vocabulary.strips:
        language &= full_matches(r"(?s)(?:\S(?:.*\S)?)?")
    return _compile(Automaton.of(language), vocabulary)


def _compile(automaton: Automaton, vocabulary: Vocabulary, max_depth: int = 0) -> Transform:
    table = build_table(automaton, vocabulary)
    if np.asarray(table.states.distances)[START] == UNREACHABLE:
        raise ValueError(
            "the tokenizer cannot spell any text that matches: no sequence of its tokens gives one, or none matches"
        )
    if (depth := np.asarray(table.states.depths)[START]) > max_depth:
        raise ValueError(f"the schema's shortest value is nested {depth} deep, but max_depth is {max_depth}")
    # A value that is not recursive is on the stack at most once.
    others = len({call.entry for call in automaton.calls.values() if not call.deepens})
    with jax.ensure_compile_time_eval():
        reader = Reader(table, jax.device_put(np.int32(max_depth)))
    return Constraint(reader, power_of_two(max_depth + others, _LEAST_STACK))
