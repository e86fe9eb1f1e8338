"""The image encoder of Qwen3-VL, Qwen3.5 and Qwen4, for images of any size."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.buckets import rung
from jaxgen._protocols.images import ImageVectors
from jaxgen.models._kernels.segments import Sight
from jaxgen.models._layers.basic import Embedding, FeedForward, Linear, Norm
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.extras import Extras
from jaxgen.models._layers.vision.encoder import Arrays, ImageEncoder, Patches, require_shape

_LEAST_TOKENS = 16


class Merger(nnx.Module):
    """Makes one vector of a square of patches. Its norm is of each patch or of all, by its width."""

    def __init__(self, norm: Norm, layers: FeedForward) -> None:
        self.norm, self.layers = norm, layers

    def __call__(self, squares: Float[Array, "tokens values"]) -> Float[Array, "tokens width"]:
        return self.layers(self.norm(squares.reshape(-1, self.norm.width)).reshape(squares.shape))


class _Places(NamedTuple):
    """For each patch: its row and column, its image's height and width, and its image's first and last patch."""

    at: Int[Array, "patches 2"]
    size: Int[Array, "patches 2"]
    first: Int[Array, " patches"]
    last: Int[Array, " patches"]
    is_real: Bool[Array, " patches"]


class QwenEncoder(ImageEncoder):
    """All images' patches follow each other, a square of `merge` by `merge` at a time.

    Args:
        places: A square table of vectors, which is stretched over each image.
        mergers: One for each tap, and one for the last block.
    """

    needed: ClassVar[Mapping[str, int]] = {"pixel_values": 2, "image_grid_thw": 2}

    def __init__(
        self,
        token_id: int,
        blocks: Sequence[Block],
        taps: Sequence[int],
        patch: Linear,
        places: Embedding,
        mergers: Sequence[Merger],
        merge: int,
    ) -> None:
        super().__init__(token_id, blocks, taps)
        self.patch, self.places, self.mergers, self.merge = patch, places, nnx.List(mergers), merge

    def split(self, images: Arrays) -> list[tuple[Arrays, int]]:
        self._check(images)
        pixels, grids = images["pixel_values"], images["image_grid_thw"].astype(np.int32)
        counts = grids.prod(axis=1)
        if (grids[:, 0] != 1).any() or (grids < 1).any() or (grids[:, 1:] % self.merge).any():
            raise ValueError(f"image_grid_thw must hold 1 and two multiples of {self.merge}, got {grids.tolist()}")
        if counts.sum() != len(pixels):
            raise ValueError(f"image_grid_thw has {counts.sum()} patches, and pixel_values has {len(pixels)}")
        parts: list[tuple[Arrays, int]] = []
        for grid, own in zip(grids, np.split(pixels, counts.cumsum()), strict=False):
            tokens = len(own) // self.merge**2
            padded = np.pad(own, ((0, rung(tokens, _LEAST_TOKENS) * self.merge**2 - len(own)), (0, 0)))
            parts.append(({"pixel_values": padded, "image_grid_thw": grid[None]}, tokens))
        return parts

    def embed(self, images: Arrays) -> Patches:
        self._check(images)
        places = self._places(images)
        x = self.patch(images["pixel_values"].astype(jnp.float32)) + self._stretched(places)
        extras = Extras(coordinates=places.at[None, None])
        if len(images["image_grid_thw"]) > 1:
            extras = extras.replace(sight=Sight(first=places.first[None, None], last=places.last[None, None]))
        return Patches(x[None, None], places.is_real[None, None], extras)

    def project(self, images: Arrays, outputs: list[Float[Array, "1 patches width"]]) -> ImageVectors:
        places, square = self._places(images), self.merge**2
        *deeper, vectors = (
            merger(x.reshape(-1, square * x.shape[-1])) for merger, x in zip(self.mergers, outputs, strict=True)
        )
        is_last = (places.last == jnp.arange(len(places.last)))[square - 1 :: square]
        return ImageVectors(
            vectors,
            places.is_real[::square],
            deeper=jnp.stack(deeper, axis=1) if deeper else None,
            offsets=jnp.pad(places.at[::square] // self.merge, ((0, 0), (1, 0))),
            advance=is_last * places.size[::square].max(axis=1) // self.merge,
        )

    def _check(self, images: Arrays) -> None:
        require_shape("pixel_values", images["pixel_values"], (None, self.patch.weight.get_value().shape[1]))
        require_shape("image_grid_thw", images["image_grid_thw"], (None, 3))

    def _places(self, images: Arrays) -> _Places:
        grids, index = images["image_grid_thw"].astype(jnp.int32), jnp.arange(len(images["pixel_values"]))
        counts = grids.prod(axis=1)
        ends = counts.cumsum()
        image = jnp.minimum((index[:, None] >= ends).sum(axis=1), len(grids) - 1)
        first, size = (ends - counts)[image], grids[image, 1:]
        square, inside = jnp.divmod(index - first, self.merge**2)
        corner = jnp.stack(jnp.divmod(square, size[:, 1] // self.merge), axis=1) * self.merge
        at = corner + jnp.stack(jnp.divmod(inside, self.merge), axis=1)
        return _Places(at, size, first, ends[image] - 1, (index < ends[-1]) & (grids[image, 0] == 1))

    def _stretched(self, places: _Places) -> Float[Array, "patches width"]:
        """Bilinear, with the table's corners on the image's."""
        side = math.isqrt(self.places.weight.get_value().shape[0])
        exact = places.at * (side - 1) / jnp.maximum(places.size - 1, 1)
        low = jnp.floor(exact)
        total = jnp.zeros(())
        for corner in np.array([(0, 0), (0, 1), (1, 0), (1, 1)]):
            row, column = jnp.clip(low.astype(jnp.int32) + corner, 0, side - 1).T
            weight = (1 - abs(exact - low - corner)).prod(axis=1, keepdims=True)
            total += weight * self.places(row * side + column)
        return total
