"""What a model with positions on several axes remembers of its images."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen._protocols.cache import Cache
from jaxgen._protocols.images import ImageVectors


class PositionShift(Cache):
    """An image takes fewer rotary positions than it has tokens, so the text after it is moved back.

    Attributes:
        shift: What is added to the position of the next token.
        since: The position after the last image. The cache cannot go back past it.
    """

    shift: Int[Array, "batch n"]
    since: Int[Array, "batch n"]

    @classmethod
    def empty(cls, batch: int) -> Self:
        return cls(*jnp.zeros((2, batch, 1), jnp.int32))

    def place_tokens(
        self, positions: Int[Array, "batch n new"], mask: Bool[Array, "batch n new"], images: ImageVectors | None
    ) -> tuple[Int[Array, "batch n new axes"], Self]:
        """The coordinates of new tokens, and the cache after them. With no image they have one axis, for all."""
        moved = positions + self.shift[..., None]
        if images is None:
            return moved[..., None], self
        assert images.mask is not None and images.offsets is not None and images.advance is not None
        is_image = images.mask & mask
        changes = jnp.where(is_image, images.advance - 1, 0)
        moved += changes.cumsum(axis=-1) - changes
        since = jnp.maximum(self.since, jnp.where(is_image, positions + 1, 0).max(axis=-1))
        coordinates = moved[..., None] + jnp.where(is_image[..., None], images.offsets, 0)
        return coordinates, self.replace(shift=self.shift + changes.sum(axis=-1), since=since)

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        is_kept = lengths[:, None] > 0
        return self.replace(shift=self.shift * is_kept, since=self.since * is_kept)

    def rewind_limit(self) -> Int[Array, " batch"]:
        return self.since.max(axis=1)
