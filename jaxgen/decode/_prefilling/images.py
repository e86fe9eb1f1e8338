"""Encodes a batch's images, and puts their vectors among its tokens."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgen._core.arguments import numpy_for
from jaxgen._core.pytree import PyTree
from jaxgen._protocols.images import Fed, ImageVectors, Mixed
from jaxgen._protocols.model import Model
from jaxgen.decode._request.images import Images

TEXT = -1


class Placed(PyTree):
    """Images in their places. Where they are known, the arrays are NumPy's, so that no size of theirs is compiled.

    Attributes:
        table: The vectors of all the images.
        index: For each token, its row of the table, or `TEXT`.
    """

    table: ImageVectors
    index: Int[Array, "rows slots"]

    def ahead(self, at: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
        """How many later tokens must be fed together with the one at this place of each row."""
        index = self.index[np.arange(len(at)), at.clip(0, self.index.shape[1] - 1)]
        return 0 * at if self.table.ahead is None else np.where(index == TEXT, 0, self.table.ahead[index])

    def mixed(self, ids: Int[Array, "rows 1 new"], start: Int[Array, " rows"]) -> Fed:
        """Tokens from the place `start` on, as a model takes them."""
        xp = numpy_for(self, start)
        places = xp.minimum(xp.asarray(start)[:, None] + xp.arange(ids.shape[2]), self.index.shape[1] - 1)
        index = xp.take_along_axis(xp.asarray(self.index), places, axis=1)[:, None]
        if xp is np and (index == TEXT).all():
            return ids
        images = jax.tree.map(lambda field: xp.asarray(field)[index], self.table)
        return Mixed(ids, images.replace(mask=index != TEXT))


def encoded(model: Model, image: Any) -> ImageVectors:
    """`Model.encode_images`, with a mask, and on the host if it is known."""
    own = model.encode_images(image)
    if not isinstance(own, ImageVectors) or own.vectors.ndim != 2:
        raise TypeError(f"{type(model).__name__}.encode_images must return ImageVectors with one axis of tokens")
    own = own.replace(mask=np.ones(len(own.vectors), bool)) if own.mask is None else own
    return jax.tree.map(numpy_for(own).asarray, own)


def placed(model: Model, images: Images, ids: Array, is_own: Bool[Array, "rows slots"]) -> Placed:
    """`is_own` marks the tokens that came with the images. If their image tokens do not fit, every vector is NaN."""
    parts: list[Any] = [encoded(model, image) for image in images.distinct]
    xp = numpy_for(parts, ids, is_own)
    table = jax.tree.map(lambda *fields: xp.concatenate(fields), *parts)
    starts = np.cumsum([0, *(len(part.mask) for part in parts)])
    rows = xp.asarray(np.concatenate([np.arange(starts[at], starts[at + 1]) for at in images.order]))
    is_real, is_image = table.mask[rows], xp.asarray((ids == model.image_token_id) & is_own)
    rows = rows[xp.argsort(~is_real, stable=True)]
    index = rows[xp.clip(is_image.cumsum() - 1, 0, len(rows) - 1)].reshape(is_image.shape)
    fits = is_image.sum() == is_real.sum()
    table = table.replace(vectors=xp.where(fits, table.vectors, np.nan))
    return Placed(table, xp.where(is_image | ~fits, index, TEXT).astype(np.int32))
