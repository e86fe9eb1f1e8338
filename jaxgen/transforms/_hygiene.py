"""Transforms that tidy logits up."""

from typing import Any

import jax.numpy as jnp

from jaxgen._core.logits import log_softmax
from jaxgen.transforms._base import Logits, Transform
from jaxgen.transforms._builtin import Builtin


def renormalize() -> Transform:
    """Subtracts `logsumexp(logits)`, as transformers' `renormalize_logits` does.

    Beam search adds up what transforms return, so this makes its totals log-probabilities again.
    """
    return Renormalize()


class Renormalize(Builtin):
    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        return log_softmax(jnp.asarray(logits))


def remove_invalid() -> Transform:
    """Turns NaN into 0 and infinities into the extreme finite values, as transformers' `remove_invalid_values` does.

    A banned token is then merely very unlikely, so put this before any ban that must hold.
    """
    return RemoveInvalid()


class RemoveInvalid(Builtin):
    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        return jnp.nan_to_num(logits)
