"""The three kinds of constraint. Each becomes a pattern, then an automaton over bytes, then a table over tokens."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxgen.constraints._automaton import build_automaton
from jaxgen.constraints._constraint import Constraint
from jaxgen.constraints._json_pattern import json_pattern
from jaxgen.constraints._schema import read_schema
from jaxgen.constraints._syntax import either, literal
from jaxgen.constraints._table import build_table
from jaxgen.constraints._translate import Translator
from jaxgen.constraints._vocabulary import Vocabulary, vocabulary_of
from jaxgen.transforms import Transform


def choice(tokenizer: Any, options: Iterable[str]) -> Transform:
    """Makes the new text exactly one of `options`.

    Args:
        tokenizer: The model's transformers tokenizer.
        options: The allowed texts. Spaces count: after a prompt that ends in a word, most should start with one.

    Raises:
        ValueError: There is no option, or the tokenizer cannot spell one.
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
    return _compile(either(map(literal, options)), vocabulary)


def regex(tokenizer: Any, pattern: str) -> Transform:
    """Makes the new text pass `re.fullmatch(pattern, text)`.

    Args:
        tokenizer: The model's transformers tokenizer.
        pattern: In the syntax of Python's `re`, with flags inline, as in `(?i)yes|no`.

    Raises:
        ValueError: The pattern is broken or too large, needs text that the tokenizer cannot spell, or has a
            lookaround, a backreference, a word boundary, or an atomic group or possessive quantifier.
    """
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a string, with any flags inline as in '(?i)yes|no'; got {pattern!r}")
    vocabulary = vocabulary_of(tokenizer)
    return _compile(Translator(pattern, f"the pattern {pattern!r}", vocabulary).translate(), vocabulary)


def json_schema(tokenizer: Any, schema: Mapping[str, Any] | str | type) -> Transform:
    """Makes the new text a JSON value that is valid under `schema`, on one line, with properties in the schema's order.

    Args:
        tokenizer: The model's transformers tokenizer.
        schema: A JSON Schema (draft 2020-12) as a dict or as JSON text, or a pydantic model.

    Raises:
        ValueError: The schema is broken or too large, has a keyword that would not be enforced, or needs text that
            the tokenizer cannot spell. The message gives the place in the schema.
    """
    vocabulary = vocabulary_of(tokenizer)
    try:
        pattern = json_pattern(read_schema(schema), vocabulary)
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None
    return _compile(pattern, vocabulary)


def _compile(pattern: str, vocabulary: Vocabulary) -> Transform:
    return Constraint(build_table(build_automaton(pattern), vocabulary))
