"""`jax.checkpoint`, in a form that saves memory on a CPU too."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgen._core.mesh import varying_like

T = TypeVar("T")
U = TypeVar("U")

_KEEP_THE_LOOP = {"skip-simplify-while-loops_trip-count-one": "true"}


def rematerialised(function: Callable[[T, U], T], value: T, rest: U) -> T:
    """Returns `function(value, rest)`, which must be shaped like `value`. The backward pass recomputes it."""
    return _call(function, varying_like(value, value, rest), rest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _call(function: Callable[[T, U], T], value: T, rest: U) -> T:
    return function(value, rest)


@functools.partial(_call.defjvp, symbolic_zeros=True)
def _in_a_loop(function: Callable[[T, U], T], primals: tuple[T, U], tangents: tuple[T, U]) -> tuple[T, T]:
    """Wraps the checkpoint in a loop of one iteration, so that it is recomputed only when its gradient is due.

    XLA's CPU compiler drops the barrier of `jax.checkpoint` before it makes its schedule, and then holds the
    activations of all the blocks at once: 490 MB for each of SmolLM2-135M's, at 16 x 512 tokens.
    """
    leaves, structure = jax.tree.flatten(primals)
    # Frozen weights are left out, so that no product is spent on them.
    varying = {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangents)) if not isinstance(leaf, SymbolicZero)}

    def run(inputs: dict[int, jax.Array]) -> T:
        value, rest = jax.tree.unflatten(structure, [inputs.get(i, leaf) for i, leaf in enumerate(leaves)])
        with set_xla_metadata(**_KEEP_THE_LOOP):
            return jax.lax.scan(lambda value, _: (jax.checkpoint(function)(value, rest), None), value, length=1)[0]

    return jax.jvp(run, ({i: leaves[i] for i in varying},), (varying,))
