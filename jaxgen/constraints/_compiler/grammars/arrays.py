"""The grammar of an array."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxgen.constraints._compiler.grammars.symbols import (
    CLOSE_ARRAY,
    EMPTY_ARRAY,
    MOST_IN_STATES,
    MOST_WRITTEN_OUT,
    SPACE,
    Container,
    Productions,
    Rule,
    Symbol,
    Values,
    comma,
)
from jaxgen.constraints._compiler.limits import check_time, reserve
from jaxgen.constraints._compiler.patterns.ranges import integer_bounds
from jaxgen.constraints._compiler.schemas.document import Terms
from jaxgen.constraints._compiler.schemas.shape import Shape, both

_MOST_DISTINCT = 300  # The most values that the items of an array with `uniqueItems` may be drawn from.
_MOST_SUBSETS = 200


class _Progress(NamedTuple):
    """How far an array has been written. A count stops where a higher one would change nothing, to keep states few."""

    is_counted: bool  # Whether the device counts the items.
    written: int
    matches: tuple[int, ...]  # How many items have matched each `contains`.
    used: frozenset[int] = frozenset()  # For `uniqueItems`, the values that may not come again.


class ArrayGrammar:
    """The rules of one shape of array.

    Attributes:
        container: The array as a symbol.
        parts: The terms of its items.
    """

    def __init__(self, shape: Shape, grammar: Values) -> None:
        self._grammar = grammar
        self._pool = self._distinct_values(shape) if shape.unique_at else None
        if shape.unique_at and self._pool is None and shape.most > 1:
            cannot = f"'uniqueItems' at {shape.unique_at} can be enforced only over up to {_MOST_DISTINCT} scalars"
            if shape.least > 1:
                raise ValueError(f"{cannot}: list them in an 'enum', or remove it and check the output yourself")
            grammar.warnings.append(f"{cannot}, so at most one item is written; remove it to get more")
            shape = shape._replace(most=1)
        self._shape = shape
        self._fixed = max(shape.least, len(shape.prefix), 1)
        start = _Progress(False, 0, (0,) * len(shape.contains))
        self.container = Container("[", Rule(self._body, (start,)))
        if self._fixed + MOST_WRITTEN_OUT < shape.most < math.inf and not (shape.contains or self._pool):
            self.container.counted_body = Rule(self._body, (start._replace(is_counted=True),))
            self.container.allowance = int(shape.most) - self._fixed
        indices = range(int(min(len(shape.prefix) + 1, shape.most)))
        self.parts = [terms for index in indices for terms, _ in self._choices(index, start.matches)]

    def _distinct_values(self, shape: Shape) -> list[Shape] | None:
        """Each value that an item may have, as a shape of its own."""
        pool: dict[tuple[str, Any], Shape] = {}
        for terms in (*shape.prefix, shape.items):
            for item in self._grammar.solver.shapes(terms):
                if len(pool) > _MOST_DISTINCT:
                    return None
                check_time()
                least, most = integer_bounds(item.low, item.high)
                if item.values is None and not (item.whole and least != -math.inf and most < least + _MOST_DISTINCT):
                    return None
                for value in item.values or range(int(least), int(most) + 1):
                    pool[item.kind, value] = Shape(item.kind, values=(value,), whole=item.whole)
        return list(pool.values()) if len(pool) <= _MOST_DISTINCT else None

    def _body(self, start: _Progress) -> Productions:
        if self._may_close(start):
            yield [SPACE, EMPTY_ARRAY]
        if self._shape.most > 0:
            yield [SPACE, Rule(self._item, (start,))]

    def _after_item(self, progress: _Progress) -> Productions:
        if self._may_close(progress):
            yield [CLOSE_ARRAY]
        if progress.written < min(self._shape.most, self._fixed + MOST_IN_STATES):
            yield [*comma(progress.is_counted and progress.written == self._fixed), Rule(self._item, (progress,))]

    def _may_close(self, progress: _Progress) -> bool:
        found = all(
            count >= least for count, (_, least, _, _) in zip(progress.matches, self._shape.contains, strict=True)
        )
        return found and progress.written >= self._shape.least

    def _item(self, progress: _Progress) -> Productions:
        is_endless = progress.is_counted or self._shape.most >= (len(self._pool) if self._pool else math.inf)
        written = min(progress.written + 1, self._fixed) if is_endless else progress.written + 1
        for terms, matches in self._choices(progress.written, progress.matches):
            for symbol, used in self._unused(terms, progress.used):
                yield [symbol, Rule(self._after_item, (_Progress(progress.is_counted, written, matches, used),))]

    def _choices(self, index: int, matches: tuple[int, ...]) -> Iterator[tuple[Terms, tuple[int, ...]]]:
        """For each set of `contains` that the item may count towards, the item's terms and the counts after it."""
        options = []
        for count, (schema, least, most, holds) in zip(matches, self._shape.contains, strict=True):
            counted = [(schema.terms(holds), count + 1)] if count < (least if most == math.inf else most) else []
            options.append([*counted, (() if most == math.inf else schema.terms(not holds), count)])
        for choice in itertools.product(*options):
            reserve(256 + 16 * len(choice))
            yield both(self._shape.item(index), *(terms for terms, _ in choice)), tuple(count for _, count in choice)

    def _unused(self, terms: Terms, used: frozenset[int]) -> Iterator[tuple[Symbol, frozenset[int]]]:
        if self._pool is None:
            yield self._grammar.value(terms), used
            return
        size, shapes = len(self._pool), self._grammar.solver.shapes(terms)
        # Every subset of the values takes states. Where there would be too many, later items keep the schema's order.
        is_free = sum(math.comb(size, count) for count in range(len(used) + 2)) <= max(_MOST_SUBSETS, size + 1)
        for at, value in enumerate(self._pool):
            check_time()
            if at not in used and any(
                value.values and one.kind == value.kind and one.allows(value.values[0]) for one in shapes
            ):
                yield self._grammar.symbol(value), used | {at} if is_free else frozenset(range(max(used | {at}) + 1))
