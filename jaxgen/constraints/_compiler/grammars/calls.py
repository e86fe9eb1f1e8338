"""The grammar of an answer that may call tools: free text, and then the calls."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxgen._core.vocabulary import Vocabulary
from jaxgen.constraints._compiler.automata.language import ANY_TEXT, NO_TEXT, Language, of_length, one_of
from jaxgen.constraints._compiler.grammars.symbols import Productions, Rule, Symbol, Text
from jaxgen.constraints._compiler.grammars.values import Grammar
from jaxgen.constraints._compiler.patterns.python import full_matches
from jaxgen.constraints._compiler.schemas.document import Document, Terms
from jaxgen.constraints._compiler.schemas.shape import Shape
from jaxgen.constraints._compiler.syntax import CallSyntax, Tags

_ESCAPE = "\0"
"""A tag's token is spelt as this and one more character. No JSON string can hold it, and no other token is left that
does, so the token is allowed only where the syntax has it."""


class CallGrammar:
    """Takes the schema of each tool that may be called. Without `is_required`, there is text first and perhaps no call.

    Attributes:
        start: The symbol of the whole answer.
        vocabulary: That in which the grammar is spelt.
        warnings: As for `Grammar`.
    """

    def __init__(
        self, syntax: CallSyntax, schemas: Mapping[str, Any], vocabulary: Vocabulary, *, is_required: bool
    ) -> None:
        self._syntax, self.warnings = syntax, list[str]()
        self._codes = {tag: _ESCAPE + chr(0x100 + index) for index, (tag, _) in enumerate(syntax.tokens)}
        self._tags = re.compile("|".join(map(re.escape, sorted(self._codes, key=len, reverse=True))) or "(?!)")
        self.vocabulary = _with_tokens(vocabulary, {id: self._codes[tag].encode() for tag, id in syntax.tokens})

        heads = {name: self._text(name + text for text in syntax.before_arguments) for name in schemas}
        call = _any([heads[name], self._arguments(name, schema)] for name, schema in schemas.items())
        end, between = self._text(syntax.after_arguments), self._text(syntax.between)
        rest: Rule = Rule(lambda: [[end], [between, call, rest]], ())
        calls: list[Symbol] = [self._text(syntax.before_name), call, rest]
        text = Text(ANY_TEXT - _holding([*syntax.not_in_text, *map(self._spelt, syntax.not_in_text)]))
        self.start = _any([calls] if is_required else [[text], [text, *calls]] if schemas else [[text]])

    def _spelt(self, text: str) -> str:
        return self._tags.sub(lambda tag: self._codes[tag[0]], text)

    def _text(self, texts: Iterable[str]) -> Text:
        return Text(one_of(map(self._spelt, texts)))

    def _arguments(self, name: str, schema: Mapping[str, Any]) -> Symbol:
        # A tool that describes no argument takes none.
        schema = {"type": "object", **({"properties": {}} if schema.keys() <= {"type"} else {}), **schema}
        try:
            if schema["type"] != "object":
                raise ValueError(f"its parameters must be an object, got the type {schema['type']!r}")
            document = Document.of(schema)
            grammar = _Arguments(document, self.vocabulary, _holding(self._syntax.not_in_strings))
            self.warnings += [f"the tool {name!r}: {warning}" for warning in grammar.warnings]
            if (tags := self._syntax.tags) is None:
                return grammar.start
            return _any([self._tagged(grammar, shape, tags)] for shape in grammar.solver.shapes(document.root.terms()))
        except ValueError as error:
            raise ValueError(f"the tool {name!r}: {error}") from error

    def _tagged(self, grammar: Grammar, shape: Shape, tags: Tags) -> Symbol:
        """The listed arguments, in the schema's order."""
        names = [name for name in shape.listed() if grammar.solver.shapes(shape.member(name))]
        if shape.least > len(shape.required) or shape.most < len(names) or shape.names:
            raise ValueError("minProperties, maxProperties and propertyNames cannot be enforced in this syntax")
        first = later = _any([[]])  # What may follow before any argument, and after one.
        for name in reversed(names):
            if not re.fullmatch(r"\w+" if tags.quotes and tags.quotes[0] else r"[\w.$ -]+", name):
                raise ValueError(f"this syntax cannot spell the name of its argument {name!r}")
            key = self._text(a + name + b for a in tags.before_key for b in tags.before_value)
            argument = [key, self._value(grammar, shape.member(name), tags), self._text(tags.after_value), later]
            is_optional = name not in shape.required
            first = _any([argument, *[[first]] * is_optional])
            later = _any([[self._text(tags.separators), *argument], *[[later]] * is_optional])
        return first

    def _value(self, grammar: Grammar, terms: Terms, tags: Tags) -> Symbol:
        shapes = grammar.solver.shapes(terms)
        strings = [shape for shape in shapes if shape.kind == "string"]
        if tags.quotes is None or not strings:
            return grammar.value(terms)
        # With no quotes, the parser could not tell another value from a string.
        others = [shape for shape in shapes if shape.kind != "string" and (tags.quotes[0] or shape.kind == "null")]
        opening, closing = (self._text([quote]) for quote in tags.quotes)
        texts = ([opening, Text(_unescaped(grammar, shape, tags.quotes[0])), closing] for shape in strings)
        return _any([*texts, *([grammar.symbol(shape)] for shape in others)])


class _Arguments(Grammar):
    """That of a schema, with no string in the language `banned`."""

    def __init__(self, document: Document, vocabulary: Vocabulary, banned: Language) -> None:
        self._without_banned = functools.cache(lambda language: language - banned)
        super().__init__(document, vocabulary)

    def strings(self, shape: Shape) -> Language:
        return self._without_banned(super().strings(shape))


def _unescaped(grammar: Grammar, shape: Shape, quote: str) -> Language:
    # transformers' parser keeps the next two characters for itself.
    language = grammar.strings(shape) - _holding([_ESCAPE, "\1", "\2"])
    if not quote and (shape.values or shape.least or shape.inside or shape.outside):
        language &= full_matches(r"(?s)(?:\S(?:.*\S)?)?")  # White space at its ends may be taken for the syntax's.
    return language if shape.most == math.inf else language & of_length(0, shape.most)


def _any(alternatives: Productions) -> Rule:
    listed = list(alternatives)
    return Rule(lambda: listed, ())


def _holding(texts: Sequence[str]) -> Language:
    """All texts that have one of these in them."""
    return full_matches(f"(?s).*(?:{'|'.join(map(re.escape, sorted(set(texts))))}).*") if texts else NO_TEXT


def _with_tokens(vocabulary: Vocabulary, tokens: dict[int, bytes]) -> Vocabulary:
    kept = [id for id, piece in vocabulary.pieces.items() if _ESCAPE.encode() not in piece]
    pieces = {id: vocabulary.pieces[id] for id in kept} | tokens
    if vocabulary.openings is vocabulary.pieces:
        return Vocabulary(pieces, pieces)
    return Vocabulary(pieces, {id: vocabulary.openings[id] for id in kept} | tokens)
