"""The grammar of the JSON texts that are written for a schema."""

import functools
import json
import math

import numpy as np
import scipy

from jaxgen._core.vocabulary import Vocabulary
from jaxgen.constraints._compiler.automata.language import Language, literal, of_length, one_of
from jaxgen.constraints._compiler.grammars.arrays import ArrayGrammar
from jaxgen.constraints._compiler.grammars.objects import ObjectGrammars
from jaxgen.constraints._compiler.grammars.symbols import Container, Productions, Rule, String, Symbol, Text
from jaxgen.constraints._compiler.limits import cached, check_time, reserve, too_large
from jaxgen.constraints._compiler.patterns.numbers import numbers
from jaxgen.constraints._compiler.schemas.document import Document, Schema, Terms
from jaxgen.constraints._compiler.schemas.keywords import LOWER_BOUNDS, SIZES, UPPER_BOUNDS
from jaxgen.constraints._compiler.schemas.shape import EVERYTHING, Shape
from jaxgen.constraints._compiler.schemas.solver import Solver

_MOST_REQUIRED_CHARACTERS = 2_000
_FEW_STATES = 64


class Grammar:
    """One symbol for each shape that the schema can reach. Arrays and objects get their members' symbols from it.

    Attributes:
        start: The symbol of the whole text.
        warnings: Where less is enforced or written than the caller might expect.
    """

    def __init__(self, document: Document, vocabulary: Vocabulary) -> None:
        self.solver, self.warnings = Solver(), document.warnings
        self._vocabulary, self._objects = vocabulary, ObjectGrammars(self)
        self._symbols: dict[Shape, Symbol] = {}
        self._parts: dict[Container, list[Terms]] = {}
        self._path = "#"
        self._names: dict[str, Symbol] = {}

        root = document.root.terms()
        self.start = self.value(root)
        self._find_recursion(root)
        self._end_recursion(root)
        if not self.solver.shapes(root):
            raise nothing_valid(self.solver.empty[0].path if self.solver.empty else "#")
        for schema in self.solver.empty:
            if _has_only_bounds(schema):
                raise nothing_valid(schema.path)
            self.warnings.append(f"no value that is surely valid can be written at {schema.path}, so it is left out")

    def value(self, terms: Terms) -> Symbol:
        return Rule(self._alternatives, (terms,))

    def _alternatives(self, terms: Terms) -> Productions:
        return [[self.symbol(shape)] for shape in self.solver.shapes(terms)]

    def symbol(self, shape: Shape) -> Symbol:
        if shape not in self._symbols:
            check_time()
            self._symbols[shape] = self._new_symbol(shape)
        return self._symbols[shape]

    def _new_symbol(self, shape: Shape) -> Symbol:
        if shape.kind == "string":
            language = self.strings(shape)
            self._require('"' + "".join(shape.values or ()))
            return String(language, shape.most, is_name=shape.values is not None and len(language.rows) < _FEW_STATES)
        if shape.values is not None:
            texts = [json.dumps(int(value) if shape.whole else value) for value in shape.values]
            self._require("".join(texts))
            return Text(one_of(texts))
        if shape.kind == "number":
            return Text(numbers(shape.low, shape.high, shape.whole, shape.steps, shape.gaps))
        if shape not in EVERYTHING:  # A free-form value can do without what the tokenizer lacks.
            self._require("[]" if shape.kind == "array" else "{}")
        if shape.kind == "array":
            array = ArrayGrammar(shape, self)
            container, parts = array.container, array.parts
        else:
            container, parts = self._objects.build(shape)
        self._parts[container] = parts
        return container

    def strings(self, shape: Shape) -> Language:
        if shape.values is not None:
            return one_of(shape.values)
        if shape.least > _MOST_REQUIRED_CHARACTERS:
            raise too_large(f"'minLength' at {self._path} is above {_MOST_REQUIRED_CHARACTERS:,}")
        return _strings(shape.least, shape.inside, shape.outside)

    def name(self, name: str) -> Symbol:
        if name not in self._names:
            self._require(name)
            self._names[name] = self.names(literal(name))
        return self._names[name]

    def names(self, language: Language) -> Symbol:
        return String(language, is_name=True)

    def listed(self, shape: Shape) -> list[str]:
        return shape.listed()

    def _require(self, text: str) -> None:
        escaped = json.dumps(text, ensure_ascii=False)[1:-1].replace(r"\"", '"')
        self._vocabulary.require_characters(escaped, f"the schema at {self._path}")

    def _end_recursion(self, root: Terms) -> None:
        """Handles the schemas that require a value of themselves, such as a required property that is `$ref: #`."""
        while endless := self.solver.endless():
            circular = [terms for terms in endless if terms in _required_by(terms, endless)]
            # Without `type`, a value of another type passes `required`, and so ends the recursion.
            if widened := next(filter(self.solver.allow_any_type, circular), None):
                self.warnings.append(
                    f"{_endless(widened)}. It has no 'type', so values of other types are written there too"
                )
                self._find_recursion(root)
            elif root in endless:
                cause = next(terms for terms in _required_by(root, endless) if terms in circular)
                raise ValueError(f"no value is valid: {_endless(cause)}. Make that part optional, or allow null")
            else:
                written = (terms for terms in circular if all(holds for _, holds in terms))
                self.warnings.extend(f"{_endless(terms)}, so it is left out" for terms in written)
                return

    def _find_recursion(self, root: Terms) -> None:
        """Builds every symbol, and marks the containers that lie on a cycle."""
        queue: list[Terms | Container] = [root]
        numbers, edges = {queue[0]: 0}, []
        for source, node in enumerate(queue):
            check_time()
            targets: list[Terms] | list[Container]
            if isinstance(node, Container):
                targets = self._parts[node]
            else:
                self._path = node[0][0].path if node else self._path
                targets = [one for one in map(self.symbol, self.solver.shapes(node)) if isinstance(one, Container)]
            reserve(128 * len(targets))
            for target in targets:
                if numbers.setdefault(target, len(queue)) == len(queue):
                    queue.append(target)
                edges.append((source, numbers[target]))
        graph = scipy.sparse.coo_array(
            (np.ones(len(edges)), np.array(edges, np.int32).reshape(-1, 2).T), (len(queue),) * 2
        )
        _, components = scipy.sparse.csgraph.connected_components(graph, connection="strong")
        sizes = np.bincount(components)
        for container in self._parts:
            container.is_recursive = bool(sizes[components[numbers[container]]] > 1)


