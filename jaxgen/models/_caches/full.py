"""The cache of a layer that attends to all of its past: in rows, in a row for all beams, or in pages."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.mesh import mesh_of, on_mesh
from jaxgen._core.pytree import take_hypotheses
from jaxgen._protocols.cache import Cache, PageTable
from jaxgen._protocols.visit import NO_VISIT, Visit
from jaxgen.models._caches.attention import AttentionCache, storable
from jaxgen.models._kernels import best_groups
from jaxgen.models._kernels.int8_vectors import Vectors
from jaxgen.models._kernels.paged.attention import attend_to_pages
from jaxgen.models._kernels.paged.choice import new_pool
from jaxgen.models._kernels.paged.layouts import Pool
from jaxgen.models._kernels.paged.plain import Step
from jaxgen.models._kernels.segments import Pattern, Segment, Sight

_WIDEST_MASKED_BEAM = 8
"""Up to this width, beams see their ancestors through a mask, which copies nothing but multiplies the arithmetic."""


class FullCache(AttentionCache):
    """One attention layer's keys and values for every position, and the attention that reads them.

    A prompt is held once, however many hypotheses go on from it, and so is a prefix that a batch shares. A token's slot
    follows from its position, so feeding a position again replaces it.
    """

    is_pageable: ClassVar[bool] = True

    @classmethod
    def empty(
        cls,
        *,
        batch: int,
        slots: int,
        heads: int,
        head_size: int,
        dtype: DTypeLike = jnp.float32,
        latent_size: int | None = None,
    ) -> Self:
        """A cache for `batch` prompts of up to `slots` tokens. `heads` counts key-value heads.

        For `attend(latent=True)`, `latent_size` is the width of the values, and `head_size` that of the keys' rest.
        """
        keys, values = (
            jnp.zeros((batch, heads, 1, slots, size), dtype) for size in (head_size, latent_size or head_size)
        )
        return cls(keys, values, jnp.zeros(batch, jnp.int32), None, None, None)

    def fork(self, width: int, slots: int, reorders: bool) -> AttentionCache:
        if width == 1 == self._keys.shape[2]:
            return self.with_more_slots(slots)
        if not reorders or width > _WIDEST_MASKED_BEAM:
            return super().fork(width, slots, reorders)
        ancestors = jnp.zeros((len(self._length), width, slots * width), bool)
        return _BeamCache(**vars(super().fork(1, slots * width, reorders)), _ancestors=ancestors)

    def to_pages(self, size: int) -> "PagedCache":
        def cut(held: Array) -> Array:
            batch, heads, _, _, width = held.shape
            pages = held.reshape(batch, heads, 1, -1, size, width)
            return jnp.moveaxis(pages, 3, 1).reshape(-1, heads, 1, size, width)

        return PagedCache(new_pool(self.with_more_slots(-self._slots % size)._mapped(cut)._held))

    def _owned(self, end: Int[Array, " batch"]) -> Segment:
        # Constants where they can be, so that a step spends no kernel on them.
        slots, visible = np.arange(self._slots, dtype=np.int32)[None], np.ones((1, 1, self._slots), bool)
        positions = jnp.asarray(slots) if self._start is None else self._start[:, None] + slots
        return Segment(self._keys, self._values, positions, jnp.asarray(visible), self._filled(end))

    def _extended(
        self, new: tuple[Vectors, Vectors], positions: Array, mask: Array, end: Array
    ) -> tuple[Self, list[Segment]]:
        slots = positions - self._first[:, None, None]
        if mask.shape[2] < self._slots:
            cache = self._written(new, slots, mask)
            return cache, [cache._owned(end)]
        # Each slot fetches its token. For a scatter, XLA would make every layer's empty cache at the start of a pass
        # that keeps none of them: 780 MB against 300 for scoring 8 x 1024 tokens with GPT-2.
        source = jnp.arange(self._slots) - slots[..., :1]
        is_new = (source >= 0) & jnp.take_along_axis(mask, source, axis=2, mode="clip")
        source, is_new = source[:, None, :, :, None], is_new[:, None, :, :, None]
        cache = self._mapped(
            lambda held, part: jnp.where(is_new, jnp.take_along_axis(part, source, axis=3, mode="clip"), held), new
        )
        return cache, [cache._owned(end)]


class _BeamCache(AttentionCache):
    """A prompt's few beams write side by side into one row of slots, so following a parent moves no key or value."""

    _ancestors: Bool[Array, "batch beams slots"]  # The slots in each beam's own past.

    def fork(self, width: int, slots: int, reorders: bool) -> AttentionCache:
        raise ValueError("this cache has been forked already")

    def with_more_slots(self, slots: int) -> Self:
        more = slots * self._ancestors.shape[1]
        return super().with_more_slots(more).replace(_ancestors=jnp.pad(self._ancestors, ((0, 0), (0, 0), (0, more))))

    def follow(self, parents: Int[Array, "batch n"]) -> Self:
        return self.replace(_ancestors=take_hypotheses(self._ancestors, parents))

    def _extended(
        self, new: tuple[Vectors, Vectors], positions: Array, mask: Array, end: Array
    ) -> tuple[Self, list[Segment]]:
        batch, heads, width, _, _ = new[0].shape
        slots = (positions - self._first[:, None, None]) * width + jnp.arange(width)[:, None]
        ancestors = self._ancestors | (mask[..., None] & (slots[..., None] == jnp.arange(self._slots))).any(axis=2)
        new = jax.tree.map(lambda x: x.reshape(batch, heads, 1, -1, x.shape[-1]), new)
        cache = self._written(new, slots.reshape(batch, 1, -1), mask.reshape(batch, 1, -1))
        held = self._first[:, None] + jnp.arange(self._slots) // width
        filled = jnp.clip((end - self._first) * width, 0, self._slots)
        return cache.replace(_ancestors=ancestors), [Segment(cache._keys, cache._values, held, ancestors, filled)]


