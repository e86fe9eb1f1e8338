"""The two ways in which one layer's pages lie in memory."""

from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.pytree import PyTree
from jaxgen.models._kernels.int8_vectors import Vectors

KeysValues: TypeAlias = tuple[Vectors, Vectors]
"""Each is `[pages or rows, kv_heads, 1, slots, size]`."""


class Pages(PyTree):
    """Keys and values in two arrays, each `[pages, kv_heads, 1, slots, size]`."""

    keys: Vectors
    values: Vectors

    @property
    def shapes(self) -> KeysValues:
        """Something with the shapes and the dtypes of the keys and of the values."""
        return self.keys, self.values

    def take(self, index: Int[Array, "runs width"]) -> KeysValues:
        """The slots of each run's pages, in turn."""

        def joined(held: Array) -> Array:
            taken = held.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return jnp.moveaxis(taken, 1, 3).reshape(len(index), held.shape[1], 1, -1, held.shape[-1])

        return jax.tree.map(joined, (self.keys, self.values))

    def written(self, new: KeysValues, targets: Int[Array, "rows new"], positions: Int[Array, "rows new"]) -> Self:
        """With each new token in its target page, unless that is -1."""
        pages, heads, _, size, _ = self.keys.shape
        targets = _dropped_apart(targets, pages)

        def written(held: Array, part: Array) -> Array:
            # One index for each head, for the reason given in `AttentionCache._written`.
            at = held.at[targets[:, None], np.arange(heads)[:, None], 0, positions[:, None] % size]
            return at.set(part[:, :, 0], mode="drop", unique_indices=True, wrap_negative_indices=False)

        return type(self)(*jax.tree.map(written, (self.keys, self.values), new))


class InterleavedPages(PyTree):
    """The layout of the TPU's kernel, in which each head's key is followed by its value.

    The second axis has an index for each shard of `"model"`, since that is the axis which a mesh divides.
    """

    both: Float[Array, "pages shards slots twice_the_heads size"]

    @classmethod
    def of(cls, new: KeysValues, shards: int) -> Self:
        count, _, _, slots, size = new[0].shape
        pairs = jnp.concatenate(jax.tree.leaves(new), axis=2)
        return cls(pairs.reshape(count, shards, -1, slots, size).swapaxes(2, 3))

    @property
    def shapes(self) -> KeysValues:
        pages, shards, slots, twice_the_heads, size = self.both.shape
        keys = jax.ShapeDtypeStruct((pages, shards * twice_the_heads // 2, 1, slots, size), self.both.dtype)
        return keys, keys  # type: ignore[return-value]

    def take(self, index: Int[Array, "runs width"]) -> KeysValues:
        taken = self.both.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        pairs = taken.transpose(0, 2, 4, 1, 3, 5).reshape(len(index), self.shapes[0].shape[1], 2, -1, taken.shape[-1])
        return pairs[:, :, :1], pairs[:, :, 1:]

    def written(self, new: KeysValues, targets: Int[Array, "rows new"], positions: Int[Array, "rows new"]) -> Self:
        pages, shards, size, _, _ = self.both.shape
        at = self.both.at[_dropped_apart(targets, pages), :, positions % size]
        tokens = self.of(new, shards).both.swapaxes(1, 2)
        return type(self)(at.set(tokens, mode="drop", unique_indices=True, wrap_negative_indices=False))


Pool: TypeAlias = Pages | InterleavedPages


def _dropped_apart(targets: Array, pages: int) -> Array:
    """Replaces each -1 by another index past the end, so that all stay unique."""
    return jnp.where(targets < 0, pages + np.arange(targets.size).reshape(targets.shape), targets)
