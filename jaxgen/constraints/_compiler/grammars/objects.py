"""The grammar of an object: the listed properties in the schema's order, and then any others."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxgen.constraints._compiler.automata.characters import ALL, among
from jaxgen.constraints._compiler.automata.language import ANY_TEXT, NO_TEXT, Language, explore, of_length, one_of
from jaxgen.constraints._compiler.grammars.symbols import (
    CLOSE_OBJECT,
    COLON,
    EMPTY_OBJECT,
    MOST_IN_STATES,
    MOST_WRITTEN_OUT,
    SPACE,
    Container,
    Productions,
    Rule,
    String,
    Symbol,
    Values,
    comma,
)
from jaxgen.constraints._compiler.limits import MAX_PATTERN_STATES, cached, check_time, too_large
from jaxgen.constraints._compiler.patterns.ecma import SchemaPattern
from jaxgen.constraints._compiler.schemas.document import Terms
from jaxgen.constraints._compiler.schemas.shape import Shape, both

_LONGEST_NAME = 255
_BUCKETS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class _Members:
    """A listed property and all that follow it. Alternatives that end alike share these, and so share states."""

    name: Symbol
    value: Symbol
    is_required: bool
    rest: "_Members | None"
    has_required: bool


class _Progress(NamedTuple):
    """How far an object has been written, as far as that matters for the rest of it."""

    members: _Members | None
    others: tuple[tuple[Language, Symbol], ...]  # The names and the values of the properties that are not listed.
    key: Callable[[Language], Symbol]  # How those names are written.
    missing: int  # How many more properties `minProperties` needs.
    room: float  # How many more `maxProperties` allows.
    free: float = math.inf  # How many more may come before the device has to count.
    buckets: frozenset[int] = frozenset()  # The checksums of the unlisted names so far.


class ObjectGrammars:
    """Builds the symbols of a schema's objects."""

    def __init__(self, grammar: Values) -> None:
        self._grammar = grammar
        self._members = functools.cache(_Members)
        self._unlisted = functools.cache(self._unlisted_members)

    def build(self, shape: Shape) -> tuple[Container, list[Terms]]:
        """The object as a symbol, and the terms of its properties."""
        grammar, names = self._grammar, self._grammar.listed(shape)
        allowed = grammar.solver.shapes(shape.names)
        listed = {name: shape.member(name) for name in names}
        members = None
        for name, terms in reversed(listed.items()):
            check_time()
            is_required = name in shape.required
            is_allowed = any(one.kind == "string" and one.allows(name) for one in allowed)
            if is_required or (is_allowed and grammar.solver.shapes(terms)):
                key = grammar.name(name) if is_allowed else String(NO_TEXT)
                has_required = is_required or bool(members and members.has_required)
                members = self._members(key, grammar.value(terms), is_required, members, has_required)

        rules = Shape("object", patterned=shape.patterned, others=shape.others, names=shape.names)
        unlisted = self._unlisted(rules, shape.absent | {*names}, shape.writes_unlisted)
        others = tuple((language, grammar.value(terms)) for language, terms in unlisted)
        fixed = max(len(names) + shape.least, 1)
        is_bounded = shape.most < (math.inf if others else len(names))
        start = _Progress(
            members,
            others,
            grammar.names,
            shape.least,
            min(shape.most, fixed + MOST_IN_STATES) if is_bounded else math.inf,
        )
        container = Container("{", Rule(_body, (start,)))
        if is_bounded and shape.most > fixed + MOST_WRITTEN_OUT and shape.least <= 1:
            # Assume that every listed property is written, so that states need not count them.
            container.counted_body = Rule(_body, (start._replace(room=math.inf, free=1),))
            container.allowance = int(shape.most) - len(names) - 1
        return container, [*listed.values(), *(terms for _, terms in unlisted)]

    def _unlisted_members(self, shape: Shape, taken: frozenset[str], is_open: bool) -> list[tuple[Language, Terms]]:
        """Splits the other names by the patterns that they match."""
        if not is_open and not shape.patterned:
            return []
        patterns = [pattern for pattern, _ in shape.patterned] + [p for one in shape.others for p in one.patterns]
        regions: list[tuple[Language, frozenset[SchemaPattern]]]
        regions = [(self._names(shape.names) - one_of(taken), frozenset())]
        for pattern in dict.fromkeys(patterns):
            halves = (
                ((names & pattern.sure, hit | {pattern}), (names - pattern.possible, hit)) for names, hit in regions
            )
            regions = [region for pair in halves for region in pair if region[0]]
        members = []
        for names, matched in regions:
            terms = both(
                *(schema.terms() for pattern, schema in shape.patterned if pattern in matched),
                *(others.schema.terms() for others in shape.others if matched.isdisjoint(others.patterns)),
            )
            if (matched or is_open) and self._grammar.solver.shapes(terms):
                members.append((names, terms))
        return members

    def _names(self, terms: Terms) -> Language:
        names = NO_TEXT if terms else ANY_TEXT
        for shape in self._grammar.solver.shapes(terms) if terms else []:
            if shape.kind == "string":
                most = min(shape.most, max(_LONGEST_NAME, shape.least)) if shape.most < math.inf else math.inf
                names |= self._grammar.strings(shape) & of_length(0, most)
        return names


