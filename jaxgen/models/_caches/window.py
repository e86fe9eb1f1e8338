"""The cache of a layer with a sliding window."""

from typing import Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxgen._core.arguments import whole_number
from jaxgen._core.pytree import static
from jaxgen.models._caches.attention import AttentionCache
from jaxgen.models._kernels.int8_vectors import Vectors
from jaxgen.models._kernels.segments import Segment


class WindowCache(AttentionCache):
    """Like `FullCache`, for a layer whose queries see only the latest `window` tokens, themselves included.

    It is a ring of that many slots, so it does not grow with the sequence. Once the ring has wrapped, a prefix that
    holds it can be truncated by one token at most.
    """

    _oldest: Int[Array, " batch"]  # The positions before this one have been overwritten.
    window: int = static()

    @classmethod
    def empty(
        cls, *, window: int, batch: int, slots: int, heads: int, head_size: int, dtype: DTypeLike = jnp.float32
    ) -> Self:
        """A cache for `batch` prompts of up to `slots` tokens. `heads` counts key-value heads."""
        window = whole_number("window", window, 1)
        zeros, none = jnp.zeros((batch, heads, 1, min(slots, window), head_size), dtype), jnp.zeros(batch, jnp.int32)
        return cls(zeros, zeros, none, None, None, None, none, window)

    def _afresh(self, batch: int, width: int, slots: int) -> Self:
        return super()._afresh(batch, width, min(slots, self.window)).replace(_oldest=jnp.zeros(batch, jnp.int32))

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        # A row that starts afresh has lost nothing, whatever the ring held before.
        return super().rewind(lengths).replace(_oldest=jnp.where(lengths > 0, self._oldest, 0))

    def with_more_slots(self, slots: int) -> Self:
        return super().with_more_slots(max(0, min(slots, self.window - self._slots)))

    def with_rewind_room(self, tokens: int) -> Self:
        if self._slots < self.window or self._slots == self.window + tokens:
            return self
        size = self.window + tokens
        slots = ((self._positions(self._length, size) - self._first[:, None]) % self._slots)[:, None, None, :, None]
        resized = self._mapped(lambda x: jnp.take_along_axis(x, slots, axis=3))
        return resized.replace(_oldest=jnp.maximum(self._oldest, self._length - size))

    def rewind_limit(self) -> Int[Array, " batch"]:
        return jnp.where(self._oldest > 0, self._oldest + self.window - 1, 0)

    def _window(self, asked: int | None) -> int:
        if asked is not None and asked > self.window:
            raise ValueError(f"window is {asked}, and this WindowCache keeps only {self.window} tokens")
        return self.window if asked is None else asked

    def _positions(self, end: Int[Array, " batch"], size: int) -> Int[Array, "batch size"]:
        """The latest position before `end` that falls on each slot of a ring."""
        last = end[:, None] - 1
        return last - (last - self._first[:, None] - jnp.arange(size)) % size

    def _owned(self, end: Int[Array, " batch"]) -> Segment:
        held = self._positions(end, self._slots)
        return Segment(self._keys, self._values, held, (held >= self._first[:, None])[:, None], self._filled(end))

    def _extended(
        self, new: tuple[Vectors, Vectors], positions: Array, mask: Array, end: Array
    ) -> tuple[Self, list[Segment]]:
        size = self._slots
        # Of more tokens than there are slots, only each hypothesis's last ones are written.
        stays = mask & (positions >= jnp.where(mask, positions + 1, 0).max(axis=2, keepdims=True) - size)
        cache = self._written(new, (positions - self._first[:, None, None]) % size, stays)
        cache = cache.replace(_oldest=jnp.maximum(self._oldest, end - size))
        # A ring that is smaller than the window has a slot for every token that it will be fed.
        if size < self.window or size >= self.window + mask.shape[2] - 1:
            return cache, [cache._owned(end)]
        return cache, [self._owned(positions[:, 0, 0]), Segment(*new, positions[:, 0], mask)]
