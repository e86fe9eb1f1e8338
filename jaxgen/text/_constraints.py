"""Builds the constraint that a call asks for, or finds it among the recent ones.

Building can take longer than the answer. And requests that share a table also share the program that chooses.
"""

import marshal
import math
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import cachetools

from jaxgen import transforms as tx
from jaxgen._core.memory import size_of
from jaxgen._core.vocabulary import Vocabulary, vocabulary_of
from jaxgen.text._tokens.tokenizer import Tokenizer

_ALWAYS_KEPT, _KEPT_BYTES = 8, 2**28


class _Entry(NamedTuple):
    constraint: tx.Transform
    size: int
    vocabulary: Vocabulary  # Held so that no other can take its id.


_recent: cachetools.LRUCache[Hashable, _Entry] = cachetools.LRUCache(math.inf, lambda entry: entry.size)
_lock = threading.Lock()


def constrain(tokenizer: Tokenizer, **asked: object) -> list[tx.Transform]:
    """The one constraint that is asked for, if any."""
    given = [name for name, value in asked.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"pass one of choices, regex, json_schema and grammar; got {' and '.join(given)}")
    if not given:
        return []

    from jaxgen import constraints

    build = constraints.choice if given[0] == "choices" else getattr(constraints, given[0])
    return [_built(build, tokenizer, asked[given[0]])]


def fingerprint(value: object) -> str | bytes | None:
    """Equal only for equal plain data, and `None` for anything else. A part that is shared is read once."""
    try:
        return value if isinstance(value, str) else marshal.dumps(value)  # type: ignore[arg-type]
    except ValueError:
        return None


def _built(build: Callable[..., tx.Transform], tokenizer: Tokenizer, value: object) -> tx.Transform:
    if (source := fingerprint(value)) is None:
        return build(tokenizer.wrapped, value)
    vocabulary = vocabulary_of(tokenizer.wrapped)
    key = build, id(vocabulary), source
    with _lock:
        if key in _recent:
            return _recent[key].constraint
    constraint = build(tokenizer.wrapped, value)
    entry = _Entry(constraint, size_of(constraint) + len(source), vocabulary)
    with _lock:
        entry = _recent.setdefault(key, entry)
        while len(_recent) > _ALWAYS_KEPT and _recent.currsize > _KEPT_BYTES:
            _recent.popitem()
    return entry.constraint
