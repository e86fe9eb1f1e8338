"""Builds the constraint that a call asks for, or finds it among the recent ones.

Building can take longer than the answer. And requests that share a table also share the program that chooses.
"""

import collections
import marshal
import threading
from collections.abc import Callable, Hashable

from jaxgen import transforms as tx
from jaxgen._core.memory import size_of
from jaxgen._core.vocabulary import Vocabulary, vocabulary_of
from jaxgen.text._tokens.tokenizer import Tokenizer

_ALWAYS_KEPT, _KEPT_BYTES = 8, 2**28
_recent: collections.OrderedDict[Hashable, tuple[tx.Transform, int, Vocabulary]] = collections.OrderedDict()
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
    vocabulary = vocabulary_of(tokenizer.wrapped)  # An entry holds it, so that no other can take its id.
    key = build, id(vocabulary), source
    if (entry := _recent.get(key)) is None:
        constraint = build(tokenizer.wrapped, value)
        entry = constraint, size_of(constraint) + len(source), vocabulary
    with _lock:
        entry = _recent.setdefault(key, entry)
        _recent.move_to_end(key)
        while len(_recent) > _ALWAYS_KEPT and sum(size for _, size, _ in _recent.values()) > _KEPT_BYTES:
            _recent.popitem(last=False)
    return entry[0]