def nothing_valid(path: str) -> ValueError:
    return ValueError(
        f"no value is valid under the schema at {path}, or none that a constraint can be sure of: its keywords "
        "contradict each other, or the alternatives of a 'oneOf' cannot be told apart"
    )


def _required_by(terms: Terms, endless: dict[Terms, list[Terms]]) -> list[Terms]:
    """The endless terms of the items and properties that a value of `terms` must have, at any depth."""
    found = dict.fromkeys(endless[terms])
    for one in (queue := list(found)):
        check_time()
        queue += [inner for inner in dict.fromkeys(endless[one]) if inner not in found]
        found.update(dict.fromkeys(endless[one]))
    return queue


def _endless(terms: Terms) -> str:
    return (
        f"the schema at {terms[0][0].path} requires a property or an item that must match that same schema, without end"
    )


def _has_only_bounds(schema: Schema) -> bool:
    """If such a schema allows nothing, its bounds contradict each other, which is surely a mistake."""
    return {one.keyword for one in schema.assertions} <= {"type", *LOWER_BOUNDS, *UPPER_BOUNDS, *SIZES}


@cached(256)
def _strings(least: int, inside: tuple[Language, ...], outside: tuple[Language, ...]) -> Language:
    language = functools.reduce(Language.__and__, inside, of_length(least, math.inf))
    return functools.reduce(Language.__sub__, outside, language)
