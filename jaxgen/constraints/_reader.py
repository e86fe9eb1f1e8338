"""Follows a table on the device, for one hypothesis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Int

from jaxgen._core.pytree import PyTree
from jaxgen.constraints._automaton import DEAD, RETURN, UNCOUNTED
from jaxgen.constraints._table import MOST_PARTS, NO_PART, Action, Table

_MOST_PUSHED = 4  # By one token.


class Frame(NamedTuple):
    """A place inside one call, or outside all.

    Attributes:
        allowance: How many more counting states may be entered.
        owed: The tokens that the frames below need to finish.
        depth: How many of the calls down to here count towards the greatest depth.
    """

    state: Int[Array, "..."]
    allowance: Int[Array, "..."]
    owed: Int[Array, "..."]
    depth: Int[Array, "..."]


class Position(NamedTuple):
    """Where a hypothesis is.

    Attributes:
        room: How many characters the string may get beyond those that it still needs.
        stack: The frames to return to, the outermost first, each as one row.
        size: How many of those are real.
    """

    frame: Frame
    room: Int[Array, "..."]
    stack: Int[Array, "... frames 4"]
    size: Int[Array, "..."]


class _Trial(NamedTuple):
    """A position after some parts of a token. The hypothesis's stack is only read, so that all tokens can share it.

    Attributes:
        kept: How many frames of that stack are left.
        pushed: The frames above those, the outermost first.
    """

    frame: Frame
    room: Int[Array, ""]
    kept: Int[Array, ""]
    pushed: Int[Array, "most_pushed 4"]
    num_pushed: Int[Array, ""]


class Reader(PyTree):
    table: Table
    max_depth: Int[Array, ""]

    def fitting(self, position: Position, remaining: Int[Array, ""]) -> Bool[Array, " kinds"]:
        """For each kind of token, whether a match can be completed after it, within the budget that includes it."""
        table = self.table

        def batch_fits(batch: tuple[Array, Array]) -> Array:
            trials = jax.vmap(self._read_parts, (None, 0, None))(position, *batch)
            return self._fits(trials.frame, remaining)

        states, _ = self._read(position.frame.state, position.room, jnp.arange(table.num_groups))
        compounds = jax.lax.map(batch_fits, (table.compounds, table.most_parts))
        return jnp.concatenate([self._fits(position.frame._replace(state=states), remaining), compounds.ravel()])

    def is_complete(self, frame: Frame) -> Bool[Array, "..."]:
        return self.table.states.distances[frame.state] == 0

    def advance(self, position: Position, token: Int[Array, ""]) -> Position:
        table, kind = self.table, self.table.kind_of(token)
        alone = jnp.where(jnp.arange(MOST_PARTS) == 0, kind, NO_PART)
        compound = _at(table.compounds.reshape(-1, MOST_PARTS), kind - table.num_groups)
        parts = jnp.where(kind < table.num_groups, alone, compound)
        trial = self._read_parts(position, parts, jnp.maximum(table.most_parts[0], 1))
        above = jnp.arange(len(position.stack)) - trial.kept
        stack = jnp.where(above[:, None] < 0, position.stack, _at(trial.pushed, above))
        return Position(trial.frame, trial.room, stack, trial.kept + trial.num_pushed)

    def _fits(self, frame: Frame, remaining: Array) -> Array:
        states = self.table.states
        is_near = _at(states.distances, frame.state) < remaining - frame.owed
        return is_near & (frame.depth + _at(states.depths, frame.state) <= self.max_depth)

    def _read(self, state: Array, room: Array, groups: Array) -> tuple[Array, Array]:
        target, waste = self.table.follow(state, groups)
        most = _at(self.table.states.rooms, target)
        room = jnp.where(most == UNCOUNTED, UNCOUNTED, jnp.minimum(room - waste, most))
        return jnp.where(room < 0, DEAD, target), room

    def _read_parts(self, position: Position, parts: Int[Array, " parts"], count: Array) -> _Trial:
        pushed = jnp.zeros((_MOST_PUSHED, len(Frame._fields)), jnp.int32)
        # Carried as one array, a trial takes XLA a third fewer kernels.
        start, unravel = ravel_pytree(_Trial(position.frame, position.room, position.size, pushed, jnp.int32(0)))

        def read_part(at: Array, trial: Array) -> Array:
            return ravel_pytree(self._read_part(unravel(trial), _at(parts, at), position.stack))[0]

        return unravel(jax.lax.fori_loop(0, count, read_part, start))

    def _read_part(self, trial: _Trial, group: Array, stack: Array) -> _Trial:
        frame, _, kept, pushed, num_pushed = trial
        state, room = self._read(frame.state, trial.room, jnp.maximum(group, 0))
        state, room = jnp.where(group == NO_PART, frame.state, state), jnp.where(group == NO_PART, trial.room, room)
        action = Action(*_at(self.table.states.actions, state))
        allowance = frame.allowance - action.counts * (state != frame.state)
        calls, returns, is_own = action.entry != DEAD, state == RETURN, num_pushed > 0

        is_too_deep = (num_pushed == _MOST_PUSHED) | (frame.depth + action.depth > self.max_depth)
        is_over = (allowance < 0) | (calls & is_too_deep)
        callee = jnp.stack(
            Frame(action.entry, action.allowance, frame.owed + action.owed, frame.depth + action.deepens)
        )
        caller = jnp.where(is_own, _at(pushed, num_pushed - 1), _at(stack, kept - 1))
        same = jnp.stack(frame._replace(state=state, allowance=allowance))
        after = jnp.where(is_over, DEAD, jnp.where(calls, callee, jnp.where(returns, caller, same)))
        # The slot above the top is free, so it does no harm to fill it when there is no call.
        is_free = jnp.arange(_MOST_PUSHED)[:, None] == num_pushed
        pushed = jnp.where(is_free, jnp.stack(frame._replace(state=action.resume)), pushed)
        room = jnp.where(calls, action.room, room)
        return _Trial(Frame(*after), room, kept - (returns & ~is_own), pushed, num_pushed + calls - (returns & is_own))


def _at(array: Array, index: Array) -> Array:
    return jnp.take(array, index, axis=0, mode="clip")
