"""The transform that masks the logits by a compiled table."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.arguments import is_traced
from jaxgen._core.pytree import static
from jaxgen.constraints._compiler import DEAD, ENDED, NOWHERE, START, UNCOUNTED, Table
from jaxgen.constraints._device.matcher import Frame, Matcher, Position
from jaxgen.transforms import Context, Setup, Transform
from jaxgen.transforms._base import Logits


class Constraint(Transform):
    """Bans every token after which no match can be completed within the budget. Its state is a `Position`.

    An end id is never text: it is allowed exactly where the match is complete. It needs no room in the budget, since a
    hypothesis also ends when the budget does.
    """

    matcher: Matcher
    stack_size: int = static()

    spells_text = True
    cuts_short = True
    takes_padding = True
    fewest_tokens = property(lambda self: self.matcher.table.distances[START])

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        if context is None or context.state is None:
            raise ValueError(
                "a constraint has state: pass it as the transform of a run or in a chain, not from inside a function; "
                "to call it yourself, pass context.replace(state=constraint.init(context))"
            )
        matcher, tokens = self.matcher, jnp.arange(logits.shape[-1])
        fits = _per_hypothesis(matcher.fitting, context)(context.state, context.remaining)
        as_text = jnp.take(fits, matcher.kind_of(tokens), axis=-1, mode="clip")
        allowed = jnp.where(_is_end(tokens, context), matcher.is_complete(context.state.frame)[..., None], as_text)
        return jnp.where(allowed, logits, -jnp.inf)

    def init(self, context: Context) -> Position:
        def full(value: int, *shape: int) -> Array:
            return jnp.full((*context.length.shape, *shape), value, jnp.int32)

        frame = Frame(full(START), full(0), full(0), full(0))
        return Position(frame, full(UNCOUNTED), full(0, self.stack_size, len(frame)), full(0))

    def update(
        self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context
    ) -> Position:
        after = _per_hypothesis(self.matcher.advance, context)(context.state, tokens)
        ended = jnp.where(self.matcher.is_complete(context.state.frame), ENDED, DEAD)
        state = jnp.where(_is_end(tokens, context), ended, after.frame.state)
        return after._replace(frame=after.frame._replace(state=state))

    def check(self, setup: Setup) -> None:
        if (size := len(self.matcher.table.groups)) > setup.vocab_size:
            raise ValueError(
                f"the constraint's tokenizer has text at id {size - 1}, but the model's ids are 0 to "
                f"{setup.vocab_size - 1}: build the constraint with the model's own tokenizer"
            )
        if is_traced(self):
            return
        if _relies_on(self.matcher.table, setup.eos_token_ids):
            raise ValueError(
                f"eos_token_id={list(setup.eos_token_ids)} holds a token that the constraint needs as text, "
                "so a match could not always be completed: choose other end ids"
            )
        least = np.asarray(self.matcher.table.distances)[START]
        if setup.budgets is not None and (budget := np.min(setup.budgets)) < least:
            whose = f" for prompt {np.argmin(setup.budgets)}" if np.ptp(setup.budgets) else ""
            raise ValueError(
                f"the constraint's shortest match takes {least} tokens, but the budget{whose} is {budget}: "
                f"allow at least {least} new tokens (max_new_tokens, max_length)"
            )


def _relies_on(table: Table[Array], tokens: Iterable[int]) -> bool:
    """Whether, from some state, every shortest way to a match starts with one of these tokens. Runs on the host."""
    groups = np.asarray(table.groups)
    removed = [token for token in tokens if token < len(groups) and groups[token] != NOWHERE]
    if not removed:
        return False
    bits = np.unpackbits(np.asarray(table.bits).view(np.uint8), axis=1, bitorder="little")
    sources, used = np.nonzero(bits)
    targets, wastes = (np.asarray(array)[: len(sources)] for array in (table.targets, table.wastes))
    distances, depths = np.asarray(table.distances), np.asarray(table.depths)
    nearer = (distances[targets] < distances[sources]) & (depths[targets] <= depths[sources]) & (wastes == 0)
    needy, served = (sources[nearer & np.isin(used, some)] for some in (groups, np.delete(groups, removed)))
    return not np.isin(needy, served).all()


def _is_end(tokens: Array, context: Context) -> Array:
    return (tokens[..., None] == context.eos_token_ids).any(axis=-1)


def _per_hypothesis(function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    for _ in context.length.shape:
        function = jax.vmap(function)
    return function
