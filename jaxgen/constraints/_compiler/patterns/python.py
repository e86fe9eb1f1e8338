"""The language of a regular expression in Python's syntax.

The pattern is parsed by `re`'s private parser, since nothing else knows that syntax in full; a test fails if its trees
change. The tree becomes a nondeterministic automaton (NFA), and the subset construction makes that deterministic.
"""

import itertools
import re
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple, TypeAlias

from jaxgen._core.vocabulary import Vocabulary
from jaxgen.constraints._compiler.automata.characters import (
    ALL,
    Characters,
    between,
    common,
    runs,
    scan,
    single,
    split,
    union,
)
from jaxgen.constraints._compiler.automata.language import Language, explore
from jaxgen.constraints._compiler.limits import (
    MAX_PATTERN_CHARACTERS,
    MAX_PATTERN_STATES,
    cached,
    check_time,
    reserve,
    too_large,
)

Tree: TypeAlias = Any
"""What `re`'s parser returns: a sequence of (kind, value)."""

_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_UNSUPPORTED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": r"a word boundary (\b, \B) or an anchor (^, $) that is not at its start or end",
}
STARTS, ENDS = ("AT_BEGINNING", "AT_BEGINNING_STRING"), ("AT_END", "AT_END_STRING")
MATCHED = 0


class Node(NamedTuple):
    """A state of the NFA. It goes on to any of `targets`.

    Attributes:
        reads: The characters of which it must read one before it goes on, if any.
        ahead: For a lookahead or an anchor, the language that the rest of the text must be in: one for the start of
            the text, and one for any later position.
    """

    targets: list[int]
    reads: Characters | None = None
    ahead: tuple[Language, Language] | None = None


_Thread: TypeAlias = tuple[int, frozenset[tuple[Language, int]]]
"""A node, and the state of each lookahead that was passed on the way to it."""

_NO_LOOKAHEAD = frozenset[tuple[Language, int]]()
_THREAD_BYTES = 128
_TREE_BYTES = 128  # For each character of a parsed pattern.


class Nfa:
    """The NFA of one pattern, which matches as `re.fullmatch` does. Errors refer to the pattern as `name`."""

    def __init__(self, name: str, vocabulary: Vocabulary | None = None) -> None:
        self.name, self._vocabulary = name, vocabulary
        self.nodes = [Node([])]

    def language(self, source: str) -> Language:
        tree = parse(source, self.name)
        return self.determinise(self.sequence(tree, tree.state.flags, MATCHED, True, True))

    def add(self, node: Node) -> int:
        if len(self.nodes) > 4 * MAX_PATTERN_STATES:
            raise too_large(f"with its counts written out, {self.name} has more than {MAX_PATTERN_STATES:,} states")
        self.nodes.append(node)
        return len(self.nodes) - 1

    def sequence(self, tree: Tree, flags: int, then: int, is_first: bool = False, is_last: bool = False) -> int:
        """The node that reads `tree` and goes on to `then`."""
        read = [at for at, (kind, _) in enumerate(tree) if kind.name != "AT"] or [len(tree), -1]
        for at, (kind, value) in reversed(list(enumerate(tree))):
            check_time()
            then = self.node(kind.name, value, flags, then, is_first and at <= read[0], is_last and at >= read[-1])
        return then

    def node(self, kind: str, value: Any, flags: int, then: int, is_first: bool, is_last: bool) -> int:
        match kind:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                value = tuple(value) if kind == "IN" else value
                return self.add(Node([then], self.members(kind, value, flags & (re.I | re.S | re.A))))
            case "BRANCH":
                return self.add(Node([self.sequence(branch, flags, then, is_first, is_last) for branch in value[1]]))
            case "SUBPATTERN":
                _, added, removed, body = value
                removed |= re.ASCII if added & re.UNICODE else 0
                return self.sequence(body, (flags | added) & ~removed, then, is_first, is_last)
            case "MAX_REPEAT" | "MIN_REPEAT":  # Laziness picks among matches, and changes no full match.
                return self._repeat(*value, flags=flags, then=then)
            case "AT" if (is_first and value.name in STARTS) or (is_last and value.name in ENDS):
                return then
        raise ValueError(f"{self.name} has {_UNSUPPORTED.get(kind, kind)}, which a constraint cannot enforce")

    def members(self, kind: str, value: Any, flags: int) -> Characters:
        characters = class_members(kind, value, flags)
        if self._vocabulary and not _spells_any(self._vocabulary, characters):
            what = repr(chr(value)) if kind == "LITERAL" else f"any character of {_source(kind, value)}"
            raise ValueError(f"the tokenizer cannot spell {what}, which {self.name} needs")
        return characters

    def _repeat(self, least: int, most: int, body: Tree, *, flags: int, then: int) -> int:
        if (count := least if most == _parser.MAXREPEAT else most) > MAX_PATTERN_STATES:
            raise too_large(f"counting to {count:,} takes more than {MAX_PATTERN_STATES:,} states")
        entry = then
        if most == _parser.MAXREPEAT:
            entry = self.add(Node([then]))
            self.nodes[entry].targets.append(self.sequence(body, flags, entry))
        for _ in range(count - least):
            entry = self.add(Node([then, self.sequence(body, flags, entry)]))
        for _ in range(least):
            entry = self.add(Node([self.sequence(body, flags, entry)]))
        return entry

    def determinise(self, entry: int, at_start: bool = True, match_all: int | None = None) -> Language:
        """The subset construction. Once a thread reaches `match_all`, where any text matches, the rest are dropped."""

        def settle(threads: Iterable[_Thread], at_start: bool = False) -> frozenset[_Thread]:
            settled = self._close(threads, at_start)
            if match_all is not None and (match_all, frozenset()) in settled:
                return frozenset({(match_all, frozenset()), (MATCHED, frozenset())})
            return settled

        def step(threads: frozenset[_Thread]) -> tuple[bool, Iterable[tuple[Characters, frozenset[_Thread]]]]:
            final = any(node == MATCHED and all(one.final[at] for one, at in ahead) for node, ahead in threads)
            edges = (edge for thread in threads for edge in self._edges(thread))
            return final, ((characters, settle(targets)) for characters, targets in split(edges))

        return explore(settle([(entry, frozenset())], at_start), step)

    def _close(self, threads: Iterable[_Thread], at_start: bool) -> frozenset[_Thread]:
        """The epsilon closure of the threads, keeping only those that wait for a character or for the end."""
        seen, waiting, queue = set(), [], list(threads)
        for thread in queue:
            if thread not in seen:
                seen.add(thread)
                node, ahead = self.nodes[thread[0]], thread[1]
                if node.reads is not None or thread[0] == MATCHED:
                    waiting.append(thread)
                elif node.ahead is None:
                    queue += [(target, ahead) for target in node.targets]
                elif language := node.ahead[not at_start]:
                    reserve(_THREAD_BYTES + 64 * len(ahead))  # Each subset of the lookaheads may be a thread.
                    queue.append((node.targets[0], ahead | _pending(language, 0)))
        return frozenset(waiting)

    def _edges(self, thread: _Thread) -> list[tuple[Characters, _Thread]]:
        node = self.nodes[thread[0]]
        edges: list[tuple[Characters, _Thread]] = [(node.reads, (node.targets[0], _NO_LOOKAHEAD))] if node.reads else []
        for language, state in thread[1]:
            check_time()
            edges = [
                (both, (target, ahead | _pending(language, to)))
                for characters, (target, ahead) in edges
                for others, to in language.rows[state]
                if (both := common(characters, others))
            ]
        return edges


