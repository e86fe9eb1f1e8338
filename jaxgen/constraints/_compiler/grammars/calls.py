"""The grammar of an answer that may call tools: free text, and then the calls."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxgen._core.vocabulary import Vocabulary
from jaxgen.constraints._compiler.automata.language import ANY_TEXT, NO_TEXT, Language, literal, of_length, one_of
from jaxgen.constraints._compiler.grammars.symbols import Productions, Rule, Symbol, Text
from jaxgen.constraints._compiler.grammars.values import Grammar
from jaxgen.constraints._compiler.patterns.python import full_matches
from jaxgen.constraints._compiler.schemas.document import Document, Terms
from jaxgen.constraints._compiler.schemas.shape import Shape
from jaxgen.constraints._compiler.syntax import CALL_ID, Allowed, CallSyntax, Tags

_ESCAPE = "\0"
"""A tag's token is spelt as this and one more character. No JSON string can hold it, and no other token is left that
does, so the token is allowed only where the syntax has it."""

_ID = "[a-zA-Z0-9]{9}"
_TAG_KEYS = r"[^<>\n\0]+"
_BARE_KEYS = r'[^\s\0{}\[\],:"<](?:[^\0{}\[\],:"<]*[^\s\0{}\[\],:"<])?'


class CallGrammar:
    """The `content` of what it is allowed is a `Document`, if there is one.

    Attributes:
        start: The symbol of the whole answer.
        vocabulary: That in which the grammar is spelt.
        warnings: As for `Grammar`.
    """

    def __init__(self, syntax: CallSyntax, allowed: Allowed, vocabulary: Vocabulary) -> None:
        self._syntax, self.warnings = syntax, list[str]()
        self._codes = {tag: _ESCAPE + chr(0x100 + index) for index, (tag, _) in enumerate(syntax.tokens)}
        self._tags = re.compile("|".join(map(re.escape, sorted(self._codes, key=len, reverse=True))) or "(?!)")
        self.vocabulary = _with_tokens(vocabulary, {id: self._codes[tag].encode() for tag, id in syntax.tokens})

        schemas = allowed.schemas
        heads = {name: self._text(name + text for text in syntax.before_arguments) for name in schemas}
        call = _any([heads[name], self._arguments(name, schema)] for name, schema in schemas.items())
        end, between = self._text(syntax.after_arguments), self._text(syntax.between)
        rest: Rule = Rule(lambda: [[end], [between, call, rest]], ())
        if allowed.is_required:
            self.start = _any([[self._text(syntax.before_name), call, rest]])
        elif allowed.content is None:
            text = Text(ANY_TEXT - _holding([*syntax.not_in_text, *map(self._spelt, syntax.not_in_text)]))
            calls: list[Symbol] = [text, self._text(syntax.before_name), call, rest]
            self.start = _any([[text], calls] if schemas else [[text]])
        else:
            value = Grammar(allowed.content, self.vocabulary)
            self.warnings += value.warnings
            # The first character tells a call from a value, which an automaton opens in a way of its own.
            starts = self._text(text for text in syntax.before_name if self._spelt(text)[0] not in '{["')
            self.start = _any([[self._text([allowed.before_content]), value.start], [starts, call, rest]])

    def _spelt(self, text: str) -> str:
        return self._tags.sub(lambda tag: self._codes[tag[0]], text)

    def _text(self, texts: Iterable[str]) -> Text:
        spelt = list(map(self._spelt, texts))
        patterns = [_ID.join(map(re.escape, text.split(CALL_ID))) for text in spelt if CALL_ID in text]
        fixed = one_of(text for text in spelt if CALL_ID not in text)
        return Text(fixed | full_matches("|".join(patterns)) if patterns else fixed)

    def _arguments(self, name: str, schema: Mapping[str, Any]) -> Symbol:
        # A tool that describes no argument takes none.
        schema = {"type": "object", **({"properties": {}} if schema.keys() <= {"type"} else {}), **schema}
        try:
            if schema["type"] != "object":
                raise ValueError(f"its parameters must be an object, got the type {schema['type']!r}")
            document = Document.of(schema)
            tags, banned = self._syntax.tags, _holding(self._syntax.not_in_strings)
            if tags is not None and tags.quotes and tags.quotes[0]:
                quotes = [self._text([quote]) for quote in tags.quotes]
                grammar: Grammar = _QuotedByToken(document, self.vocabulary, banned, quotes)
            else:
                grammar = _Arguments(document, self.vocabulary, banned)
            self.warnings += [f"the tool {name!r}: {warning}" for warning in grammar.warnings]
            if tags is None:
                return grammar.start
            return _any([self._tagged(grammar, shape, tags)] for shape in grammar.solver.shapes(document.root.terms()))
        except ValueError as error:
            raise ValueError(f"the tool {name!r}: {error}") from error

    def _tagged(self, grammar: Grammar, shape: Shape, tags: Tags) -> Symbol:
        """The listed arguments, in the order of the grammar; if the schema lists none, any that it allows."""
        names = [name for name in grammar.listed(shape) if grammar.solver.shapes(shape.member(name))]
        if shape.least > len(shape.required) or shape.most < len(names) or shape.names:
            raise ValueError("minProperties, maxProperties and propertyNames cannot be enforced in this syntax")
        keys = _BARE_KEYS if isinstance(grammar, _QuotedByToken) else _TAG_KEYS
        before_key, before_value, after_value, separator = map(self._text, tags[:4])

        def argument(key: Language, terms: Terms) -> list[Symbol]:
            return [before_key, Text(key), before_value, self._value(grammar, terms, tags), after_value]

        if not names and shape.writes_unlisted and not shape.patterned and shape.most == math.inf:
            any_one = argument(full_matches(keys), shape.member(""))
            more: Rule = Rule(lambda: [[], [separator, *any_one, more]], ())
            return _any([[], [*any_one, more]])
        first = later = _any([[]])  # What may follow before any argument, and after one.
        for name in reversed(names):
            if not re.fullmatch(keys, name):
                raise ValueError(f"this syntax cannot spell the name of its argument {name!r}")
            symbols, is_optional = [*argument(literal(name), shape.member(name)), later], name not in shape.required
            first = _any([symbols, *[[first]] * is_optional])
            later = _any([[separator, *symbols], *[[later]] * is_optional])
        return first

    def _value(self, grammar: Grammar, terms: Terms, tags: Tags) -> Symbol:
        if tags.quotes != ("", ""):
            return grammar.value(terms)
        return _any([symbol] for shape in grammar.solver.shapes(terms) for symbol in _bare(grammar, shape))


class _Arguments(Grammar):
    """The grammar of a schema, with no string in the language `banned`."""

    def __init__(self, document: Document, vocabulary: Vocabulary, banned: Language) -> None:
        self._without_banned = functools.cache(lambda language: language - banned)
        super().__init__(document, vocabulary)

    def strings(self, shape: Shape) -> Language:
        return self._without_banned(super().strings(shape))


class _QuotedByToken(_Arguments):
    """Gemma 4's dialect: at any depth, a string stands between two tokens with no escapes, and keys are bare."""

    def __init__(self, document: Document, vocabulary: Vocabulary, banned: Language, quotes: list[Text]) -> None:
        self._quotes = quotes
        super().__init__(document, vocabulary, banned)

    def names(self, language: Language) -> Symbol:
        return Text(language & full_matches(_BARE_KEYS))

    def listed(self, shape: Shape) -> list[str]:
        return sorted(shape.listed(), key=str.lower)

    def _new_symbol(self, shape: Shape) -> Symbol:
        if shape.kind == "string":
            return _any([[self._quotes[0], Text(_unescaped(self, shape)), self._quotes[1]]])
        return Text(one_of(["null", "None"])) if shape.kind == "null" else super()._new_symbol(shape)


def _bare(grammar: Grammar, shape: Shape) -> list[Symbol]:
    """A value between two tags. Some templates write constants as Python does."""
    if shape.kind != "string":
        constants = shape.values if shape.kind in ("null", "boolean") else None
        return [grammar.symbol(shape), *(Text(literal(repr(value))) for value in constants or ())]
    language = _unescaped(grammar, shape)
    if shape.values or shape.least or shape.inside or shape.outside:
        language &= full_matches(r"(?s)(?:[^\n](?:.*[^\n])?)?")  # A line break at its ends may be taken for a tag's.
    return [Text(language)]


def _unescaped(grammar: Grammar, shape: Shape) -> Language:
    language = grammar.strings(shape) - _holding([_ESCAPE])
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
