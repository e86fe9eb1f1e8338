"""What a transform would do if the run had no budget. A result that differs from that has been cut short."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgen._core.types import Tree
from jaxgen.transforms._base import Logits, Transform, apply
from jaxgen.transforms._context import UNLIMITED


def may_cut_short(transform: Transform) -> bool:
    return any(map(_cuts_short, jax.tree.leaves(transform, is_leaf=_cuts_short)))


def unhurried(transform: Transform) -> Transform:
    """The transform, in which each part that sets `cuts_short` sees no limit. It is only to be called."""
    return jax.tree.map(lambda part: _Unhurried(part) if _cuts_short(part) else part, transform, is_leaf=_cuts_short)


def _cuts_short(part: Tree) -> bool:
    return isinstance(part, Transform) and part.cuts_short


class _Unhurried(Transform):
    rule: Transform

    fewest_tokens = property(lambda self: self.rule.fewest_tokens)

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        return apply(self.rule, logits, context.replace(remaining=jnp.full_like(context.remaining, UNLIMITED)))
