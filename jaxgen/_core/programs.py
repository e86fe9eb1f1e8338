"""The functions that jaxgen compiles, and the bound on how many compiled forms of them it keeps."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType

T = TypeVar("T")

_LEAST_COST = 40
_BUDGET = 6000
"""A program's machine code grows with the arrays that it takes, so each costs their number, and `_LEAST_COST` more.

That keeps about twenty loops of a 30-layer model, or a hundred small programs. Such a loop holds up to a thousand
memory maps, of the 65,530 that Linux allows a process.
"""


def is_tracing() -> bool:
    """Whether operations are being recorded, as inside `jit` or `scan`, even those on known values."""
    return isinstance(jax.device_put(np.int32(0)), jax.core.Tracer)


class _Kept:
    """Jitted functions that each serve one set of shapes. The least recently used are dropped."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
        self._cost, self._lock = 0, threading.Lock()

    def get(self, key: Hashable, arrays: int, make: Callable[[], Any]) -> Any:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                entry = make(), _LEAST_COST + arrays
                self._cost += entry[1]
            while self._entries and self._cost > _BUDGET:
                dropped, cost = self._entries.popitem(last=False)[1]
                dropped.clear_cache()
                self._cost -= cost
            self._entries[key] = entry
            return entry[0]


# Those that are only traced, as part of another program, must not push out those that were compiled.
_COMPILED, _TRACED = _Kept(), _Kept()


class Program(Generic[T]):
    """`jax.jit`, within the bound. Positional arguments are traced, and keyword arguments are static.

    Args:
        function: What to compile.
        donate: The place of an argument whose memory the results may take over.
    """

    def __init__(self, function: Callable[..., T], donate: int | None = None) -> None:
        self._function, self._donate = function, donate

    def __call__(self, *arguments: object, **static: Hashable) -> T:
        jitted, leaves = self._form(arguments, static)
        with _automatic_axes():
            return jitted(*leaves)

    def trace(self, *arguments: object, **static: Hashable) -> None:
        """Raises what a call would raise, and compiles nothing. That call does not trace again."""
        jitted, leaves = self._form(arguments, static)
        with _automatic_axes():
            jitted.trace(*leaves)

    def _form(self, arguments: tuple[object, ...], static: dict[str, Any]) -> tuple[Any, tuple[list[Any], ...]]:
        leaves, structures = zip(*map(jax.tree.flatten, arguments), strict=True)
        shapes = tuple((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for part in leaves for x in part)
        key: Any = self, structures, shapes, tuple(static.items())
        kept = _TRACED if is_tracing() else _COMPILED
        return kept.get(key, len(shapes), functools.partial(self._jit, structures, static)), leaves

    def _jit(self, structures: tuple[Any, ...], static: dict[str, Any]) -> Any:
        """A new function object, since JAX's caches let go of a program along with its function."""
        function = self._function

        def flat(*leaves: list[Any]) -> T:
            return function(*map(jax.tree.unflatten, structures, leaves), **static)

        flat.__name__ = flat.__qualname__ = function.__name__
        return jax.jit(flat, donate_argnums=self._donate)


@contextlib.contextmanager
def _automatic_axes() -> Iterator[None]:
    """Takes the axes of the caller's current mesh, if there is one, as automatic."""
    if not (mesh := jax.sharding.get_abstract_mesh()).explicit_axes:
        yield
        return
    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))):
        yield
