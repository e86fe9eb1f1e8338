"""`after`, and what any transform needs to begin at a tag in the new tokens."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.arguments import check_in_vocabulary, token_ids
from jaxgen._core.pytree import where_rows
from jaxgen._core.types import Tensor, Tree
from jaxgen.transforms._base import Logits, Setup, Transform, TransformLike, apply, as_transform, takes_padding
from jaxgen.transforms._builtin import token_back
from jaxgen.transforms._context import Context

NOT_YET = -1


def after(ids: int | Iterable[int], transform: TransformLike) -> Transform:
    """Applies `transform` to a hypothesis from the point where its new tokens first end with `ids`.

    To `transform` the text begins there: its state is made then, and all that came before counts as prompt. Nothing
    makes a hypothesis write `ids`; `thinking_budget` does.

    Example:
        ```python
        year = tx.after(tokenizer.encode(" in"), constraints.regex(tokenizer, " [12][0-9]{3}"))
        out = decode.generate(model, [[464, 1175, 4444]], max_new_tokens=8, transform=year)
        ```
    """
    return After(tag("after's ids", ids, least=1), as_transform("transform", transform))


class _Since(NamedTuple):
    start: Int[Array, "batch n"]  # How many new tokens there were when the rule began.
    rule: Tree


class After(Transform):
    ids: Int[Tensor, " tag"]
    rule: Transform

    takes_padding = property(lambda self: takes_padding(self.rule))

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        start, state = state_of("after", context)
        return where(start != NOT_YET, apply(self.rule, logits, since(start, context, state)), logits)

    def init(self, context: Context) -> _Since:
        return _Since(jnp.full_like(context.length, NOT_YET), self.rule.init(context))

    def update(self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context) -> _Since:
        start, state = context.state
        has_begun = start != NOT_YET
        start = jnp.where(~has_begun & ends_with(self.ids, context, 0), context.num_generated, start)
        return _Since(start, advanced(self.rule, has_begun, tokens, token_scores, since(start, context, state)))

    def check(self, setup: Setup) -> None:
        check_in_vocabulary("after's ids", self.ids, setup.vocab_size)
        check_later(self.rule, setup, len(self.ids), "the ids that it comes after")


def tag(name: str, ids: int | Iterable[int], least: int = 0) -> np.ndarray:
    if len(checked := token_ids(name, ids)) < least:
        raise ValueError(f"{name} must hold at least one token id")
    return np.array(checked, np.int32)


def state_of(name: str, context: Context | None) -> Any:
    if context is None or context.state is None:
        raise ValueError(
            f"{name} has state: pass it as the transform of a run or in a chain, not from inside a function"
        )
    return context.state


def where(rows: Bool[Array, "batch n"], chosen: Any, other: Any) -> Array:
    return jnp.where(rows[..., None], chosen, other)


def ends_with(ids: Tensor, context: Context, start: Array | int) -> Bool[Array, "batch n"]:
    """Whether the new tokens from `start` on end with the ids."""
    newest = token_back(context, np.arange(len(ids), 0, -1))
    return (context.num_generated - start >= len(ids)) & (newest == ids).all(axis=-1)


def begun(ids: Tensor, context: Context, start: Array | int) -> Int[Array, "batch n"]:
    """How many of the ids, short of all, the new tokens from `start` on end with."""
    longest = jnp.zeros_like(context.length)
    for size in range(1, len(ids)):
        longest = jnp.where(ends_with(ids[:size], context, start), size, longest)
    return longest


def since(start: Array, context: Context, state: Tree) -> Context:
    """The context of a rule that began after `start` new tokens, or that has not begun."""
    count = jnp.where(start == NOT_YET, 0, jnp.maximum(context.num_generated - start, 0))
    return context.replace(num_generated=count, state=state)


def advanced(rule: Transform, has_begun: Array, tokens: Array, token_scores: Array, context: Context) -> Tree:
    """A rule's next state. Until it has begun, that is its first one for the text so far."""
    fresh = rule.init(context.replace(num_generated=jnp.zeros_like(context.num_generated), state=None))
    return where_rows(has_begun, rule.update(tokens, token_scores, context), fresh)


def check_later(rule: Transform, setup: Setup, tokens: int, reason: str) -> None:
    """Lets a rule object to a run in which it begins so many tokens late."""
    rule.check(setup)
    if tokens and setup.budgets is not None:
        try:
            rule.check(dataclasses.replace(setup, budgets=setup.budgets - tokens))
        except ValueError as error:
            raise ValueError(f"{error}, and {tokens} more for {reason}") from None
