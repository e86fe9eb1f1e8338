"""A batch on the device whose rows are filled and emptied one at a time."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._buckets import bucket, power_of_two
from jaxgen._mesh import jit, replicated
from jaxgen._model import Cache, Model
from jaxgen._pytree import Flattened, place_rows
from jaxgen.decode import _loop
from jaxgen.decode._inputs import Inputs
from jaxgen.decode._plan import Plan
from jaxgen.decode._request import Request
from jaxgen.decode._results import Generation, trim
from jaxgen.decode._search import Search
from jaxgen.decode._tokens import Tokens


@dataclasses.dataclass(frozen=True)
class Job:
    """One checked prompt."""

    index: int
    request: Request
    steps: int


@dataclasses.dataclass(frozen=True)
class _Size:
    """The room in each row. It only grows, and by doubling, because each size is compiled."""

    prompt: int = 0
    source: int = 0
    slots: int = 0

    def grown(self, request: Request, capacity: int | None) -> "_Size":
        def room(held: int, needed: int) -> int:
            doubled = power_of_two(needed, 32) if needed > 1 else needed
            return max(held, needed, min(doubled, bucket(capacity or doubled)))

        prompt, source = (0 if tokens is None else tokens.ids.shape[1] for tokens in vars(request.inputs).values())
        return _Size(room(self.prompt, prompt), room(self.source, source), room(self.slots, request.slots))


class RollingBatch:
    def __init__(self, model: Model, plan: Plan, rows: int, capacity: int | None) -> None:
        self._setup, self._capacity = Flattened.of((model, plan)), capacity
        self._jobs: list[Job | None] = [None] * rows
        self._size = _Size()
        self._carry: Any = None

    @property
    def free(self) -> int:
        return sum(job is None for job in self._jobs)

    @property
    def is_empty(self) -> bool:
        return self.free == len(self._jobs)

    def admit(self, jobs: list[Job]) -> None:
        """Reads each prompt on its own, and puts it in a free row."""
        size = functools.reduce(lambda size, job: size.grown(job.request, self._capacity), jobs, self._size)
        if size != self._size:
            empty = _empty(self._setup, _blank_request(jobs[0].request, len(self._jobs), size))
            self._carry, self._size = empty if self._carry is None else _place(empty, 0, self._carry), size
        for job in jobs:
            row = next(row for row, held in enumerate(self._jobs) if held is None)
            self._carry = _place(self._carry, row, _start(self._setup, job.request.replace(slots=size.slots)))
            self._jobs[row] = job

    def run_until_some_finish(self) -> Iterator[tuple[int, Generation]]:
        occupied = np.array([job is not None for job in self._jobs])
        self._carry, active = _run(self._setup, self._carry, occupied)
        for row, (job, is_active) in enumerate(zip(self._jobs, np.asarray(active), strict=True)):
            if job is not None and not is_active:
                self._jobs[row] = None
                yield job.index, trim(_result(self._setup, self._carry.search, row), job.steps)


def _blank_request(like: Request, rows: int, size: _Size) -> Request:
    """A request whose rows have no real token, so that they end at once."""

    def blank(width: int) -> Any:
        return jax.tree.map(lambda leaf: np.zeros((rows, width), leaf.dtype), like.inputs.prompt)

    source: Tokens | None = None if like.inputs.source is None else blank(size.source)
    key = None if like.key is None else like.key[0]
    return like.replace(inputs=Inputs(blank(size.prompt), source), key=key, slots=size.slots)


@jit
def _start(setup: Flattened, request: Request) -> _loop.Carry:
    model, plan = setup.rebuild()
    return _loop.start(model, plan, request)


@jit
def _empty(setup: Flattened, request: Request) -> _loop.Carry:
    model, plan = setup.rebuild()
    return _loop.start(model, plan, request, read=False)


@functools.partial(jit, donate="carry")
def _place(carry: _loop.Carry, row: Array, other: _loop.Carry) -> _loop.Carry:
    def place(part: Any, new: Any) -> Any:
        new = jax.tree.map(lambda leaf: leaf[: len(other.shown)], new)  # On a mesh, a cache may have rows of padding.
        return part.place(row, new) if isinstance(part, Cache) else place_rows(part, row, new)

    return jax.tree.map(place, carry, other, is_leaf=lambda part: isinstance(part, Cache))


@functools.partial(jit, donate="carry")
def _run(setup: Flattened, carry: _loop.Carry, occupied: Array) -> tuple[_loop.Carry, Array]:
    advance = functools.partial(_loop.advance, *setup.rebuild())
    carry = jax.lax.while_loop(lambda carry: (carry.search.active | ~occupied).all(), advance, carry)
    return carry, replicated(carry.search.active)


@jit
def _result(setup: Flattened, search: Search, row: Array) -> Generation:
    return _loop.finish(setup.rebuild()[1], jax.tree.map(lambda leaf: jnp.take(leaf, row[None], axis=0), search))
