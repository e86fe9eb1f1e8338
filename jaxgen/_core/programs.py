"""The functions that jaxgen compiles, and the bound on how many compiled forms of them it keeps."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr, get_opaque_trace_state, jaxprs_in_params
from jax.sharding import AxisType

from jaxgen._core.snapshot import flattened

T = TypeVar("T")

_LEAST_COST = 1000
_BUDGET = 300_000
"""A program's machine code grows with the operations in its trace, so it costs their number, and `_LEAST_COST` more.

The default keeps about twenty passes of a 30-layer model, or a few hundred small programs. Such a pass holds up to a
thousand memory maps, of the 65,530 that Linux allows a process.
"""


def is_tracing() -> bool:
    """Whether operations are being recorded, as inside `jit` or `scan`, even those on known values."""
    return isinstance(jax.device_put(np.int32(0)), jax.core.Tracer)


_UNTRANSFORMED = get_opaque_trace_state()


def is_transformed() -> bool:
    """Whether the caller is inside any transformation. Unlike `is_tracing`, that includes `grad` and `vmap`."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def _budget() -> int:
    if not (text := os.environ.get("JAXGEN_PROGRAM_BUDGET") or str(_BUDGET)).isdecimal():
        raise ValueError(f"JAXGEN_PROGRAM_BUDGET must be a whole number of operations, such as {_BUDGET}; got {text!r}")
    return int(text)


class _Kept:
    """Jitted functions that each serve one set of shapes. The least recently used are dropped."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, tuple[Any, int, Hashable]] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(entry[2])  # The very key, which is found without a comparison.
            return entry[0]

    def add(self, key: Hashable, jitted: Any, cost: int) -> None:
        with self._lock:
            excess = cost + sum(kept for _, kept, _ in self._entries.values()) - _budget()
            while self._entries and excess > 0:
                dropped, freed, _ = self._entries.popitem(last=False)[1]
                dropped.clear_cache()
                excess -= freed
            self._entries[key] = jitted, cost, key


# Functions that are only traced, as part of another program, must not push out those that were compiled.
_COMPILED, _TRACED = _Kept(), _Kept()


class Program(Generic[T]):
    """`jax.jit`, within the bound. Positional arguments are traced, and keyword arguments are static.

    Args:
        function: What to compile.
        donate: The index of an argument whose memory the results may take over.
    """

    def __init__(self, function: Callable[..., T], donate: int | None = None) -> None:
        self._function, self._donate = function, donate

    def __call__(self, *arguments: object, **static: Hashable) -> T:
        with _automatic_axes():
            jitted, leaves = self._form(arguments, static)
            return jitted(*leaves)

    def trace(self, *arguments: object, **static: Hashable) -> T:
        """The shapes of the results. It raises what a call would raise, and compiles nothing."""
        with _automatic_axes():
            jitted, leaves = self._form(arguments, static)
            return jitted.eval_shape(*leaves)

    def _form(self, arguments: tuple[object, ...], static: dict[str, Any]) -> tuple[Any, tuple[list[Any], ...]]:
        leaves, structures, signatures = zip(*map(flattened, arguments), strict=True)
        key = self, signatures, tuple(static.items())
        if (jitted := _COMPILED.get(key)) is not None:
            return jitted, leaves
        if not is_tracing():
            jitted = self._jit(structures, static)
            _COMPILED.add(key, jitted, _LEAST_COST + _operations(jitted.trace(*leaves).jaxpr.jaxpr, {}))
        elif (jitted := _TRACED.get(key)) is None:
            _TRACED.add(key, jitted := self._jit(structures, static), _LEAST_COST)
        return jitted, leaves

    def _jit(self, structures: tuple[Any, ...], static: dict[str, Any]) -> Any:
        """A new function object, since JAX's caches let go of a program along with its function."""
        function = self._function

        def flat(*leaves: list[Any]) -> T:
            return function(*map(jax.tree.unflatten, structures, leaves), **static)

        flat.__name__ = flat.__qualname__ = function.__name__
        return jax.jit(flat, donate_argnums=self._donate)


def _operations(jaxpr: Jaxpr, counted: dict[int, int]) -> int:
    """How many operations a trace has once its calls are inlined. `counted` holds the parts seen so far."""
    if id(jaxpr) not in counted:
        inner = (part for equation in jaxpr.eqns for part in jaxprs_in_params(equation.params))
        counted[id(jaxpr)] = len(jaxpr.eqns) + sum(_operations(part, counted) for part in inner)
    return counted[id(jaxpr)]


def _automatic_axes() -> contextlib.AbstractContextManager[object]:
    """Takes the axes of the caller's current mesh, if there is one, as automatic."""
    if not (mesh := jax.sharding.get_abstract_mesh()).explicit_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto)))
