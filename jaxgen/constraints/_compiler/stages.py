"""Runs the compiler's stages in order, within its limits: characters, then bytes, then tokens."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxgen._core.vocabulary import Vocabulary
from jaxgen.constraints._compiler.automata.language import Language, one_of
from jaxgen.constraints._compiler.automata.pushdown import START, Automaton
from jaxgen.constraints._compiler.limits import MAX_DEPTH, MAX_STATES, too_large, within_limits
from jaxgen.constraints._compiler.patterns.python import Nfa, full_matches
from jaxgen.constraints._compiler.syntax import Allowed, CallSyntax
from jaxgen.constraints._compiler.tables.build import build_table
from jaxgen.constraints._compiler.tables.distances import FURTHEST, UNREACHABLE, fewest_bytes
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
    max_depth: int = 0
    stack_size: int = 0
    warnings: tuple[str, ...] = ()


def compile_choice(options: Iterable[str], vocabulary: Vocabulary) -> Compiled:
    with within_limits("the choice"):
        if not (language := one_of(_spellable(options, vocabulary))):
            raise ValueError("options is empty: a choice needs at least one")
        return _compile_language(language, vocabulary)


def _spellable(options: Iterable[str], vocabulary: Vocabulary) -> Iterator[str]:
    for option in options:
        if not isinstance(option, str):
            raise TypeError(f"each option must be a string, got {option!r}")
        name = f"the option {_quoted(option)}"
        if len(option) > MAX_STATES:
            raise too_large(f"{name} takes more than {MAX_STATES:,} states", "Shorten it")
        vocabulary.require_characters(option, name)
        if not vocabulary.spells(option):
            raise ValueError(f"the tokenizer cannot spell {name}: no sequence of its tokens gives it")
        yield option


def compile_regex(pattern: str, vocabulary: Vocabulary) -> Compiled:
    name = f"the pattern {_quoted(pattern)}"
    with within_limits(name):
        return _compile_language(Nfa(name, vocabulary).language(pattern), vocabulary)


def _quoted(text: str) -> str:
    return repr(text) if len(text) <= 200 else f"that starts with {text[:200]!r}"


def compile_schema(schema: Mapping[str, Any] | str | bool | type, vocabulary: Vocabulary, max_depth: int) -> Compiled:
    with _needing_extra():
        from jaxgen.constraints._compiler.grammars.values import Grammar

    if max_depth > MAX_DEPTH:
        raise ValueError(f"max_depth must be at most {MAX_DEPTH:,}, got {max_depth:,}")
    with within_limits("the schema"):
        grammar = Grammar(_document(schema), vocabulary)
        return _compile_grammar(grammar.start, grammar.warnings, vocabulary, max_depth)


def compile_calls(syntax: CallSyntax, allowed: Allowed, vocabulary: Vocabulary, max_depth: int) -> Compiled:
    with _needing_extra():
        from jaxgen.constraints._compiler.grammars.calls import CallGrammar

    with within_limits("the tools"):
        content = None if allowed.content is None else _document(allowed.content)
        grammar = CallGrammar(syntax, allowed._replace(content=content), vocabulary)
        return _compile_grammar(grammar.start, grammar.warnings, grammar.vocabulary, max_depth)


def unenforced(schema: Mapping[str, Any]) -> list[str]:
    """What a schema seems to ask for and a constraint would not enforce. It builds no table."""
    with _needing_extra(), within_limits("the schema"):
        return _document(schema).warnings


def _document(schema: Mapping[str, Any] | str | bool | type) -> Any:
    from jaxgen.constraints._compiler.schemas.document import Document

    if not isinstance(schema, type):
        return Document.of(schema)
    from jaxgen.constraints._compiler.schemas.pydantic import document_of

    return document_of(schema)


@contextlib.contextmanager
def _needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(f"JSON schemas need {error.name}: pip install '.[constraints]' in jaxgen's folder") from error


def _compile_grammar(start: Any, warnings: list[str], vocabulary: Vocabulary, max_depth: int) -> Compiled:
    from jaxgen.constraints._compiler.grammars.determinise import build_pushdown
    from jaxgen.constraints._compiler.grammars.values import nothing_valid

    automaton = build_pushdown(start)
    if (table := build_table(automaton, vocabulary)).distances[START] == UNREACHABLE:
        if (length := fewest_bytes(automaton)) is None:
            raise nothing_valid("#")
        raise too_large(f"its shortest value has over {FURTHEST:,} bytes") if length == math.inf else _unspellable()
    if (depth := table.depths[START]) > max_depth:
        raise ValueError(f"the schema's shortest value is nested {depth} deep, but max_depth is {max_depth}")
    # A value that is not recursive is on the stack at most once.
    others = len({call.entry for call in automaton.calls.values() if not call.deepens})
    return Compiled(table, max_depth, max_depth + others, tuple(dict.fromkeys(warnings)))


def _compile_language(language: Language, vocabulary: Vocabulary) -> Compiled:
    if vocabulary.strips:
        language &= full_matches(r"(?s)(?:\S(?:.*\S)?)?")
    if (table := build_table(Automaton.of(language), vocabulary)).distances[START] == UNREACHABLE:
        raise _unspellable()
    return Compiled(table)


def _unspellable() -> ValueError:
    return ValueError("the tokenizer cannot spell any text that matches: no sequence of its tokens gives one")
