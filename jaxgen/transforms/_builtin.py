"""What the built-in transforms share: checked settings, and a context lined up with the logits."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.pytree import first
from jaxgen._core.types import Tensor
from jaxgen.transforms._base import Logits, Setup, Transform
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import check_settings


class Builtin(Transform):
    """A transform whose `Setting` fields are checked against the batch, and which takes padding."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.takes_padding = True

    def check(self, setup: Setup) -> None:
        check_settings(self, setup.batch_size)


class Historic(Builtin):
    """A transform that reads the context. `apply` sees `[batch, n, ...]`, whatever axes the caller used."""

    def apply(self, logits: Float[Array, "batch n vocab"], context: Context) -> Float[Array, "batch n vocab"]:
        raise NotImplementedError

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        if not isinstance(context, Context):
            raise TypeError(
                f"{type(self).__name__} reads the history: call it as (logits, context), "
                f"with a context such as Context.from_tokens(ids); got {type(context).__name__}"
            )
        batch, *middle, vocab = logits.shape if logits.ndim > 1 else (1, *logits.shape)
        rows = (batch, math.prod(middle))
        if context.length.size != 1 and context.length.shape not in ((batch,), (batch, 1), logits.shape[:-1]):
            raise ValueError(f"a context of shape {context.length.shape} does not fit logits of shape {logits.shape}")

        def lined_up(field: Array, *tail: int) -> Array:
            known = min(batch, context.length.size)
            return jnp.broadcast_to(field.reshape(known, context.length.size // known, *tail), (*rows, *tail))

        context = context.replace(
            tokens=lined_up(context.tokens, context.tokens.shape[-1]),
            length=lined_up(context.length),
            num_generated=lined_up(context.num_generated),
            remaining=lined_up(context.remaining),
        )
        logits = jnp.asarray(logits)
        return self.apply(logits.reshape(*rows, vocab), context).reshape(logits.shape).astype(logits.dtype)


def at_tokens(logits: Float[Array, "batch n vocab"], tokens: Int[Array, "... k"], chosen: Tensor) -> Any:
    """`logits.at[...]` for each row's chosen tokens. The others point past the vocabulary, where writes are dropped."""
    batch, n, vocab = logits.shape
    return logits.at[jnp.arange(batch)[:, None, None], jnp.arange(n)[:, None], jnp.where(chosen, tokens, vocab)]


def source_of(context: Context) -> tuple[Int[Array, "batch #n k"], Bool[Array, "batch #n k"]]:
    """The encoder's input and its mask. For a decoder, as in transformers, the prompt."""
    if context.source is None or context.source_mask is None:
        return context.tokens, first(context.length - context.num_generated, context.tokens.shape[-1])
    return context.source[:, None], context.source_mask[:, None]


def token_back(context: Context, distance: Tensor) -> Int[Array, "batch n k"]:
    """The tokens at the given distances from the end, where 1 is the newest; -1 before the start."""
    index = context.length[..., None] - distance
    return jnp.where(index >= 0, jnp.take_along_axis(context.tokens, index, axis=-1, mode="clip"), -1)


def is_among(ids: Int[Tensor, " k"], vocab: int) -> Bool[Array, " vocab"]:
    return jnp.zeros(vocab, bool).at[ids].set(True, mode="drop")
