"""What a grammar of JSON texts is made of."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from jaxgen.constraints._compiler.automata.language import Language, literal
from jaxgen.constraints._compiler.patterns.python import full_matches
from jaxgen.constraints._compiler.schemas.document import Terms
from jaxgen.constraints._compiler.schemas.shape import Shape
from jaxgen.constraints._compiler.schemas.solver import Solver

UNOPENED = -1  # The state of a string before its opening quote.


class Text(NamedTuple):
    """Text outside quotes, such as a number: whatever leads from `state` to a final state of the language."""

    language: Language
    state: int = 0


class String(NamedTuple):
    """A JSON string whose value is in a language, or the part of it that follows `state`.

    Attributes:
        longest: The most characters that it may have. The device counts them.
        left: How many more it may have, where the automaton's states must count them because the device cannot.
        is_name: Whether it is a name or a short constant, whose states are too few to share through a call.
    """

    language: Language
    longest: float = math.inf
    is_name: bool = False
    state: int = UNOPENED
    left: float = math.inf


@dataclasses.dataclass(eq=False)
class Container:
    """An array or an object.

    Attributes:
        body: What follows the opening bracket. Its items are counted by states, so it may allow fewer than the schema.
        counted_body: The same with a `Mark.COUNT` after each further comma, if the device should count them.
        allowance: How many of those marks may be passed.
        is_recursive: Whether it can hold itself.
    """

    bracket: str
    body: "Symbol"
    counted_body: "Symbol | None" = None
    allowance: int = 0
    is_recursive: bool = False


class Rule(NamedTuple):
    """A nonterminal, expanded on demand: any of the sequences of symbols that `function(*arguments)` gives."""

    function: Callable[..., "Productions"]
    arguments: tuple[Any, ...]


class Mark(enum.Enum):
    """Symbols that read nothing."""

    COUNT = enum.auto()  # One more item, for the device to count.
    LEAVE = enum.auto()  # The end of a recursive container that was inlined, and not called.
    RETURN = enum.auto()
    END = enum.auto()


Symbol: TypeAlias = Text | String | Container | Rule | Mark
Productions: TypeAlias = Iterable[Sequence[Symbol]]


class Values(Protocol):
    """What the grammars of arrays and objects ask of the whole grammar, for the values inside them."""

    solver: Solver
    warnings: list[str]

    def value(self, terms: Terms) -> Symbol:
        """Any value that is written for the terms."""

    def symbol(self, shape: Shape) -> Symbol:
        """Any value of one shape."""

    def name(self, name: str) -> Symbol:
        """One property's name."""

    def names(self, language: Language) -> Symbol:
        """Any of some names of properties."""

    def listed(self, shape: Shape) -> list[str]:
        """The names of an object's listed properties, in the order in which they are written."""

    def strings(self, shape: Shape) -> Language:
        """The values of a string, ignoring its maximum length."""


SPACE, COMMA, COLON = Text(full_matches(" ?")), Text(literal(",")), Text(full_matches(": ?"))
CLOSE_ARRAY, CLOSE_OBJECT = Text(full_matches(r" ?\]")), Text(full_matches(r" ?\}"))
EMPTY_ARRAY, EMPTY_OBJECT = Text(literal("]")), Text(literal("}"))

MOST_WRITTEN_OUT = 4
"""Up to this many optional items are counted by the automaton's states. More are counted on the device."""

MOST_IN_STATES = 64
"""The most optional items where the device cannot count them, as when alternatives have different limits."""


def comma(is_counted: bool) -> list[Symbol]:
    return [COMMA, Mark.COUNT, SPACE] if is_counted else [COMMA, SPACE]
