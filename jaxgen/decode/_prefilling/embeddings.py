"""Vectors that a model takes in place of token embeddings."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxgen._core.arguments import numpy_for
from jaxgen._core.pytree import first
from jaxgen._protocols.model import Model


def given_vectors(model: Model, input_ids: Any, embeddings: ArrayLike | None) -> tuple[Any, Array | None]:
    """A call's `input_ids` and its checked `embeddings`. With those, the ids are zeros of the same length."""
    if embeddings is None:
        return input_ids, None
    if input_ids is not None:
        raise ValueError("pass input_ids or embeddings; to feed one after the other, pass the first as prefix")
    vectors = _checked_embeddings(model, embeddings)
    return np.zeros(vectors.shape[:2], np.int32), vectors


def _checked_embeddings(model: Model, embeddings: ArrayLike) -> Float[Array, "batch length width"]:
    """In the dtype of the model's own, and on the host if they are known."""
    own = jax.eval_shape(lambda model: model.embeddings_for(jnp.zeros((1, 1, 1), jnp.int32)), model)
    if hasattr(embeddings, "detach"):
        embeddings = embeddings.detach().cpu().float().numpy()
    array = numpy_for(embeddings).asarray(embeddings)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"embeddings must be floating-point vectors, got {array.dtype}; pass ids as input_ids")
    if array.ndim != 3 or not array.size or array.shape[-1] != own.shape[-1]:
        raise ValueError(
            f"embeddings must be [batch, length, {own.shape[-1]}], as wide as the model's; got shape {array.shape}"
        )
    return array.astype(own.dtype)


def at_positions(
    embeddings: Float[Array, "batch length width"], mask: Bool[Array, "batch padded"], start: Array, slots: int
) -> tuple[Float[Array, "batch slots width"], Bool[Array, "batch slots"]]:
    """Each row's real vectors from index `start` on, with zeros around them, and where they are."""
    xp = numpy_for(embeddings, mask, start)
    order = xp.argsort(~mask, axis=1, stable=True)
    index = xp.take_along_axis(order, xp.clip(xp.arange(slots) - start[:, None], 0, embeddings.shape[1] - 1), axis=1)
    is_vector = first(start + mask.sum(axis=1), slots) & ~first(start, slots)
    return xp.where(is_vector[..., None], xp.take_along_axis(embeddings, index[..., None], axis=1), 0), is_vector
