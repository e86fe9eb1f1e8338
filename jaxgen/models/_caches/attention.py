"""What the caches of self-attention have in common."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.buckets import largest_divisor
from jaxgen._core.mesh import mesh_of, on_mesh
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.visit import NO_VISIT, Visit
from jaxgen.models._kernels import best_groups
from jaxgen.models._kernels.attention import attend
from jaxgen.models._kernels.int8_vectors import Int8Vectors, Vectors
from jaxgen.models._kernels.segments import Pattern, Segment, Sight, weights_by_position

T = TypeVar("T")

_MOVED_AT_ONCE = 32
_LARGEST_VALUE = 2.0**100
"""A larger value counts as infinite, so that no sum of values overflows float32."""


def storable(keys: Array, values: Array, like: Vectors) -> tuple[Vectors, Vectors]:
    """New `[batch, n, new, heads, size]` keys and values, in the form of those in a cache and with the heads second.

    A masked value still meets a weight of 0, and 0 * NaN would reach hypotheses that never saw it. A masked key has no
    such effect, so the key carries the NaN instead.
    """
    finite = jnp.abs(values := values.astype(like.dtype)) <= min(float(jnp.finfo(like.dtype).max), _LARGEST_VALUE)
    is_sound = finite if keys.shape == values.shape else finite.all(axis=-1, keepdims=True)
    keys, values = jnp.where(is_sound, keys, jnp.nan).astype(like.dtype), jnp.where(finite, values, 0)
    keys, values = keys.transpose(0, 3, 1, 2, 4), values.transpose(0, 3, 1, 2, 4)
    return (Int8Vectors.of(keys), Int8Vectors.of(values)) if isinstance(like, Int8Vectors) else (keys, values)


def in_int8(empty: T) -> T:
    """The same tree of empty caches, with the keys and values of self-attention in 8 bits."""

    def narrowed(part: object) -> object:
        return part._mapped(Int8Vectors.zeros_like) if isinstance(part, AttentionCache) else part

    return jax.tree.map(narrowed, empty, is_leaf=lambda part: isinstance(part, AttentionCache | IndexCache))


class IndexCache(Cache):
    """What the indexer of sparse attention remembers. Its keys are neither narrowed to 8 bits nor evicted.

    Attributes:
        keys: A `FullCache`, or its pages, with one head and values that mean nothing.
        recent: For the latest tokens, what the key of a group is made from.
    """

    keys: Any
    recent: Float[Array, "batch n earlier size"]


class AttentionCache(Cache):
    """One layer's keys and values: those that each hypothesis owns, after those that it shares with others.

    A subclass says how many slots it needs, and which slot holds which position.
    """

    _keys: Vectors  # [batch, heads, n, slots, size], and so are the values.
    _values: Vectors
    _length: Int[Array, " batch"]  # The positions that have been fed.
    _start: Int[Array, " batch"] | None  # The first position that is owned, if it is not 0.
    _of_batch: Segment | None
    _of_prompt: Segment | None

    def attend(
        self,
        queries: Float[Array, "batch n new heads size"],
        keys: Float[Array, "batch n new kv_heads key"],
        values: Float[Array, "batch n new kv_heads value"],
        positions: Int[Array, "batch n new"],
        mask: Bool[Array, "batch n new"],
        *,
        scale: float | None = None,
        window: int | None = None,
        bias: Float[Array, "offsets heads"] | None = None,
        soft_cap: float | None = None,
        visit: Visit = NO_VISIT,
        sinks: Float[Array, " heads"] | None = None,
        latent: bool = False,
        sight: Sight | None = None,
    ) -> tuple[Float[Array, "batch n new heads value"], Self]:
        """Stores the new keys and values, and returns causal attention over the past, and the new cache.

        Args:
            queries: With a multiple of the key-value heads.
            keys: Of the new tokens.
            values: Of the new tokens.
            positions: As the model was given them.
            mask: As the model was given it.
            scale: Multiplies the scores; by default `size ** -0.5`.
            window: A query sees only this many of the latest tokens, itself included.
            bias: Added to the scores. Row `len(bias) // 2 + d` is for a key `d` positions after its query, and the
                first row serves all that are further back.
            soft_cap: Scores become `soft_cap * tanh(scores / soft_cap)`, before the bias.
            visit: The block's, in `Model.call_sites`. It is offered the attention weights, as the site `"pattern"`.
            sinks: One more score for each head, which takes its share of the softmax and has no value.
            latent: Whether a token's whole key is its value followed by `keys`, as in latent attention. The part that
                they have in common is then stored once.
            sight: Which keys each query sees, if those are not just the ones up to its own.
        """
        queries = queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
        cache, segments = self._fed(keys, values, positions, mask, mesh_of(queries))
        pattern = Pattern(True, self._window(window), bias, soft_cap, sinks, latent, sight)
        pattern = pattern.under(visit, queries.shape[3])
        if wanted := visit.keys_wanted("pattern"):
            visit("pattern", weights_by_position(queries, positions, segments, pattern, wanted))
        mixed = attend(queries, positions, segments, pattern)
        return mixed[..., : values.shape[-1]].astype(queries.dtype), cache

    def _best_groups(
        self, queries: Array, keys: Array, positions: Array, mask: Array, budget: best_groups.Budget
    ) -> tuple[Sight, Self]:
        """For an indexer: stores its keys, and finds the groups that each query is to see."""
        cache, segments = self._fed(keys, keys[..., :1], positions, mask, mesh_of(queries))
        return best_groups.in_segments(queries, positions, segments, budget), cache

    def _fed(self, keys: Array, values: Array, positions: Array, mask: Array, mesh: Any) -> tuple[Self, list[Segment]]:
        """The cache with the new tokens in it, and all that their queries read."""
        end = jnp.where(mask, positions + 1, 0).max(axis=(1, 2))
        cache, owned = self._extended(storable(keys, values, self._keys), positions, mask, end)
        return on_mesh(mesh, cache.replace(_length=jnp.maximum(self._length, end))), [*self._shared, *owned]

    def fork(self, width: int, slots: int, reorders: bool) -> "AttentionCache":
        if self._keys.shape[2] > 1 or self._of_prompt is not None:
            raise ValueError("this cache has been forked already")
        batch = len(self._length)
        return self._afresh(batch, width, slots).replace(_of_prompt=self._frozen() if self._slots else None)

    def follow(self, parents: Int[Array, "batch n"]) -> Self:
        if parents.shape[1] == 1:
            return self
        # Only the filled slots are moved, so that a budget that is not used costs nothing.
        size = largest_divisor(self._slots, _MOVED_AT_ONCE)

        def move(index: Array, held: Array) -> Array:
            part = jax.lax.dynamic_slice_in_dim(held, index * size, size, axis=3)
            moved = jax.vmap(lambda owned, parents: owned[:, parents])(part, parents)
            return jax.lax.dynamic_update_slice_in_dim(held, moved, index * size, axis=3)

        count = -(-self._filled(self._length).max() // size)
        return self._mapped(lambda held: jax.lax.fori_loop(0, count, move, held))

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        # Later slots are hidden from earlier positions, and overwritten before they are reached.
        return self.replace(_length=jnp.minimum(self._length, lengths))

    def take(self, rows: Int[Array, " rows"]) -> Self:
        taken = Cache.take(self.replace(_of_batch=None), rows)
        return on_mesh(mesh_of(self), taken.replace(_of_batch=self._of_batch))

    def place(self, row: Int[Array, ""] | int, other: Self) -> Self:
        placed = Cache.place(self.replace(_of_batch=None), row, other.replace(_of_batch=None))
        return on_mesh(mesh_of(other), placed.replace(_of_batch=self._of_batch))

    def share_prefix(self, empty: Self, slots: int) -> Self:
        return self._afresh(len(empty._length), 1, slots).replace(_of_batch=on_mesh(mesh_of(self), self._frozen()))

    def with_more_slots(self, slots: int) -> Self:
        return self._mapped(lambda x: jnp.pad(x, ((0, 0),) * 3 + ((0, slots), (0, 0))))

    @property
    def _held(self) -> tuple[Vectors, Vectors]:
        return self._keys, self._values

    def _mapped(self, function: Callable[..., object], *others: tuple[Vectors, Vectors]) -> Self:
        """Applies a function to each array of the keys and the values, and to its like in the others."""
        keys, values = jax.tree.map(function, self._held, *others)
        return self.replace(_keys=keys, _values=values)

    @property
    def _slots(self) -> int:
        return self._keys.shape[3]

    @property
    def _shared(self) -> list[Segment]:
        return [segment for segment in (self._of_batch, self._of_prompt) if segment is not None]

    @property
    def _first(self) -> Int[Array, " batch"]:
        return jnp.zeros_like(self._length) if self._start is None else self._start

    def _filled(self, end: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """How many slots are in use once the positions before `end` are in."""
        return jnp.clip(end - self._first, 0, self._slots)

    def _afresh(self, batch: int, width: int, slots: int) -> Self:
        """A cache that owns nothing yet, and goes on from where this one ends."""
        shape = batch, self._keys.shape[1], width, slots
        keys, values = jax.tree.map(lambda x: jnp.zeros((*shape, x.shape[-1]), x.dtype), self._held)
        length = jnp.broadcast_to(self._length, batch)
        keys, values, length = on_mesh(mesh_of(self), (keys, values, length))
        return self.replace(_keys=keys, _values=values, _length=length, _start=length)

    def _frozen(self) -> Segment:
        """What the cache owns, for others to share."""
        segment = self._owned(self._length)
        positions = jnp.broadcast_to(segment.positions, (len(self._length), self._slots))
        return segment.replace(
            positions=positions, visible=segment.visible & (positions < self._length[:, None])[:, None]
        )

    def _window(self, asked: int | None) -> int | None:
        return asked

    def _owned(self, end: Int[Array, " batch"]) -> Segment:
        """The slots, as they are once the positions before `end` are in."""
        raise NotImplementedError

    def _extended(
        self, new: tuple[Vectors, Vectors], positions: Array, mask: Array, end: Array
    ) -> tuple[Self, list[Segment]]:
        """The cache with the new tokens in it, and the segments that their queries read beside the shared ones."""
        raise NotImplementedError

    def _written(
        self, new: tuple[Vectors, Vectors], slots: Int[Array, "batch n new"], mask: Bool[Array, "batch n new"]
    ) -> Self:
        slots = jnp.where(mask & (slots >= 0), slots, self._slots + jnp.arange(slots.shape[-1]))
        # One index per head, even though they are all equal: XLA's CPU compiler turns a scatter with a single index
        # into an update that it then duplicates, copying the whole cache at every step (21 ms against 4 for GPT-2's
        # 1024 slots).
        slots = jnp.broadcast_to(slots[:, None], new[0].shape[:-1])

        def put(rows: Array, part: Array, at: Array) -> Array:
            return rows.at[at].set(part, mode="drop", unique_indices=True, wrap_negative_indices=False)

        return self._mapped(lambda held, part: jax.vmap(jax.vmap(jax.vmap(put)))(held, part, slots), new)
