"""A batch on the device whose rows are filled and emptied one at a time."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.buckets import power_of_two
from jaxgen._core.mesh import DATA, mesh_of, place, replicated
from jaxgen._core.programs import Program
from jaxgen._core.pytree import Flattened
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding import loop as _loop
from jaxgen.decode._decoding.results import Generation
from jaxgen.decode._decoding.state import State, start
from jaxgen.decode._generate import results_of
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.request import Request
from jaxgen.decode._request.shapes import Sizes
from jaxgen.strategies._hypotheses import FinishReason
from jaxgen.transforms._context import UNLIMITED


class RollingBatch:
    """The room in its rows only grows, and by doubling, because each size is compiled."""

    def __init__(self, model: Model, plan: Plan, rows: int) -> None:
        self._model, self._flat_model, self._plan = model, Flattened.of(model), plan.for_device
        # Each row's index among the prompts, and its first state without the parts that the batch has taken over.
        self._rows: list[tuple[int, State] | None] = [None] * rows
        self._room: tuple[Sizes, int] | None = None
        self._carry: _loop.Carry | None = None

    @property
    def free(self) -> int:
        return sum(row is None for row in self._rows)

    @property
    def is_empty(self) -> bool:
        return self.free == len(self._rows)

    def admit(self, arrivals: list[tuple[int, Request]]) -> None:
        """Reads each prompt on its own, and puts it in a free row."""
        before = self._room
        for _, request in arrivals:
            self._room = self._grown(request)
        for index, request in arrivals:
            assert self._room is not None
            state = start(self._model, self._plan, request.replace(sizes=self._room[0], slots=self._room[1]))
            one = state._progress, state._memory
            if self._carry is None or self._room != before:
                empty, before = _repeat(one, rows=len(self._rows)), self._room
                self._carry = empty if self._carry is None else _place(empty, np.int32(0), self._carry)
            row = self._rows.index(None)
            self._carry = _place(self._carry, np.int32(row), one)
            self._rows[row] = index, state.replace(_progress=None, _memory=None)

    def run_until_some_finish(self) -> None:
        assert self._carry is not None
        occupied = np.array([row is not None for row in self._rows])
        self._carry = _loop.run(self._flat_model, self._plan, *self._carry, np.int32(UNLIMITED), occupied)

    def take_finished(self) -> Iterator[tuple[int, Generation]]:
        """A row is freed only as its result is yielded, so after an interruption another call gives the rest."""
        assert self._carry is not None
        progress, memory = self._carry
        for row, (held, is_active) in enumerate(zip(self._rows, np.asarray(_active(progress)), strict=True)):
            if held is None or is_active:
                continue
            index, state = held
            prompts = None if self._plan.strategy.ranks else state._prompts
            own = _take(progress, None if prompts is None else memory, np.array([row], np.int32))
            if prompts is not None:  # The cache may have grown since the prompt was read.
                state = state.replace(_prompts=prompts.replace(tokens=own[0].search.prompts.tokens))
            result = results_of(self._model, state.replace(_progress=own[0], _memory=own[1]))
            self._rows[row] = None
            yield index, result

    def _grown(self, request: Request) -> tuple[Sizes, int]:
        held, slots = self._room or (Sizes(1, 0), 0)

        def room(held: int, needed: int) -> int:
            return held if needed <= held else max(needed, min(power_of_two(needed), 2 * held))

        wanted = request.sizes
        own = None if wanted.own is None else room(held.own or 0, wanted.own)
        total = room(held.slots, wanted.slots) if own is None or wanted.own is None else wanted.slots - wanted.own + own
        sizes = dataclasses.replace(wanted, rows=1, slots=total, own=own, source=room(held.source, wanted.source))
        return sizes, room(slots, request.slots)


@Program
def _repeat(one: _loop.Carry, *, rows: int) -> _loop.Carry:
    """A batch of copies of one prompt, which have all ended."""
    progress, memory = one[0].take(zeros := jnp.zeros(rows, jnp.int32)), one[1].take(zeros)
    search = progress.search.replace(live=progress.search.live.end(True, FinishReason.ERROR))
    return place(mesh_of(one), progress.replace(search=search), DATA), memory


def _place_rows(carry: _loop.Carry, row: Array, other: _loop.Carry) -> _loop.Carry:
    return place(mesh_of(carry), carry[0].place(row, other[0]), DATA), carry[1].place(row, other[1])


_place = Program(_place_rows, donate=0)


@Program
def _active(progress: _loop.Progress) -> Array:
    return replicated(progress.search.active)


@Program
def _take(progress: _loop.Progress, memory: _loop.Memory | None, rows: Array) -> tuple[_loop.Progress, Any]:
    return progress.take(rows), None if memory is None else memory.take(rows)
