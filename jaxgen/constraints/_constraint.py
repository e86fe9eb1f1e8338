"""The transform that follows a table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._arguments import is_traced
from jaxgen.constraints._automaton import DEAD
from jaxgen.constraints._table import ENDED, START, Table
from jaxgen.transforms import Context, Setup
from jaxgen.transforms._base import Logits
from jaxgen.transforms._forced import TextRule


class Constraint(TextRule):
    """Bans every token after which no match can be completed within the budget. Its state is the automaton's.

    An end id is never text: it is allowed exactly where the match is complete. It needs no room in the budget, since a
    hypothesis also ends when the budget does.
    """

    table: Table

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        if context is None or context.state is None:
            raise ValueError(
                "a constraint has state: pass it as the transform of a run or in a chain, not from inside a function; "
                "to call it yourself, pass context.replace(state=constraint.init(context))"
            )
        table, states, tokens = self.table, context.state[..., None], jnp.arange(logits.shape[-1])
        needed = table.distances[table.follow(states, jnp.arange(table.num_groups))]
        # Without the barriers, XLA repeats the look-ups for every token and in every operation that reads the result.
        fits = jax.lax.optimization_barrier(needed < context.remaining[..., None])
        as_text = jnp.take(fits, table.group_of(tokens), axis=-1, mode="clip")
        allowed = jnp.where(_is_end(tokens, context), table.distances[states] == 0, as_text)
        return jnp.where(jax.lax.optimization_barrier(allowed), logits, -jnp.inf)

    def init(self, context: Context) -> Int[Array, "batch n"]:
        return jnp.full(context.length.shape, START, jnp.int32)

    def update(self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context) -> Array:
        ended = jnp.where(self.table.distances[context.state] == 0, ENDED, DEAD)
        followed = self.table.follow(context.state, self.table.group_of(tokens))
        return jnp.where(_is_end(tokens, context), ended, followed).astype(jnp.int32)

    def check(self, setup: Setup) -> None:
        if (size := len(self.table.groups)) > setup.vocab_size:
            raise ValueError(
                f"the constraint's tokenizer has text at id {size - 1}, but the model's ids are 0 to "
                f"{setup.vocab_size - 1}: build the constraint with the model's own tokenizer"
            )
        if is_traced(self):
            return
        if self.table.relies_on(setup.eos_token_ids):
            raise ValueError(
                f"eos_token_id={list(setup.eos_token_ids)} holds a token that the constraint needs as text, "
                "so a match could not always be completed: choose other end ids"
            )
        least = np.asarray(self.table.distances)[START]
        if setup.budgets is not None and (budget := np.min(setup.budgets)) < least:
            whose = f" for prompt {np.argmin(setup.budgets)}" if np.ptp(setup.budgets) else ""
            raise ValueError(
                f"the constraint's shortest match takes {least} tokens, but the budget{whose} is {budget}: "
                f"allow at least {least} new tokens (max_new_tokens, max_length)"
            )


def _is_end(tokens: Array, context: Context) -> Array:
    return (tokens[..., None] == context.eos_token_ids).any(axis=-1)
