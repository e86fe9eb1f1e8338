"""SigLIP (Zhai et al. 2023), for images or tiles of one size: as Gemma 3 has it, and as Idefics3 does."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgen._protocols.images import ImageVectors
from jaxgen.models._formats.quantized import project
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Embedding, Linear, Norm, parameter
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.vision.encoder import Arrays, ImageEncoder, Patches, require_shape


class Siglip(ImageEncoder):
    """Square patches with a learned vector for each place, and a norm after the blocks.

    Args:
        size: The side of an image and that of a patch, in pixels.
    """

    def __init__(
        self,
        token_id: int,
        blocks: Sequence[Block],
        patch: Linear,
        places: Embedding,
        norm: Norm,
        size: tuple[int, int],
    ) -> None:
        super().__init__(token_id, blocks)
        self.patch, self.places, self.norm = patch, places, norm
        self.image_size, self.patch_size = size

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size

    @property
    def channels(self) -> int:
        return self.patch.weight.get_value().shape[1] // self.patch_size**2

    def cut(self, pixels: Array) -> Array:
        """From `[images, channels, height, width]` to `[images, rows, columns, values]`, in whole patches."""
        count, channels, rows, columns = *pixels.shape[:2], *(size // self.patch_size for size in pixels.shape[2:])
        pixels = pixels[..., : rows * self.patch_size, : columns * self.patch_size]
        patches = pixels.reshape(count, channels, rows, self.patch_size, columns, self.patch_size)
        return patches.transpose(0, 2, 4, 1, 3, 5).reshape(count, rows, columns, -1)

    def patches(
        self, pixels: Array, places: Int[Array, "#images patches"], mask: Bool[Array, "images patches"]
    ) -> Patches:
        x = self.patch(self.cut(pixels.astype(jnp.float32)).reshape(*mask.shape, -1)) + self.places(places)
        return Patches(x[:, None], mask[:, None])


class PooledSiglip(Siglip):
    """Gemma 3's: squares of patches are averaged, normalised and projected. An image's tokens see each other."""

    needed: ClassVar[Mapping[str, int]] = {"pixel_values": 4}

    def with_projector(self, pool: int, norm: Norm, projection: Stored) -> "PooledSiglip":
        self.pool, self.pooled_norm, self.projection = pool, norm, parameter(projection)
        return self

    def split(self, images: Arrays) -> list[tuple[Arrays, int]]:
        self._check(images)
        return [({"pixel_values": image[None]}, (self.side // self.pool) ** 2) for image in images["pixel_values"]]

    def embed(self, images: Arrays) -> Patches:
        self._check(images)
        pixels = images["pixel_values"]
        return self.patches(pixels, jnp.arange(self.side**2)[None], jnp.ones((len(pixels), self.side**2), bool))

    def project(self, images: Arrays, outputs: list[Float[Array, "images patches width"]]) -> ImageVectors:
        count, side = len(outputs[0]), self.side // self.pool
        x = self.norm(outputs[0]).reshape(count, self.side, self.side, -1)[:, : side * self.pool, : side * self.pool]
        pooled = x.reshape(count, side, self.pool, side, self.pool, -1).mean(axis=(2, 4))
        vectors = project(self.pooled_norm(pooled).reshape(count * side**2, -1), self.projection.get_value())
        return ImageVectors(vectors, ahead=jnp.tile(jnp.arange(side**2)[::-1], count))

    def _check(self, images: Arrays) -> None:
        require_shape("pixel_values", images["pixel_values"], (None, self.channels, *[self.image_size] * 2))


class TiledSiglip(Siglip):
    """Idefics3's: each tile counts as an image, and one of zeros is padding. Squares of patches are joined."""

    needed: ClassVar[Mapping[str, int]] = {"pixel_values": 5}
    optional: ClassVar[Mapping[str, int]] = {"pixel_attention_mask": 4}

    def with_projector(self, factor: int, projection: Linear) -> "TiledSiglip":
        self.factor, self.projection = factor, projection
        return self

    def split(self, images: Arrays) -> list[tuple[Arrays, int]]:
        tokens = (self._side_of(images) // self.factor) ** 2
        real = np.argwhere(images["pixel_values"].any(axis=(2, 3, 4)))
        return [({name: array[row, tile][None, None] for name, array in images.items()}, tokens) for row, tile in real]

    def embed(self, images: Arrays) -> Patches:
        side, pixels = self._side_of(images), images["pixel_values"]
        pixels, mask = pixels.reshape(-1, *pixels.shape[2:]), images.get("pixel_attention_mask")
        is_seen = jnp.ones((len(pixels), side, side), bool)
        if mask is not None:
            is_seen = self.cut(mask.reshape(len(pixels), 1, *pixels.shape[2:])).any(axis=-1)
        spread = jnp.asarray(self._spread(side))
        rows, columns = spread[is_seen[:, :, 0].sum(axis=1)], spread[is_seen[:, 0].sum(axis=1)]
        places = jnp.where(is_seen, rows[:, :, None] * self.side + columns[:, None], 0)
        return self.patches(pixels, places.reshape(len(pixels), -1), is_seen.reshape(len(pixels), -1))

    def project(self, images: Arrays, outputs: list[Float[Array, "images patches width"]]) -> ImageVectors:
        count, side = len(outputs[0]), self._side_of(images) // self.factor
        squares = self.norm(outputs[0]).reshape(count, side, self.factor, side, -1).swapaxes(2, 3)
        is_real = images["pixel_values"].reshape(count, -1).any(axis=1)
        return ImageVectors(self.projection(squares.reshape(count * side**2, -1)), is_real.repeat(side**2))

    def _side_of(self, images: Arrays) -> int:
        shape = images["pixel_values"].shape
        require_shape("pixel_values", images["pixel_values"], (None, None, self.channels, shape[4], shape[4]))
        if "pixel_attention_mask" in images:
            require_shape("pixel_attention_mask", images["pixel_attention_mask"], (*shape[:2], *shape[3:]))
        if not (side := shape[4] // self.patch_size) or side % self.factor:
            raise ValueError(f"a tile is {side} patches wide, which scale_factor ({self.factor}) does not divide")
        return side

    def _spread(self, side: int) -> np.ndarray:
        """For each number of real patches along a side, their places in the table's. It rounds as in training."""
        steps = np.float32(1) / np.maximum(np.arange(side + 1), 1).astype(np.float32)
        fractions = np.minimum(np.arange(side, dtype=np.float32) * steps[:, None], np.float32(1 - 1e-6))
        edges = np.arange(1 / self.side, 1, 1 / self.side).astype(np.float32)
        return np.searchsorted(edges, fractions, side="right").astype(np.int32)
