"""The functions that jaxgen compiles, and the bound on how many compiled forms of them it keeps."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr, get_opaque_trace_state, jaxprs_in_params
from jax.sharding import AxisType

from jaxgen._core import describe
from jaxgen._core.flat import Outline, flattened
from jaxgen._core.mesh import mesh_of
from jaxgen._core.platforms import compiler_options, for_these_devices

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


@dataclasses.dataclass(eq=False)
class Compilations:
    """A tally of the programs that were compiled in its `counting` blocks, and of the seconds that took."""

    count: int = 0
    seconds: float = 0.0

    @contextlib.contextmanager
    def counting(self, *, keeps: bool = False) -> Iterator[None]:
        """With `keeps`, the programs that the block uses are exempt from the bound for as long as this tally exists."""
        token = _TALLY.set((self, keeps))
        try:
            yield
        finally:
            _TALLY.reset(token)


_TALLY: contextvars.ContextVar[tuple[Compilations | None, bool]] = contextvars.ContextVar(
    "tally", default=(None, False)
)
_COMPILER = ThreadPoolExecutor(1, "jaxgen-compiler")
_LOG = logging.getLogger("jaxgen")

WATCHERS: set[Callable[[bool], None]] = set()
"""Each is told when a caller begins to wait for a compilation, and when that is over."""


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    for watcher in (watchers := list(WATCHERS)):
        watcher(True)
    try:
        yield
    finally:
        for watcher in watchers:
            watcher(False)


def wait_for_compilations() -> None:
    """Returns once the programs that are being compiled in the background are ready."""
    _COMPILER.submit(int).result()


@dataclasses.dataclass(eq=False)
class _Form:
    """A jitted function that serves one set of shapes."""

    key: tuple[Any, ...]  # The program, its arguments' outlines, and its static arguments.
    jitted: Any  # For any platform, and inside any transformation.
    tuned: Any = None  # For this process's devices. It may have compiler options, which no transformation takes.
    signature: describe.Signature = dataclasses.field(default_factory=dict)
    cost: int = _LEAST_COST
    seconds: float = 0.0  # Spent on it so far.
    is_compiled: bool = False
    is_queued: bool = False  # For the compiler's thread.
    shapes: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # Of its results, by mesh.
    keepers: weakref.WeakSet[Compilations] = dataclasses.field(default_factory=weakref.WeakSet)

    def compile(self, tally: Compilations | None, work: Callable[[], T]) -> T:
        """Does work that compiles it."""
        start = time.perf_counter()
        result = work()
        self.is_compiled, seconds = True, self.seconds + time.perf_counter() - start
        if tally is not None:
            tally.count += 1
            tally.seconds += seconds
        if _LOG.isEnabledFor(logging.INFO):
            self._log(seconds)
        return result

    def forget(self) -> None:
        for jitted in (self.jitted, self.tuned):
            if jitted is not None:
                jitted.clear_cache()

    def _log(self, seconds: float) -> None:
        name = self.jitted.__name__.strip("_")
        _LOG.info("Compiled %s in %.2f s, for %s", name, seconds, describe.sizes(self.signature))
        if _LOG.isEnabledFor(logging.DEBUG):
            others = (form for form in _COMPILED.of(self.key[0]) if form is not self)
            if nearest := min((describe.differences(self.signature, x.signature) for x in others), key=len, default=[]):
                _LOG.debug("Against the nearest %s that was kept, %s", name, "; ".join(nearest))


class _Kept:
    """The forms of all programs. The least recently used are dropped."""

    def __init__(self) -> None:
        self._forms: collections.OrderedDict[Hashable, _Form] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Form | None:
        with self._lock:
            if (form := self._forms.get(key)) is not None:
                self._forms.move_to_end(form.key)  # The very key, which is found without a comparison.
            return form

    def of(self, program: object) -> list[_Form]:
        """The most recently used first."""
        with self._lock:
            return [form for form in reversed(self._forms.values()) if form.key[0] is program]

    def add(self, new: _Form) -> None:
        with self._lock:
            forms = [form for form in self._forms.values() if not form.keepers]
            excess = new.cost + sum(form.cost for form in forms) - _budget()
            for form in forms:
                if excess <= 0:
                    break
                del self._forms[form.key]
                form.forget()
                excess -= form.cost
            self._forms[new.key] = new


# Functions that are only traced, as part of another program, must not push out those that were compiled.
_COMPILED, _TRACED = _Kept(), _Kept()


class Program(Generic[T]):
    """`jax.jit`, within the bound. Positional arguments are traced, and keyword arguments are static.

    Args:
        function: What to compile.
        donate: The index of an argument whose memory the results may take over.
        is_hot: Whether its speed matters more than the time to compile it, however small it is.
    """

    def __init__(self, function: Callable[..., T], donate: int | None = None, *, is_hot: bool = False) -> None:
        self._function, self._donate, self._is_hot = function, donate, is_hot

    def __call__(self, *arguments: object, **static: Hashable) -> T:
        with _automatic_axes():
            form, leaves = self._form(arguments, static)
            jitted = form.jitted if is_transformed() else form.tuned
            if form.is_compiled or is_tracing():
                return jitted(*leaves)
            with _watched():
                return form.compile(_TALLY.get()[0], lambda: jitted(*leaves))

    def trace(self, *arguments: object, **static: Hashable) -> T:
        """The shapes of the results. It raises what a call would raise, and compiles nothing."""
        with _automatic_axes():
            form, leaves = self._form(arguments, static)
            if is_transformed():
                return form.jitted.eval_shape(*leaves)
            if (mesh := mesh_of([own[:1] for own in leaves])) not in form.shapes:
                form.shapes[mesh] = form.tuned.eval_shape(*leaves)
            return form.shapes[mesh]

    def is_compiled(self, *arguments: object, **static: Hashable) -> bool:
        form = _COMPILED.get((self, tuple(flattened(each).outline for each in arguments), tuple(static.items())))
        return form is not None and form.is_compiled

    def compile_in_thread(self, *arguments: object, **static: Hashable) -> None:
        """Starts to compile it for these arguments, unless that has been done."""
        with _automatic_axes():
            form, leaves = self._form(arguments, static)
            if not (form.is_compiled or form.is_queued):
                form.is_queued = True
                _COMPILER.submit(form.compile, _TALLY.get()[0], form.tuned.lower(*leaves).compile)

    def _form(self, arguments: tuple[object, ...], static: dict[str, Any]) -> tuple[_Form, list[list[Any]]]:
        flats = [flattened(argument) for argument in arguments]
        leaves, outlines = [flat.leaves for flat in flats], tuple([flat.outline for flat in flats])
        key = self, outlines, tuple(static.items())
        if (form := _COMPILED.get(key)) is None and not is_tracing():
            start, form = time.perf_counter(), _Form(key, self._jit(outlines, static)())
            jit = self._jit(outlines, static, for_these_devices)
            with _watched():
                operations = _operations((form.jitted if is_transformed() else jit()).trace(*leaves).jaxpr.jaxpr, {})
            form.tuned = jit(compiler_options={} if self._is_hot else compiler_options(operations))
            form.cost += operations
            form.signature = describe.signature_of(self._function, outlines, leaves, static)
            form.seconds = time.perf_counter() - start
            _COMPILED.add(form)
        if form is None and (form := _TRACED.get(key)) is None:
            _TRACED.add(form := _Form(key, self._jit(outlines, static)()))
        tally, keeps = _TALLY.get()
        if tally is not None and keeps:
            form.keepers.add(tally)
        return form, leaves

    def _jit(
        self, outlines: tuple[Outline, ...], static: dict[str, Any], context: Callable[[], Any] = contextlib.nullcontext
    ) -> Callable[..., Any]:
        """`jax.jit` for a new function object, since JAX's caches let go of a program along with its function."""
        function = self._function

        def flat(*leaves: list[Any]) -> T:
            with context():
                return function(*map(Outline.unflatten, outlines, leaves), **static)

        flat.__name__ = flat.__qualname__ = function.__name__
        # JAX drops the weights that a program does not read. With them would go the mesh, so that a new cache would
        # be made on one device, and a later call with another mesh would be taken for this one.
        return functools.partial(jax.jit, flat, donate_argnums=self._donate, keep_unused=jax.device_count() > 1)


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