def _body(start: _Progress) -> Productions:
    if _may_close(start):
        yield [SPACE, EMPTY_OBJECT]
    yield [SPACE, Rule(_member, (start,))]


def _after_member(progress: _Progress) -> Productions:
    if _may_close(progress):
        yield [CLOSE_OBJECT]
    # The device counts at the comma, before the name is known, so it starts only when no listed property can follow.
    yield [*comma(progress.free == 0), Rule(_member, (progress,))]


def _may_close(progress: _Progress) -> bool:
    return not progress.missing and not (progress.members and progress.members.has_required)


def _member(progress: _Progress) -> Productions:
    if progress.room == 0:
        return
    after = progress._replace(missing=max(progress.missing - 1, 0), room=progress.room - 1)
    members = progress.members
    while members is not None:
        yield [members.name, COLON, members.value, Rule(_after_member, (after._replace(members=members.rest),))]
        if members.is_required:
            return
        members = members.rest
    after = after._replace(members=None, free=max(progress.free - 1, 0), buckets=frozenset())
    for names, value in progress.others:
        for some, counted in _by_bucket(names, progress, after):
            yield [progress.key(some), COLON, value, Rule(_after_member, (counted,))]


def _by_bucket(names: Language, before: _Progress, after: _Progress) -> Iterator[tuple[Language, _Progress]]:
    """An unlisted name may repeat, so it counts towards `minProperties` only if its checksum (bucket) is new."""
    seen = before.buckets
    if not before.missing or (before.missing == 1 and not seen):
        yield names, after
        return
    needed = before.missing + len(seen)
    if (count := max(_BUCKETS, needed)) > MAX_PATTERN_STATES:
        raise too_large(f"counting to a 'minProperties' of {needed:,} takes more than {MAX_PATTERN_STATES:,} states")
    for bucket in range(count):
        # Every subset of the buckets takes states, so many names must fill them in order.
        is_new = bucket not in seen if needed <= 3 else bucket == len(seen)
        counted = after._replace(buckets=seen | {bucket}) if after.missing else after
        yield (
            _in_bucket(names, bucket, count),
            counted if is_new else after._replace(missing=before.missing, buckets=seen),
        )


@cached(256)
def _in_bucket(names: Language, bucket: int, count: int) -> Language:
    """A name's bucket is the sum of its ASCII letters' and digits' codes, modulo `count`."""
    codes = [code for code in range(128) if chr(code).isalnum()]
    adding = [among("".join(chr(code) for code in codes if code % count == step)) for step in range(1, count)]
    adding.insert(0, functools.reduce(frozenset.__xor__, adding, ALL))
    return names & explore(
        0, lambda at: (at == bucket, [(a, (at + step) % count) for step, a in enumerate(adding) if a])
    )
