"""Gemma 4's image encoder, for images of any shape within a budget of patches."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxgen._protocols.images import ImageVectors
from jaxgen._protocols.visit import NO_VISIT, Visit
from jaxgen.models._caches import SourceCache
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Linear, Norm, activation_named, parameter
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.extras import Extras
from jaxgen.models._layers.rotary import Rotary
from jaxgen.models._layers.vision.encoder import Arrays, ImageEncoder, Patches, require_shape


class Clipped(nnx.Module):
    """A linear layer whose input and output may be clipped to bounds from the checkpoint."""

    def __init__(self, name: str, inputs: int, outputs: int, *, clips: bool) -> None:
        self.linear = Linear([(f"{name}.linear", outputs)], inputs, bias=False)
        ends = (f"{name}.{side}_{end}" for side in ("input", "output") for end in ("min", "max"))
        self.bounds = parameter(Stored(tuple((end, 1) for end in ends), is_scalar=True) if clips else None)

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        if self.bounds is None:
            return self.linear(x)
        bounds = self.bounds.get_value().astype(jnp.float32)
        return jnp.clip(self.linear(jnp.clip(x, *bounds[:2])), *bounds[2:])


class ClippedAttention(nnx.Module):
    """Attention among patches, with unscaled scores. Each half of a head is rotated by one axis.

    Args:
        projections: Of the queries, the keys, the values and the output.
        norms: Of each head of the first three.
    """

    def __init__(self, projections: Sequence[Clipped], norms: Sequence[Norm], rotary: Rotary) -> None:
        self.projections, self.norms, self.rotary = nnx.List(projections), nnx.List(norms), rotary

    def __call__(
        self, x: Array, positions: Array, mask: Array, cache: None, extras: Extras, visit: Visit = NO_VISIT
    ) -> tuple[Array, None]:
        coordinates: Any = extras.coordinates
        pairs = zip(self.projections, self.norms, strict=False)
        queries, keys, values = (norm(linear(x).reshape(*mask.shape, -1, norm.width)) for linear, norm in pairs)

        def rotated(heads: Array) -> Array:
            halves = enumerate(jnp.split(heads, 2, axis=-1))
            return jnp.concatenate([self.rotary(half, coordinates[..., axis]) for axis, half in halves], axis=-1)

        out = self.projections[3]
        itself = SourceCache.of(rotated(keys)[:, 0], values[:, 0], mask[:, 0], dtype=out.linear.dtype)
        return out(itself.attend(rotated(queries), scale=1.0).reshape(*mask.shape, -1)), None


class ClippedFeedForward(nnx.Module):
    def __init__(self, gate: Clipped, up: Clipped, down: Clipped, activation: str) -> None:
        self.gate, self.up, self.down, self.activation = gate, up, down, activation_named(activation)

    def __call__(self, x: Float[Array, "*rows width"], visit: Visit = NO_VISIT) -> Float[Array, "*rows width"]:
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Gemma4Encoder(ImageEncoder):
    """Each patch comes with its column and its row, which are -1 for padding. Squares of patches are averaged.

    Args:
        places: A table of vectors for the columns and one for the rows, each as one row.
        standard: What is subtracted from the averages, and what they are then multiplied by.
        sees_ahead: Whether an image's tokens see each other in the decoder.
    """

    needed: ClassVar[Mapping[str, int]] = {"pixel_values": 3, "image_position_ids": 3}

    def __init__(
        self,
        token_id: int,
        blocks: Sequence[Block],
        patch: Linear,
        places: Stored,
        pool: int,
        standard: Stored | None,
        projector: tuple[Norm, Linear],
        *,
        sees_ahead: bool,
    ) -> None:
        super().__init__(token_id, blocks)
        self.patch, self.places, self.standard = patch, parameter(places), parameter(standard)
        self.norm, self.projection = projector
        self.pool, self.sees_ahead = pool, sees_ahead

    def split(self, images: Arrays) -> list[tuple[Arrays, int]]:
        self._check(images)
        places, most = images["image_position_ids"], self.places.get_value().shape[1] // self.norm.width
        if places.max(initial=0) >= most:
            raise ValueError(f"image_position_ids holds {places.max()}, and position_embedding_size is {most}")
        counts = (places >= 0).all(axis=-1).sum(axis=-1) // self.pool**2
        return [({name: x[at : at + 1] for name, x in images.items()}, int(count)) for at, count in enumerate(counts)]

    def embed(self, images: Arrays) -> Patches:
        self._check(images)
        places, tables = images["image_position_ids"], self.places.get_value().reshape(2, -1, self.norm.width)
        x = self.patch(2 * images["pixel_values"].astype(jnp.float32) - 1)
        x += tables[0, places[..., 0]].astype(jnp.float32) + tables[1, places[..., 1]]
        return Patches(x[:, None], (places >= 0).all(axis=-1)[:, None], Extras(coordinates=places[:, None]))

    def project(self, images: Arrays, outputs: list[Float[Array, "images patches width"]]) -> ImageVectors:
        places, most = images["image_position_ids"], outputs[0].shape[1] // self.pool**2
        is_real, columns = (places >= 0).all(axis=-1), (places[..., 0].max(axis=1, keepdims=True) + 1) // self.pool
        square = jnp.where(is_real, places[..., 0] // self.pool + columns * (places[..., 1] // self.pool), -1)
        x = jnp.einsum("ipt,ipw->itw", jax.nn.one_hot(square, most), outputs[0], precision="highest")
        x *= self.norm.width**0.5 / self.pool**2
        if self.standard is not None:
            mean, scale = self.standard.get_value().reshape(2, -1)
            x = (x - mean) * scale
        ahead = (is_real.sum(axis=1, keepdims=True) // self.pool**2 - 1 - jnp.arange(most)).ravel()
        vectors = self.projection(self.norm(x.reshape(-1, self.norm.width)))
        return ImageVectors(vectors, ahead >= 0, ahead=ahead if self.sees_ahead else None)

    def _check(self, images: Arrays) -> None:
        pixels = images["pixel_values"]
        require_shape("pixel_values", pixels, (None, None, self.patch.weight.get_value().shape[1]))
        require_shape("image_position_ids", images["image_position_ids"], (*pixels.shape[:2], 2))
        if pixels.shape[1] % self.pool**2:
            raise ValueError(f"pixel_values has {pixels.shape[1]} patches, which do not make squares of {self.pool}")
