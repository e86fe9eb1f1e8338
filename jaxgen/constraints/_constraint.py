"""The transform that follows a table."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.arguments import is_traced
from jaxgen._core.pytree import static
from jaxgen.constraints._automaton import DEAD, ENDED, START, UNCOUNTED
from jaxgen.constraints._reader import Frame, Position, Reader
from jaxgen.transforms import Context, Setup
from jaxgen.transforms._base import Logits
from jaxgen.transforms._forced import TextRule


class Constraint(TextRule):
    """Bans every token after which no match can be completed within the budget. Its state is a `Position`.

    An end id is never text: it is allowed exactly where the match is complete. It needs no room in the budget, since a
    hypothesis also ends when the budget does.
    """

    reader: Reader
    stack_size: int = static()

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        if context is None or context.state is None:
            raise ValueError(
                "a constraint has state: pass it as the transform of a run or in a chain, not from inside a function; "
                "to call it yourself, pass context.replace(state=constraint.init(context))"
            )
        reader, tokens = self.reader, jnp.arange(logits.shape[-1])
        fits = _per_hypothesis(reader.fitting, context)(context.state, context.remaining)
        # Without the barriers, XLA repeats the look-ups for every token and in every operation that reads the result.
        as_text = jnp.take(jax.lax.optimization_barrier(fits), reader.table.kind_of(tokens), axis=-1, mode="clip")
        allowed = jnp.where(_is_end(tokens, context), reader.is_complete(context.state.frame)[..., None], as_text)
        return jnp.where(jax.lax.optimization_barrier(allowed), logits, -jnp.inf)

    def init(self, context: Context) -> Position:
        def full(value: int, *shape: int) -> Array:
            return jnp.full((*context.length.shape, *shape), value, jnp.int32)

        frame = Frame(full(START), full(0), full(0), full(0))
        return Position(frame, full(UNCOUNTED), full(0, self.stack_size, len(frame)), full(0))

    def update(
        self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context
    ) -> Position:
        after = _per_hypothesis(self.reader.advance, context)(context.state, tokens)
        ended = jnp.where(self.reader.is_complete(context.state.frame), ENDED, DEAD)
        state = jnp.where(_is_end(tokens, context), ended, after.frame.state)
        return after._replace(frame=after.frame._replace(state=state))

    def check(self, setup: Setup) -> None:
        if (size := len(self.reader.table.groups)) > setup.vocab_size:
            raise ValueError(
                f"the constraint's tokenizer has text at id {size - 1}, but the model's ids are 0 to "
                f"{setup.vocab_size - 1}: build the constraint with the model's own tokenizer"
            )
        if is_traced(self):
            return
        if self.reader.table.relies_on(setup.eos_token_ids):
            raise ValueError(
                f"eos_token_id={list(setup.eos_token_ids)} holds a token that the constraint needs as text, "
                "so a match could not always be completed: choose other end ids"
            )
        least = np.asarray(self.reader.table.states.distances)[START]
        if setup.budgets is not None and (budget := np.min(setup.budgets)) < least:
            whose = f" for prompt {np.argmin(setup.budgets)}" if np.ptp(setup.budgets) else ""
            raise ValueError(
                f"the constraint's shortest match takes {least} tokens, but the budget{whose} is {budget}: "
                f"allow at least {least} new tokens (max_new_tokens, max_length)"
            )


def _is_end(tokens: Array, context: Context) -> Array:
    return (tokens[..., None] == context.eos_token_ids).any(axis=-1)


def _per_hypothesis(function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    for _ in context.length.shape:
        function = jax.vmap(function)
    return function
