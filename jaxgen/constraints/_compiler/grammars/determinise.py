"""Turns a grammar into an automaton, by the subset construction: a state is the set of all parses of the text so far.

A nested value is either inlined or called, as a function is. Inlined, it gets its own copy of the states. Called, it
shares them with every other place where it occurs, and the stack keeps what comes after it. Only inlining gives the
exact number of tokens that finish a text, so calls are kept for recursion, counting, and repeats in a large schema.
"""

import collections
import dataclasses
import math
import sys
from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeGuard

from jaxgen.constraints._compiler.automata.characters import Characters, single, split
from jaxgen.constraints._compiler.automata.pushdown import RETURN, Automaton, Push
from jaxgen.constraints._compiler.grammars.symbols import UNOPENED, Container, Mark, Rule, String, Symbol, Text
from jaxgen.constraints._compiler.limits import check_time, reserve

_SMALL = 4_096  # Up to about this many states, values are inlined.
_STATES_PER_VALUE = 20
_LONGEST_IN_STATES = 255  # The most characters of a string that states count, where the device cannot.
_DEEPEST_AMBIGUITY = 2  # The levels of recursion through which alternatives that look alike are all followed.
_MOST_COUNTED = 2**30
_THREAD_BYTES = 400  # Including its symbol and its entries in the caches.


@dataclasses.dataclass(frozen=True, eq=False)
class _Thread:
    """One possible parse of the rest of the text: a symbol, and all that follows it up to the return or the end.

    Attributes:
        depth: How many inlined recursive containers it is in.
        age: Orders threads, so that every build of a schema makes the same choices.
    """

    symbol: Symbol
    rest: "_Thread"
    depth: int
    age: int


_Threads: TypeAlias = frozenset[_Thread]
_Value: TypeAlias = Container | String


def build_pushdown(start: Symbol) -> Automaton:
    return _Builder(start).automaton


