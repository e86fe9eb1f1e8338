"""The cache of a layer that attends to all of its past."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxgen._core.pytree import take_hypotheses
from jaxgen.models._caches.attention import AttentionCache
from jaxgen.models._kernels.segments import Segment

_WIDEST_MASKED_BEAM = 8
"""Up to this width, beams see their ancestors through a mask, which copies nothing but multiplies the arithmetic."""


class FullCache(AttentionCache):
    """One attention layer's keys and values for every position, and the attention that reads them.

    A prompt is held once, however many hypotheses go on from it, and so is a prefix that a batch shares. A token's slot
    follows from its position, so feeding a position again replaces it.
    """

    @classmethod
    def empty(cls, *, batch: int, slots: int, heads: int, head_size: int, dtype: DTypeLike = jnp.float32) -> Self:
        """A cache for `batch` prompts of up to `slots` tokens. `heads` counts key-value heads."""
        zeros = jnp.zeros((batch, heads, 1, slots, head_size), dtype)
        return cls(zeros, zeros, jnp.zeros(batch, jnp.int32), None, None, None)

    def fork(self, width: int, slots: int, reorders: bool) -> AttentionCache:
        if width == 1 == self._keys.shape[2]:
            keys, values = (jnp.pad(x, ((0, 0),) * 3 + ((0, slots), (0, 0))) for x in (self._keys, self._values))
            return self.replace(_keys=keys, _values=values)
        if not reorders or width > _WIDEST_MASKED_BEAM:
            return super().fork(width, slots, reorders)
        ancestors = jnp.zeros((len(self._length), width, slots * width), bool)
        return _BeamCache(**vars(super().fork(1, slots * width, reorders)), _ancestors=ancestors)

    def _owned(self, end: Int[Array, " batch"]) -> Segment:
        # Constants where they can be, so that a step spends no kernel on them.
        slots, visible = np.arange(self._slots, dtype=np.int32)[None], np.ones((1, 1, self._slots), bool)
        positions = jnp.asarray(slots) if self._start is None else self._start[:, None] + slots
        return Segment(self._keys, self._values, positions, jnp.asarray(visible), self._filled(end))

    def _extended(
        self, keys: Array, values: Array, positions: Array, mask: Array, end: Array
    ) -> tuple[Self, list[Segment]]:
        slots = positions - self._first[:, None, None]
        if keys.shape[3] < self._slots:
            cache = self._written(keys, values, slots, mask)
            return cache, [cache._owned(end)]
        # Each slot fetches its token. For a scatter, XLA would make every layer's empty cache at the start of a pass
        # that keeps none of them: 780 MB against 300 for scoring 8 x 1024 tokens with GPT-2.
        source = jnp.arange(self._slots) - slots[..., :1]
        is_new = (source >= 0) & jnp.take_along_axis(mask, source, axis=2, mode="clip")
        source, is_new = source[:, None, :, :, None], is_new[:, None, :, :, None]
        cache = self.replace(
            _keys=jnp.where(is_new, jnp.take_along_axis(keys, source, axis=3, mode="clip"), self._keys),
            _values=jnp.where(is_new, jnp.take_along_axis(values, source, axis=3, mode="clip"), self._values),
        )
        return cache, [cache._owned(end)]


class _BeamCache(AttentionCache):
    """A prompt's few beams write side by side into one row of slots, so following a parent moves no key or value."""

    _ancestors: Bool[Array, "batch beams slots"]  # The slots in each beam's own past.

    def fork(self, width: int, slots: int, reorders: bool) -> AttentionCache:
        raise ValueError("this cache has been forked already")

    def follow(self, parents: Int[Array, "batch n"]) -> Self:
        return self.replace(_ancestors=take_hypotheses(self._ancestors, parents))

    def _extended(
        self, keys: Array, values: Array, positions: Array, mask: Array, end: Array
    ) -> tuple[Self, list[Segment]]:
        batch, heads, width, _, size = keys.shape
        slots = (positions - self._first[:, None, None]) * width + jnp.arange(width)[:, None]
        ancestors = self._ancestors | (mask[..., None] & (slots[..., None] == jnp.arange(self._slots))).any(axis=2)
        keys, values = (x.reshape(batch, heads, 1, -1, size) for x in (keys, values))
        cache = self._written(keys, values, slots.reshape(batch, 1, -1), mask.reshape(batch, 1, -1))
        held = self._first[:, None] + jnp.arange(self._slots) // width
        filled = jnp.clip((end - self._first) * width, 0, self._slots)
        return cache.replace(_ancestors=ancestors), [Segment(cache._keys, cache._values, held, ancestors, filled)]
