"""A set of JSON values of one type, with no alternatives left in it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxgen._core.json import Json
from jaxgen.constraints._bounds import Bound, integer_bounds
from jaxgen.constraints._ecma import SchemaPattern
from jaxgen.constraints._language import Language
from jaxgen.constraints._multiples import is_multiple
from jaxgen.constraints._schema import Contains, Others, Schema, Terms


class Shape(NamedTuple):
    """The values of one kind that pass every field. What is inside an array or object is left as `Terms`."""

    kind: str
    mentioned: frozenset[str] = frozenset()  # The kinds that the schema names or has keywords for.
    values: tuple[Json, ...] | None = None  # For a scalar, if there are few.
    least: int = 0  # Characters, items or properties.
    most: float = math.inf

    low: Bound = (-math.inf, 0)
    high: Bound = (math.inf, 0)
    whole: bool | None = None
    steps: tuple[float, ...] = ()
    gaps: tuple[int, ...] = ()  # What a number is not a multiple of.

    inside: tuple[Language, ...] = ()
    outside: tuple[Language, ...] = ()

    prefix: tuple[Terms, ...] = ()
    items: Terms = ()
    contains: tuple[Contains, ...] = ()
    unique_at: str | None = None  # The place of `uniqueItems`.

    properties: tuple[tuple[str, Terms], ...] = ()  # A name may come more than once.
    patterned: tuple[tuple[SchemaPattern, Schema], ...] = ()
    others: tuple[Others, ...] = ()
    names: Terms = ()
    required: tuple[str, ...] = ()
    absent: frozenset[str] = frozenset()
    lists_names: bool = False

    def item(self, index: int) -> Terms:
        return self.prefix[index] if index < len(self.prefix) else self.items

    def with_items(self, first: int, terms: Iterable[Terms], rest: Terms = ()) -> "Shape":
        """Adds terms for the items from `first` on, and `rest` for all that follow those."""
        added = [*[()] * first, *terms]
        added += [rest] * (len(self.prefix) - len(added))
        prefix = tuple(both(self.item(index), more) for index, more in enumerate(added))
        return self._replace(prefix=prefix, items=both(self.items, rest))

    def listed(self) -> list[str]:
        """The names of the properties that the schema mentions and allows, in its order."""
        names = dict.fromkeys([*(name for name, _ in self.properties), *self.required])
        return [name for name in names if name not in self.absent]

    @property
    def invites_others(self) -> bool:
        """Whether to write properties that the schema neither lists nor has a pattern for.

        Most schemas that list properties would allow others, and mean none.
        """
        if any(not others.schema.is_false for others in self.others):
            return True
        return not self.lists_names or (not self.patterned and self.least > len(self.listed()))

    def member(self, name: str) -> Terms:
        own = (terms for listed, terms in self.properties if listed == name)
        patterned = (schema.terms() for pattern, schema in self.patterned if name in pattern.possible)
        others = (
            schema.terms()
            for names, patterns, schema in self.others
            if name not in names and not any(name in pattern.sure for pattern in patterns)
        )
        return both(*own, *patterned, *others)

    def requiring(self, *names: str) -> "Shape":
        return self._replace(required=tuple(dict.fromkeys(self.required + names)))

    def allows(self, value: Json) -> bool:
        """Whether a scalar of this kind passes."""
        return (self.values is None or value in self.values) and self._passes(value)

    def tidied(self) -> "Shape | None":
        """Without the values that other fields rule out. `None` if it is plain that nothing is left."""
        if self.values is not None:
            values = tuple(filter(self._passes, self.values))
            return Shape(self.kind, self.mentioned, values, whole=self.whole) if values else None
        least, most = integer_bounds(self.low, self.high) if self.whole else (0, 0)
        if self.low > self.high or least > most or max(self.least, len(self.required)) > self.most:
            return None
        return self if self.absent.isdisjoint(self.required) else None

    def _passes(self, value: Json) -> bool:
        if self.kind == "number":
            return (
                self.low <= (value, 0) <= self.high
                and self.whole in (None, value == int(value))
                and all(is_multiple(value, step) == {True} for step in self.steps)
                and all(is_multiple(value, gap) == {False} for gap in self.gaps)
            )
        return self.kind != "string" or (
            self.least <= len(value) <= self.most
            and all(value in language for language in self.inside)
            and not any(value in language for language in self.outside)
        )


EVERYTHING = (
    Shape("null", values=(None,)),
    Shape("boolean", values=(True, False)),
    *map(Shape, ("number", "string", "array", "object")),
)


def both(*terms: Terms) -> Terms:
    return tuple(dict.fromkeys(term for some in terms for term in some))


def kind_of(scalar: Json) -> str:
    return {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}[type(scalar)]
