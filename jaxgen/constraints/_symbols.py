"""What a grammar of JSON texts is made of."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxgen.constraints._language import Language, literal
from jaxgen.constraints._pattern import full_matches

UNOPENED = -1


class Text(NamedTuple):
    """The rest of a text of a language, written as it is."""

    language: Language
    state: int = 0


class String(NamedTuple):
    """The rest of a JSON string whose value is in a language.

    Attributes:
        longest: The most characters that it may have. The device counts them.
        left: How many more it may have, where states must do the counting.
        is_name: Whether it is a name or a short constant, which is not worth sharing.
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
        body: What follows the opening bracket. States count its items, and so they may allow fewer than the schema.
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
    """Any of the sequences that `function(*arguments)` gives."""

    function: Callable[..., "Productions"]
    arguments: tuple[Any, ...]


class Mark(enum.Enum):
    """Symbols that read nothing."""

    COUNT = enum.auto()
    LEAVE = enum.auto()  # The end of a recursive container that is followed by states, and not by the stack.
    RETURN = enum.auto()
    END = enum.auto()


Symbol: TypeAlias = Text | String | Container | Rule | Mark
Productions: TypeAlias = Iterable[Sequence[Symbol]]

SPACE, COMMA, COLON = Text(full_matches(" ?")), Text(literal(",")), Text(full_matches(": ?"))
CLOSE_ARRAY, CLOSE_OBJECT = Text(full_matches(r" ?\]")), Text(full_matches(r" ?\}"))
EMPTY_ARRAY, EMPTY_OBJECT = Text(literal("]")), Text(literal("}"))

MOST_WRITTEN_OUT = 4
"""Up to this many optional items, states count them. Beyond it the device does."""

MOST_IN_STATES = 64
"""Where only states can count, because alternatives disagree on the limit, they stop at this many optional items."""


def comma(is_counted: bool) -> list[Symbol]:
    return [COMMA, Mark.COUNT, SPACE] if is_counted else [COMMA, SPACE]
