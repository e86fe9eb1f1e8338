"""The ways in which a transformer knows where a token is."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen.models._layers import Embedding


class LearnedPositions(nnx.Module):
    """A table with one vector per position, after `offset` unused rows. A `frozen` one gets no gradient."""

    def __init__(self, name: str, positions: int, width: int, offset: int = 0, *, frozen: bool = False) -> None:
        self.table, self.offset, self.frozen = Embedding(name, positions + offset, width), offset, frozen

    def __call__(self, positions: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
        vectors = self.table(positions + self.offset)
        return jax.lax.stop_gradient(vectors) if self.frozen else vectors


@dataclasses.dataclass(frozen=True)
class SinusoidalPositions:
    """Fixed waves, with the sines in the first half of the vector and the cosines in the second."""

    positions: int
    width: int

    def __call__(self, positions: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
        # A table, since float32 angles would be off by 1e-4 at position 1000.
        angles = np.arange(self.positions)[:, None] / 10000 ** (np.arange(0, self.width, 2) / self.width)
        table = np.concatenate([np.sin(angles), np.cos(angles[:, : self.width // 2])], axis=1).astype(np.float32)
        return jnp.take(table, positions, axis=0, mode="clip")


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotary position embedding (Su et al. 2021). Dimension i of a head is paired with dimension i + half."""

    frequencies: tuple[float, ...]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], head_size: int) -> Self:
        """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
        rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
        kind = rope.get("rope_type", rope.get("type", "default"))
        if rope.get("partial_rotary_factor") not in (None, 1):
            raise ValueError(f"partial_rotary_factor={rope['partial_rotary_factor']} is not supported")
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        frequencies = 1 / np.float32(rope.get("rope_theta", 10000.0)) ** exponents
        if kind == "linear":
            frequencies = frequencies / rope["factor"]
        elif kind == "llama3":
            # Slow waves are stretched by `factor`, fast ones are kept, and those between are blended.
            turns = (
                rope.get("original_max_position_embeddings", rope["max_position_embeddings"]) * frequencies / math.tau
            )
            kept = np.clip(
                (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
            )
            frequencies = frequencies * (kept + (1 - kept) / rope["factor"])
        elif kind != "default":
            raise ValueError(f"the RoPE type {kind!r} is not supported; these are: default, linear, llama3")
        return cls(tuple(frequencies.tolist()))

    def __call__(self, x: Float[Array, "*rows heads size"], positions: Int[Array, "*rows"]) -> Array:
        angles = positions[..., None, None] * jnp.asarray(self.frequencies, jnp.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        low, high = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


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
