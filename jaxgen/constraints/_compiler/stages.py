"""Runs the compiler's stages in order, within its limits: characters, then bytes, then tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgen._core.vocabulary import Vocabulary
from jaxgen.constraints._compiler.automata.language import Language, one_of
from jaxgen.constraints._compiler.automata.pushdown import START, Automaton
from jaxgen.constraints._compiler.limits import MAX_DEPTH, within_limits
from jaxgen.constraints._compiler.patterns.python import Nfa, full_matches
from jaxgen.constraints._compiler.tables.build import build_table
from jaxgen.constraints._compiler.tables.distances import UNREACHABLE
from jaxgen.constraints._compiler.tables.layout import Table


class Compiled(NamedTuple):
    """A constraint, ready to be put on a device.

    Attributes:
        table: The transitions over tokens.
        max_depth: How many recursive values may be open at once.
        stack_size: The most frames that the stack can come to hold.
        warnings: Where less is enforced or written than the caller might expect.
    """

    table: Table[np.ndarray]
    max_depth: int
    stack_size: int
    warnings: tuple[str, ...] = ()


def compile_choice(options: Sequence[str], vocabulary: Vocabulary) -> Compiled:
    with within_limits("the choice"):
        for option in options:
            vocabulary.require_characters(option, f"the option {option!r}")
            if not vocabulary.spells(option):
                raise ValueError(
                    f"the tokenizer cannot spell the option {option!r}: no sequence of its tokens gives it"
                )
        return _compile_language(one_of(options), vocabulary)


def compile_regex(pattern: str, vocabulary: Vocabulary) -> Compiled:
    name = f"the pattern {pattern!r}"
    with within_limits(name):
        return _compile_language(Nfa(name, vocabulary).language(pattern), vocabulary)


def compile_schema(schema: Mapping[str, Any] | str | bool | type, vocabulary: Vocabulary, max_depth: int) -> Compiled:
    try:
        from jaxgen.constraints._compiler.grammars.determinise import build_pushdown
        from jaxgen.constraints._compiler.grammars.values import Grammar
        from jaxgen.constraints._compiler.schemas.document import Document
    except ModuleNotFoundError as error:
        raise ImportError(f"JSON schemas need {error.name}: pip install 'jaxgen[constraints]'") from error

    if max_depth > MAX_DEPTH:
        raise ValueError(f"max_depth must be at most {MAX_DEPTH:,}, got {max_depth:,}")
    with within_limits("the schema"):
        if isinstance(schema, type):
            from jaxgen.constraints._compiler.schemas.pydantic import schema_of

            schema = schema_of(schema)
        grammar = Grammar(Document(schema), vocabulary)
        compiled = _compile_automaton(build_pushdown(grammar.start), vocabulary, max_depth)
    return compiled._replace(warnings=tuple(dict.fromkeys(grammar.warnings)))


def _compile_language(language: Language, vocabulary: Vocabulary) -> Compiled:
    if vocabulary.strips:
        language &= full_matches(r"(?s)(?:\S(?:.*\S)?)?")
    return _compile_automaton(Automaton.of(language), vocabulary)


def _compile_automaton(automaton: Automaton, vocabulary: Vocabulary, max_depth: int = 0) -> Compiled:
    table = build_table(automaton, vocabulary)
    if table.distances[START] == UNREACHABLE:
        raise ValueError(
            "the tokenizer cannot spell any text that matches: no sequence of its tokens gives one, or none matches"
        )
    if (depth := table.depths[START]) > max_depth:
        raise ValueError(f"the schema's shortest value is nested {depth} deep, but max_depth is {max_depth}")
    # A value that is not recursive is on the stack at most once.
    others = len({call.entry for call in automaton.calls.values() if not call.deepens})
    return Compiled(table, max_depth, max_depth + others)
