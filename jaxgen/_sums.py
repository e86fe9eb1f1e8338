"""Several integer sums in one pass."""

from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Array, Int


def sums(terms: Iterable[Int[Array, "*rows size"]]) -> tuple[Int[Array, "*rows"], ...]:
    """The sum of each of several int32 arrays along its last axis.

    XLA's CPU compiler stores the operand of a single sum first. Several in one reduction become one loop, which
    computes the terms as it goes and reads their common inputs once. It is vectorised for integers, but not for floats.
    """
    terms = tuple(terms)
    zeros = (np.int32(0),) * len(terms)
    return jax.lax.reduce(terms, zeros, lambda a, b: tuple(map(jax.lax.add, a, b)), (terms[0].ndim - 1,))
