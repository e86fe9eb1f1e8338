"""What all image encoders have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxgen._core.mesh import replicated
from jaxgen._core.programs import Program
from jaxgen._protocols.images import ImageVectors
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.extras import Extras
from jaxgen.models._layers.stack import run_block, without_blocks

Arrays = Mapping[str, Any]

_REDUNDANT = ("cols", "num_crops", "num_soft_tokens_per_image", "rows")
"""Processors return these too, and the tokens say the same."""


class Patches(NamedTuple):
    """The input of an encoder's blocks."""

    x: Float[Array, "images 1 patches width"]
    mask: Bool[Array, "images 1 patches"]
    extras: Extras = Extras()


class ImageEncoder(nnx.Module):
    """A subclass defines `split`, `embed` and `project`. One compiled block serves all its layers.

    Attributes:
        needed: The arrays that it needs from the processor, with their numbers of axes.
        optional: Those that it can do without.
        token_id: The token that stands for each of its vectors.
        taps: The blocks whose outputs `project` gets before the last one's.
    """

    needed: ClassVar[Mapping[str, int]]
    optional: ClassVar[Mapping[str, int]] = {}

    def __init__(self, token_id: int, blocks: Sequence[Block], taps: Sequence[int] = ()) -> None:
        self.token_id, self.blocks, self.taps = token_id, nnx.List(blocks), tuple(taps)

    def split(self, images: Arrays) -> list[tuple[Arrays, int]]:
        """As `Model.split_images`. The parts have few shapes, since each shape is compiled."""
        raise NotImplementedError

    def embed(self, images: Arrays) -> Patches:
        raise NotImplementedError

    def project(self, images: Arrays, outputs: list[Float[Array, "images patches width"]]) -> ImageVectors:
        raise NotImplementedError

    def checked(self, images: Arrays) -> Arrays:
        """The arrays that it reads."""
        ranks = {**self.needed, **self.optional}
        if unknown := sorted(images.keys() - ranks.keys() - set(_REDUNDANT)):
            raise ValueError(f"images has {unknown[0]!r}, and this model's image encoder reads {', '.join(ranks)}")
        if missing := [name for name in self.needed if name not in images]:
            raise ValueError(f"images lacks {missing[0]!r}, which this model's processor returns")
        own = {name: images[name] for name in ranks if name in images}
        for name, array in own.items():
            if np.ndim(array) != ranks[name]:
                raise ValueError(f"images[{name!r}] must have {ranks[name]} axes, got shape {np.shape(array)}")
        return own

    def __call__(self, images: Arrays) -> ImageVectors:
        ends, images = without_blocks(self), self.checked(images)
        x, mask, extras = _embed(ends, images)
        positions, outputs = np.arange(mask.shape[2], dtype=np.int32)[None, None], []
        for index, block in enumerate(self.blocks):
            _, x = run_block(block, x, positions, mask, None, extras)
            outputs += [x] * (index in self.taps)
        return _project(ends, images, [*outputs, x])


def require_shape(name: str, array: Any, shape: tuple[int | None, ...]) -> None:
    """`None` stands for any size."""
    if any(size not in (None, found) for size, found in zip(shape, array.shape, strict=True)):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"images[{name!r}] has shape {array.shape}, and this model reads ({sizes})")


@Program
def _embed(encoder: ImageEncoder, images: Arrays) -> Patches:
    return encoder.embed(images)


@Program
def _project(encoder: ImageEncoder, images: Arrays, outputs: list[Array]) -> ImageVectors:
    return replicated(encoder.project(images, [output[:, 0] for output in outputs]))