def _spells_any(vocabulary: Vocabulary, characters: Characters) -> bool:
    for code in itertools.chain.from_iterable(runs(characters)):
        if vocabulary.has(chr(code)):
            return True
        check_time()
    return False


def _pending(language: Language, state: int) -> set[tuple[Language, int]]:
    is_met = language.final[state] and language.rows[state] == ((ALL, state),)
    return set() if is_met else {(language, state)}


@cached(256)
def full_matches(source: str) -> Language:
    """The language of a pattern that jaxgen itself wrote."""
    return Nfa("a pattern").language(source)


def check_length(length: int, name: str) -> None:
    if length > MAX_PATTERN_CHARACTERS:
        raise too_large(f"{name} has more than {MAX_PATTERN_CHARACTERS:,} characters", "Shorten it")


def parse(source: str, name: str) -> Tree:
    check_length(len(source), name)
    reserve(_TREE_BYTES * len(source))
    try:
        return _parser.parse(source)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise ValueError(f"{name} is not a valid regular expression: {error}") from None


@cached(1024)
def class_members(kind: str, value: Any, flags: int, meanings: tuple[Characters, ...] | None = None) -> Characters:
    r"""The characters that a class matches. `meanings` replaces what `re` takes \d, \s and \w for."""
    check_time()
    if kind == "CATEGORY" and meanings is not None:
        members = meanings[list(_CATEGORIES).index(value.name.rpartition("_")[2])]
        return members ^ ALL if "NOT" in value.name else members
    if kind == "CATEGORY" or (flags & re.IGNORECASE and (kind != "IN" or meanings is None)):
        return scan(re.compile(f"[{_source(kind, value)}]+" if kind == "RANGE" else f"{_source(kind, value)}+", flags))
    match kind:
        case "ANY":
            return ALL if flags & re.DOTALL else ALL ^ single("\n")
        case "LITERAL":
            return single(chr(value))
        case "NOT_LITERAL":
            return ALL ^ single(chr(value))
        case "RANGE":
            return between(*value)
    listed = union(class_members(one.name, item, flags, meanings) for one, item in value if one.name != "NEGATE")
    return listed ^ ALL if value[0][0].name == "NEGATE" else listed


def _source(kind: str, value: Any) -> str:
    """A class, or a member of one, back in Python's syntax."""
    match kind:
        case "LITERAL":
            return re.escape(chr(value))
        case "NOT_LITERAL":
            return f"[^{re.escape(chr(value))}]"
        case "IN":
            return "[" + "".join(_source(member.name, argument) for member, argument in value) + "]"
        case "RANGE":
            return "-".join(re.escape(chr(code)) for code in value)
        case "CATEGORY":
            escape = _CATEGORIES[value.name.rpartition("_")[2]]
            return escape.upper() if "NOT" in value.name else escape
    return {"ANY": ".", "NEGATE": "^"}[kind]