class _Builder:
    def __init__(self, start: Symbol) -> None:
        self.automaton = Automaton()
        self._threads: dict[tuple[Symbol, _Thread | None], _Thread] = {}
        self._waiting: dict[_Thread, _Threads] = {}
        self._opened: dict[_Threads, int] = {}
        self._inlined: set[_Value] = set()
        self._foreseen = 0  # An estimate of the states that the inlined values will add.
        self._return = self._last(Mark.RETURN)
        self._states: dict[_Threads, int] = {frozenset({self._return}): RETURN}
        self._queue: list[_Threads] = []

        first = self._state([self._push([start], self._last(Mark.END))])
        for threads in self._queue:
            check_time()
            self._connect(threads)
        self.automaton.start_at(first)

    def _last(self, mark: Mark) -> _Thread:
        return _Thread(mark, None, 0, -1)  # type: ignore[arg-type]

    def _push(self, symbols: Sequence[Symbol], rest: _Thread) -> _Thread:
        for symbol in reversed(symbols):
            if (thread := self._threads.get((symbol, rest))) is None:
                reserve(_THREAD_BYTES)
                thread = _Thread(symbol, rest, rest.depth + (symbol is Mark.LEAVE), len(self._threads))
                self._threads[symbol, rest] = thread
            rest = thread
        return rest

    def _close(self, thread: _Thread) -> _Threads:
        """The epsilon closure of a thread, keeping only the threads that wait for a character or stand at a mark."""
        if (waiting := self._waiting.get(thread)) is None:
            symbol, rest = thread.symbol, thread.rest
            if isinstance(symbol, Rule):
                here, onward = False, [self._push(symbols, rest) for symbols in symbol.function(*symbol.arguments)]
            elif isinstance(symbol, Text):
                here, onward = bool(symbol.language.rows[symbol.state]), [rest] * symbol.language.final[symbol.state]
            elif isinstance(symbol, String):
                here, onward = bool(symbol.language) and symbol.language.shortest[0] <= symbol.longest, []
            else:
                here, onward = symbol is not Mark.LEAVE, [rest] * (symbol in (Mark.LEAVE, Mark.COUNT))
            waiting = self._waiting[thread] = frozenset([thread] * here).union(*map(self._close, onward))
            reserve(sys.getsizeof(waiting))
        return waiting

    def _state(self, threads: Iterable[_Thread]) -> int:
        waiting = frozenset[_Thread]().union(*map(self._close, threads))
        if (state := self._states.get(waiting)) is None:
            reserve(sys.getsizeof(waiting))
            symbols = [thread.symbol for thread in waiting]
            counted = [one for one in symbols if _is_open(one) and one.longest < math.inf]
            room = max((one.longest - one.language.shortest[one.state] for one in counted), default=math.inf)
            state = self._states[waiting] = self.automaton.add(room)
            self._queue.append(waiting)
            if counted:
                self.automaton.between_characters.add(state)
            if Mark.END in symbols:
                self.automaton.final.add(state)
            if Mark.COUNT in symbols:
                self.automaton.counting.add(state)
        return state

    def _connect(self, waiting: _Threads) -> None:
        edges: list[tuple[Characters, _Thread]] = []
        opening: dict[str, list[_Thread]] = {}
        closing, is_quoted = [], False
        for thread in sorted(waiting, key=lambda thread: thread.age):
            check_time()
            symbol = thread.symbol
            if isinstance(symbol, Text):
                language = symbol.language
                edges += [
                    (among, self._push([Text(language, to)], thread.rest)) for among, to in language.rows[symbol.state]
                ]
            elif _is_open(symbol):
                language, longest, is_name, at, left = symbol
                is_quoted = True
                closing += [thread.rest] * language.final[at]
                edges += [
                    (among, self._push([String(language, longest, is_name, to, left - 1)], thread.rest))
                    for among, to in language.rows[at]
                    if left == math.inf or language.shortest[to] < left
                ]
            elif isinstance(symbol, String | Container):
                opening.setdefault('"' if isinstance(symbol, String) else symbol.bracket, []).append(thread)
        state = self._states[waiting]
        self.automaton.connect(state, [(among, self._state(threads)) for among, threads in split(edges)], is_quoted)
        marks = [(single(bracket), self._open(threads)) for bracket, threads in opening.items()]
        self.automaton.connect(state, [(single('"'), self._state(closing))] if closing else marks)

    def _open(self, threads: list[_Thread]) -> int:
        """The state after the bracket or the quote that all these threads wait for."""
        if (key := frozenset(threads)) not in self._opened:
            follows: dict[_Value, set[_Thread]] = {}
            for thread in threads:
                assert isinstance(thread.symbol, String | Container)
                follows.setdefault(thread.symbol, set()).add(thread.rest)
            # A return cannot say which value was read, so a call needs all of them to have the same continuation.
            is_ambiguous = len(set(map(frozenset, follows.values()))) > 1
            if not is_ambiguous and self._is_worth_a_call(list(follows)):
                self._opened[key] = self._call(follows)
            elif any(map(_is_recursive, follows)) and min(thread.depth for thread in threads) >= _DEEPEST_AMBIGUITY:
                # Recursive alternatives may stay alike for ever. From here on, only some are written.
                served = collections.Counter(rest for rests in follows.values() for rest in rests)
                kept = max(threads, key=lambda thread: served[thread.rest]).rest
                self._opened[key] = self._call({one: rests for one, rests in follows.items() if kept in rests})
            else:
                self._inlined.update(follows)
                self._foreseen += _STATES_PER_VALUE * any(map(_is_long, follows))
                bodies = _bodies(list(follows))
                inside = ([bodies[one.symbol], *[Mark.LEAVE] * _is_recursive(one.symbol)] for one in threads)
                self._opened[key] = self._state(map(self._push, inside, [thread.rest for thread in threads]))
        return self._opened[key]

    def _is_worth_a_call(self, values: list[_Value]) -> bool:
        if any(map(_is_recursive, values)) or _counted_body(values):
            return True
        is_large = len(self.automaton) + self._foreseen > _SMALL
        return is_large and any(map(_is_long, values)) and self._inlined.issuperset(values)

    def _call(self, follows: dict[_Value, set[_Thread]]) -> int:
        values = list(follows)
        counted = _counted_body(values)
        bodies = [counted[0]] if counted else _bodies(values).values()
        entry = self._state(self._push([body], self._return) for body in bodies)
        resume = self._state(set.intersection(*follows.values()))
        state = self.automaton.add()
        self.automaton.calls[state] = Push(entry, resume, any(map(_is_recursive, values)), counted[1] if counted else 0)
        return state


def _is_open(symbol: Symbol) -> TypeGuard[String]:
    return isinstance(symbol, String) and symbol.state != UNOPENED


def _is_long(value: _Value) -> bool:
    return isinstance(value, Container) or not value.is_name


def _is_recursive(value: Symbol) -> bool:
    return isinstance(value, Container) and value.is_recursive


def _counted_body(values: list[_Value]) -> tuple[Symbol, int] | None:
    match values:
        case [Container(counted_body=body, allowance=allowance)] if body is not None:
            return body, min(allowance, _MOST_COUNTED)
    return None


def _bodies(values: list[_Value]) -> dict[Symbol, Symbol]:
    """What follows each value's opening bracket or quote.

    The device has one counter for characters. It serves the largest `maxLength`, and states count to any smaller one.
    """
    # A constant is no longer than its number of states, so that number serves as its maximum length.
    strings = (value for value in values if isinstance(value, String))
    longest = max((len(one.language.rows) if one.is_name else one.longest for one in strings), default=0)
    bodies: dict[Symbol, Symbol] = {}
    for value in values:
        if isinstance(value, Container):
            bodies[value] = value.body
        elif value.longest == math.inf:
            bodies[value] = value._replace(state=0)
        elif value.longest == longest:
            bodies[value] = value._replace(state=0, longest=min(longest, _MOST_COUNTED))
        else:
            left = min(value.longest, max(_LONGEST_IN_STATES, value.language.shortest[0]))
            bodies[value] = value._replace(state=0, longest=math.inf, left=left)
    return bodies