class PagedCache(Cache):
    """A `FullCache` in the engine's pages."""

    _pool: Pool
    _table: PageTable | None = None

    def with_table(self, table: PageTable | None) -> Self:
        return self.replace(_table=table)

    def to_row(self, length: Int[Array, " 1"]) -> FullCache:
        """The pages in turn, as the cache of one row that holds `length` tokens."""
        keys, values = self._pool.take(jnp.arange(self._pool.shapes[0].shape[0])[None])
        return on_mesh(mesh_of(self), FullCache(keys, values, length, None, None, None))

    def attend(
        self,
        queries: Float[Array, "rows 1 new heads size"],
        keys: Float[Array, "rows 1 new kv_heads key"],
        values: Float[Array, "rows 1 new kv_heads value"],
        positions: Int[Array, "rows 1 new"],
        mask: Bool[Array, "rows 1 new"],
        *,
        scale: float | None = None,
        window: int | None = None,
        bias: Float[Array, "offsets heads"] | None = None,
        soft_cap: float | None = None,
        visit: Visit = NO_VISIT,
        sinks: Float[Array, " heads"] | None = None,
        latent: bool = False,
        sight: Sight | None = None,
    ) -> tuple[Float[Array, "rows 1 new heads value"], Self]:
        """As `FullCache.attend`."""
        assert self._table is not None
        queries = queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
        pattern = Pattern(True, window, bias, soft_cap, sinks, latent, sight).under(visit, queries.shape[3])
        new = storable(keys, values, self._pool.shapes[0])
        wanted = visit.keys_wanted("pattern")
        pool, mixed, weights = attend_to_pages(self._pool, new, queries, positions, mask, self._table, pattern, wanted)
        if weights is not None:
            visit("pattern", weights)
        return mixed[..., : values.shape[-1]].astype(queries.dtype), self.replace(_pool=pool)

    def _best_groups(
        self, queries: Array, keys: Array, positions: Array, mask: Array, budget: best_groups.Budget
    ) -> tuple[Sight, Self]:
        """As `FullCache._best_groups`."""
        assert self._table is not None
        new = storable(keys, keys[..., :1], self._pool.shapes[0])
        step = Step(new, queries, positions, mask, self._table, Pattern(causal=True))
        pool, sight = best_groups.in_pages(self._pool, step, budget)
        return sight, self.replace(_pool=pool)
