"""A plain function as a model."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, Int

from jaxgen._core.arguments import token_ids, whole_number
from jaxgen._core.pytree import PyTree, static
from jaxgen._core.types import Tree
from jaxgen._core.warn import warn
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model


def from_function(
    fn: Callable[[Any, Array], Array],
    params: Tree,
    *,
    eos_token_id: int | Iterable[int] = (),
    pad_token_id: int | None = None,
    max_positions: int | None = None,
) -> Model:
    """Wraps a causal function as a model with no cache: each step runs it on whole sequences.

    Args:
        fn: `fn(params, tokens[rows, length]) -> logits[rows, length, vocab]`. Each row starts at index 0 and has
            padding after its end, so `fn` needs no mask. It is compiled by identity, as `jax.jit` does.
        params: A pytree of arrays. New values do not recompile, and `decode.score` is differentiable in them.
        eos_token_id: The default end id or ids.
        pad_token_id: The default padding past a row's end.
        max_positions: The greatest `length` that `fn` accepts.

    Example:
        ```python
        bigram = models.from_function(lambda table, tokens: table[tokens], jnp.roll(jnp.eye(5), 1, axis=1))
        assert decode.generate(bigram, [[0]], max_new_tokens=3).tolist() == [[[1, 2, 3]]]
        ```
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function (params, tokens) -> logits, got {fn!r}")
    if max_positions is not None:
        max_positions = whole_number("max_positions", max_positions, 1)
    if pad_token_id is not None:
        pad_token_id = whole_number("pad_token_id", pad_token_id, 0)
    probe = (3, min(2, max_positions or 2))
    jaxpr, logits = jax.make_jaxpr(fn, return_shape=True)(params, jax.ShapeDtypeStruct(probe, jnp.int32))
    if _draws(jaxpr.jaxpr):
        warn("fn draws random numbers, so a row's logits depend on its place in the batch; is dropout turned on?")
    shape = getattr(logits, "shape", None)
    if shape is None or shape[:-1] != probe:
        raise ValueError(f"fn must return logits[rows, length, vocab]; for tokens of shape {probe} it gave {logits}")
    return _FunctionModel(params, fn, shape[-1], token_ids("eos_token_id", eos_token_id), pad_token_id, max_positions)


def _draws(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive.name == "random_bits" or any(map(_draws, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


class _Sequences(Cache):
    tokens: Int[Array, "batch n slots"]

    def fork(self, width: int, slots: int, reorders: bool) -> Self:
        return type(self)(jnp.pad(self.tokens, ((0, 0), (0, 0), (0, slots))).repeat(width, axis=1))

    def with_more_slots(self, slots: int) -> Self:
        return self.fork(1, slots, False)

    def rewind(self, lengths: Array) -> Self:
        return self  # A causal function never sees later tokens, and they are overwritten before they are reached.


class _FunctionModel(PyTree, Model):
    params: Tree
    fn: Callable[[Any, Array], Array] = static()
    vocab_size: int = static()
    eos_token_id: tuple[int, ...] = static()
    pad_token_id: int | None = static()
    max_positions: int | None = static()

    computes_empty_slots = True
    resizable_cache = True

    __repr__ = Model.__repr__

    def init_cache(self, batch: int, slots: int, encoded: Tree = None) -> _Sequences:
        return _Sequences(jnp.zeros((batch, 1, slots), jnp.int32))

    def __call__(self, tokens: Array, positions: Array, mask: Array, cache: _Sequences) -> tuple[Array, _Sequences]:
        batch, width, slots = cache.tokens.shape
        write = jax.vmap(jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop")))
        sequences = write(cache.tokens, jnp.where(mask, positions, slots), tokens)
        logits = self.fn(self.params, sequences.reshape(batch * width, slots)[:, : self.max_positions])
        logits = logits.reshape(batch, width, -1, self.vocab_size)
        return jnp.take_along_axis(logits, positions[..., None], axis=2, mode="clip"), _Sequences(sequences)

    def logits(self, hidden: Array) -> Array:
        return hidden
