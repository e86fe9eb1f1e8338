"""Position encodings that are added to the embeddings or to the attention scores."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen.models._layers.basic import Embedding


class LearnedPositions(nnx.Module):
    """A table with one vector per position, after `offset` unused rows. A `frozen` one gets no gradient."""

    def __init__(self, name: str, positions: int, width: int, offset: int = 0, *, frozen: bool = False) -> None:
        self.table, self.offset, self.frozen = Embedding(name, positions + offset, width), offset, frozen

    def __call__(self, positions: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
        vectors = self.table(positions + self.offset)
        return jax.lax.stop_gradient(vectors) if self.frozen else vectors


@dataclasses.dataclass(frozen=True)
class SinusoidalPositions:
    """Sinusoidal position embeddings, with the sines in the first half of the vector and the cosines in the second.

    The sinusoid at index `span` has 10,000 times the wavelength of the first, and positions count from `offset`.
    """

    positions: int
    width: int
    span: float
    offset: int = 0

    def __call__(self, positions: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
        # A table, since float32 angles would be off by 1e-4 at position 1000.
        angles = (self.offset + np.arange(self.positions))[:, None] / 10000 ** (np.arange(self.width / 2) / self.span)
        table = np.concatenate([np.sin(angles), np.cos(angles[:, : self.width // 2])], axis=1).astype(np.float32)
        return jnp.take(table, positions, axis=0, mode="clip")


class RelativeBias(nnx.Module):
    """T5's attention bias: a learned number per head for each bucket of distances, which widen logarithmically."""

    def __init__(self, name: str, buckets: int, max_distance: int, heads: int, *, bidirectional: bool) -> None:
        self.table = Embedding(name, buckets, heads)
        self.buckets, self.max_distance, self.bidirectional = buckets, max_distance, bidirectional

    def __call__(self) -> Float[Array, "distances heads"]:
        """The bias for a key at each offset from its query, from `-max_distance` to `max_distance`."""
        offset = np.arange(-self.max_distance, self.max_distance + 1)
        buckets = self.buckets // 2 if self.bidirectional else self.buckets
        distance = np.abs(offset) if self.bidirectional else np.maximum(-offset, 0)
        exact = buckets // 2
        ratio = np.maximum(distance, 1).astype(np.float32) / np.float32(exact)
        # In float32 and in this order, so that distances on the edge of a bucket fall where they did in training.
        far = exact + (np.log(ratio) / np.float32(math.log(self.max_distance / exact)) * (buckets - exact)).astype(int)
        bucket = np.where(distance < exact, distance, np.minimum(far, buckets - 1))
        return self.table(jax.numpy.asarray(bucket + buckets * (self.bidirectional & (offset > 0))))
