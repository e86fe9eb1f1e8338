"""Runs the pushdown automaton of a table on the device, for one hypothesis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Int

from jaxgen._core.pytree import PyTree
from jaxgen.constraints._compiler import DEAD, MOST_PARTS, NO_PART, NOWHERE, RETURN, UNCOUNTED, WORD_BITS, Action, Table

_MOST_PUSHED = 4  # The most frames that one token may push.
_WORD_SHIFT = WORD_BITS.bit_length() - 1


class Frame(NamedTuple):
    """One level of the stack: a state inside a nested value, or at the top level.

    Attributes:
        allowance: How many more items the array or object may get.
        owed: The fewest tokens that it takes to finish the enclosing values.
        depth: How many recursive values are open, for `max_depth`.
    """

    state: Int[Array, "..."]
    allowance: Int[Array, "..."]
    owed: Int[Array, "..."]
    depth: Int[Array, "..."]


class Position(NamedTuple):
    """Where a hypothesis is in the automaton.

    Attributes:
        room: How many characters the string may get beyond those that it still needs.
        stack: The frames to return to, the outermost first, each as one row.
        size: How many of those rows are in use.
    """

    frame: Frame
    room: Int[Array, "..."]
    stack: Int[Array, "... frames 4"]
    size: Int[Array, "..."]


class _Trial(NamedTuple):
    """The position that trying a token leads to, as a change to the hypothesis's stack, which all tokens share.

    Attributes:
        kept: How many frames of that stack are left.
        pushed: The frames above those, the outermost first.
    """

    frame: Frame
    room: Int[Array, ""]
    kept: Int[Array, ""]
    pushed: Int[Array, "most_pushed 4"]
    num_pushed: Int[Array, ""]


class Matcher(PyTree):
    """Says which tokens may follow a position, and where a token leads from it."""

    table: Table[Array]
    max_depth: Int[Array, ""]

    @property
    def _num_groups(self) -> int:
        return self.table.bits.shape[1] * WORD_BITS

    def kind_of(self, tokens: Int[Array, "..."]) -> Int[Array, "..."]:
        """Each token's index in what `fitting` returns. Ids past the tokenizer's last lead nowhere."""
        return jnp.take(self.table.kinds, tokens, mode="fill", fill_value=NOWHERE)

    def fitting(self, position: Position, remaining: Int[Array, ""]) -> Bool[Array, " kinds"]:
        """For each kind of token, whether it and the rest of a match fit in `remaining` tokens."""
        table = self.table

        def batch_fits(batch: tuple[Array, Array]) -> Array:
            trials = jax.vmap(self._try_parts, (None, 0, None))(position, *batch)
            return self._fits(trials.frame, remaining)

        states, _ = self._step(position.frame.state, position.room, jnp.arange(self._num_groups))
        # Compounds are sorted by length, so each batch loops only over the parts that its own longest has.
        compounds = jax.lax.map(batch_fits, (table.compounds, table.most_parts))
        return jnp.concatenate([self._fits(position.frame._replace(state=states), remaining), compounds.ravel()])

    def is_complete(self, frame: Frame) -> Bool[Array, "..."]:
        return self.table.distances[frame.state] == 0

    def advance(self, position: Position, token: Int[Array, ""]) -> Position:
        table, kind = self.table, self.kind_of(token)
        alone = jnp.where(jnp.arange(MOST_PARTS) == 0, kind, NO_PART)
        compound = _at(table.compounds.reshape(-1, MOST_PARTS), kind - self._num_groups)
        parts = jnp.where(kind < self._num_groups, alone, compound)
        trial = self._try_parts(position, parts, jnp.maximum(table.most_parts[0], 1))
        above = jnp.arange(len(position.stack)) - trial.kept
        stack = jnp.where(above[:, None] < 0, position.stack, _at(trial.pushed, above))
        return Position(trial.frame, trial.room, stack, trial.kept + trial.num_pushed)

    def _fits(self, frame: Frame, remaining: Array) -> Array:
        is_near = _at(self.table.distances, frame.state) < remaining - frame.owed
        return is_near & (frame.depth + _at(self.table.depths, frame.state) <= self.max_depth)

    def _follow(self, states: Int[Array, "..."], groups: Int[Array, "..."]) -> tuple[Array, Array]:
        """The state that each edge leads to, and the optional characters that it adds. The arguments broadcast."""
        table = self.table
        word = states * table.bits.shape[1] + (groups >> _WORD_SHIFT)
        bit = jnp.uint32(1) << (groups & (WORD_BITS - 1)).astype(jnp.uint32)
        bits = jnp.take(table.bits, word, mode="clip")
        edge = jnp.take(table.offsets, word, mode="clip")
        edge += jax.lax.population_count(bits & (bit - 1)).astype(jnp.int32)
        return jnp.where(bits & bit, _at(table.targets, edge), DEAD), _at(table.wastes, edge)

    def _step(self, state: Array, room: Array, groups: Array) -> tuple[Array, Array]:
        """The state and the string's room after each group. The state is `DEAD` if the string would get too long."""
        target, waste = self._follow(state, groups)
        most = _at(self.table.rooms, target)
        room = jnp.where(most == UNCOUNTED, UNCOUNTED, jnp.minimum(room - waste, most))
        return jnp.where(room < 0, DEAD, target), room

    def _try_parts(self, position: Position, parts: Int[Array, " parts"], count: Array) -> _Trial:
        pushed = jnp.zeros((_MOST_PUSHED, len(Frame._fields)), jnp.int32)
        # XLA launches a kernel for each array that a loop carries, so packing the trial into one saves a third.
        start, unravel = ravel_pytree(_Trial(position.frame, position.room, position.size, pushed, jnp.int32(0)))

        def try_part(at: Array, trial: Array) -> Array:
            return ravel_pytree(self._try_part(unravel(trial), _at(parts, at), position.stack))[0]

        return unravel(jax.lax.fori_loop(0, count, try_part, start))

    def _try_part(self, trial: _Trial, group: Array, stack: Array) -> _Trial:
        """Follows one part of a token, and then pushes, pops or counts as the new state says."""
        frame, _, kept, pushed, num_pushed = trial
        state, room = self._step(frame.state, trial.room, jnp.maximum(group, 0))
        state, room = jnp.where(group == NO_PART, frame.state, state), jnp.where(group == NO_PART, trial.room, room)
        action = Action(*_at(self.table.actions, state))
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
