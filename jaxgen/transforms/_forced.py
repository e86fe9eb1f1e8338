"""Lets a constraint on the text run beside a config's forced first and last tokens."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.pytree import static, where_rows
from jaxgen._core.types import Tree
from jaxgen.transforms._base import Logits, Setup, Transform
from jaxgen.transforms._context import Context


def beside_forced(transform: Transform, *, first: bool, last: bool) -> Transform:
    """The transform, in which each part that sets `spells_text` leaves the forced steps alone."""

    def spells_text(part: Tree) -> bool:
        return isinstance(part, Transform) and part.spells_text

    def with_room(part: Tree) -> Any:
        return _BesideForced(part, first, last) if spells_text(part) else part

    if not (first or last):
        return transform
    return jax.tree.map(with_room, transform, is_leaf=spells_text)


class _BesideForced(Transform):
    """The rule sees a run that starts after the forced first token, and whose budget ends before the last."""

    rule: Transform
    first: bool = static()
    last: bool = static()

    takes_padding = property(lambda self: self.rule.takes_padding)
    cuts_short = property(lambda self: self.rule.cuts_short)
    fewest_tokens = property(lambda self: self.rule.fewest_tokens + self.last)

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        is_forced = self._is_first(context.length) | (self.last & (context.remaining == 1))
        return jnp.where(is_forced[..., None], logits, self.rule(logits, self._shortened(context)))

    def init(self, context: Context) -> Tree:
        return self.rule.init(self._shortened(context))

    def update(self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context) -> Tree:
        updated = self.rule.update(tokens, token_scores, self._shortened(context))
        return where_rows(self._is_first(context.length - 1), context.state, updated)

    def check(self, setup: Setup) -> None:
        self.rule.check(setup)
        if setup.budgets is None or setup.prompt_lengths is None:
            return
        forced = (self.first & (setup.prompt_lengths == 1)).astype(int) + self.last
        try:
            self.rule.check(dataclasses.replace(setup, budgets=setup.budgets - forced))
        except ValueError as error:
            raise ValueError(f"{error}, and {forced.max()} more for the tokens that the config forces") from None

    def _is_first(self, length: Int[Array, "batch n"]) -> Bool[Array, "batch n"]:
        return self.first & (length == 1)

    def _shortened(self, context: Context) -> Context:
        return context.replace(remaining=context.remaining - self.last)
