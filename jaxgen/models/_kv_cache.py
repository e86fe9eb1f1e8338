"""The key-value cache of a transformer."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._buckets import power_of_two
from jaxgen._mesh import DATA, MODEL, mesh_of, pad_rows, place
from jaxgen._model import Cache
from jaxgen._pytree import PyTree, static, take_hypotheses
from jaxgen.models._attend import Pattern, Segment, attend

_WIDEST_MASKED_BEAM = 8
"""Up to this width, beams see their ancestors through a mask, which copies nothing but multiplies the arithmetic."""

_FIRST_SPAN = 128
"""The fewest entries that are worth a branch of their own."""


class _Layer(PyTree):
    keys: Float[Array, "batch heads n slots size"]
    values: Float[Array, "batch heads n slots size"]
    prompt: tuple[Array, Array] | None = None  # Keys and values that all of a prompt's hypotheses share.
    source: Segment | None = None


class KVCache(Cache):
    """Keys and values for each attention layer, and the attention that reads them.

    A prompt is held once, however many hypotheses go on from it. A token's slot follows from its position, so the
    cache counts nothing, and feeding a position again replaces it.
    """

    _layers: tuple[_Layer, ...]
    _length: Int[Array, " batch"]  # The tokens read before the fork. Shared ones end, and owned ones start, here.
    # Narrow beams write side by side into one row, slot by slot. This marks the entries in each beam's own past.
    _ancestors: Bool[Array, "batch n slots*n"] | None = None
    _forked: bool = static(default=True)

    @classmethod
    def empty(
        cls, *, layers: int, batch: int, slots: int, heads: int, head_size: int, dtype: Any = jnp.float32
    ) -> Self:
        """The cache for `Model.init_cache` to return. `heads` counts key-value heads."""
        zeros = jnp.zeros((batch, heads, 1, slots, head_size), dtype)
        return cls((_Layer(zeros, zeros),) * layers, jnp.zeros(batch, jnp.int32), _forked=False)

    def attend(
        self,
        layer: int,
        queries: Float[Array, "batch n new heads size"],
        keys: Float[Array, "batch n new kv_heads size"],
        values: Float[Array, "batch n new kv_heads size"],
        positions: Int[Array, "batch n new"],
        mask: Bool[Array, "batch n new"],
        *,
        scale: float | None = None,
        window: int | None = None,
    ) -> tuple[Float[Array, "batch n new heads size"], Self]:
        """Stores a layer's new keys and values, and returns causal attention over its past, and the new cache.

        Args:
            layer: The layer's index.
            queries: With a multiple of the key-value heads.
            keys: Of the new tokens.
            values: Of the new tokens.
            positions: As the model was given them.
            mask: As the model was given it.
            scale: Multiplies the scores; by default `size ** -0.5`.
            window: A query sees only this many of the latest tokens, itself included.
        """
        queries = queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
        cache = self._only(layer)._write(keys, values, positions, mask)
        mixed = cache._read(queries, positions, mask, Pattern(causal=True, window=window))
        return mixed.astype(queries.dtype), self._with(layer, cache)

    def fork(self, width: int, slots: int, reorders: bool) -> Self:
        masked = reorders and 1 < width <= _WIDEST_MASKED_BEAM

        def forked(layer: _Layer) -> _Layer:
            batch, heads, _, held, size = layer.keys.shape
            if width == 1:
                widths = ((0, 0), (0, 0), (0, 0), (0, slots), (0, 0))
                return layer.replace(keys=jnp.pad(layer.keys, widths), values=jnp.pad(layer.values, widths))
            zeros = jnp.zeros(
                (batch, heads, *((1, slots * width) if masked else (width, slots)), size), layer.keys.dtype
            )
            return _Layer(zeros, zeros, (layer.keys, layer.values) if held else None, layer.source)

        ancestors = jnp.zeros((len(self._length), width, slots * width), bool) if masked else None
        return type(self)(tuple(map(forked, self._layers)), self._length, ancestors)._placed(mesh_of(self))

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        return self  # Later slots are hidden from earlier positions, and overwritten before they are reached.

    def follow(self, parents: Int[Array, "batch n"]) -> Self:
        parents = pad_rows(parents, len(self._length))
        if self._ancestors is not None:
            return self.replace(_ancestors=take_hypotheses(self._ancestors, parents))
        if parents.shape[1] == 1:
            return self
        move = functools.partial(jax.vmap(lambda parents, owned: owned[:, parents]), parents)
        return self.replace(_layers=tuple(x.replace(keys=move(x.keys), values=move(x.values)) for x in self._layers))

    def _placed(self, mesh: Any) -> Self:
        """Splits prompts over the mesh's data axis, and heads over its model axis."""
        return jax.tree.map(lambda leaf: place(mesh, leaf, DATA, MODEL if leaf.ndim == 5 else None), self)

    def _only(self, layer: int) -> Self:
        """The view of one layer. It has the same structure for each, so a block is traced once."""
        return self.replace(_layers=(self._layers[layer],))

    def _with(self, layer: int, view: Self) -> Self:
        return view.replace(_layers=(*self._layers[:layer], *view._layers, *self._layers[layer + 1 :]))

    def _with_sources(self, sources: list[Segment]) -> Self:
        return self.replace(_layers=tuple(x.replace(source=s) for x, s in zip(self._layers, sources, strict=True)))

    @property
    def _start(self) -> Int[Array, " batch"]:
        """The position of the first slot that each hypothesis owns."""
        return jnp.zeros_like(self._length) if self._layers[0].prompt is None else self._length

    @property
    def _stride(self) -> int:
        """How many entries of a row belong to one position."""
        return 1 if self._ancestors is None else self._ancestors.shape[1]

    def _write(self, keys: Array, values: Array, positions: Array, mask: Array) -> Self:
        (layer,) = self._layers
        # A masked value still meets a weight of 0, and 0 * NaN would reach hypotheses that never saw it. A masked key
        # does not, so the key carries the NaN instead.
        finite = jnp.isfinite(values := values.astype(layer.values.dtype))
        keys, values = jnp.where(finite, keys, jnp.nan).astype(layer.keys.dtype), jnp.where(finite, values, 0)
        capacity, ancestors, length = layer.keys.shape[3], self._ancestors, self._length
        slots = positions - self._start[:, None, None]
        slots = jnp.where(mask, slots * self._stride + jnp.arange(self._stride, dtype=jnp.int32)[:, None], capacity)
        if ancestors is not None:
            ancestors |= (slots[..., None] == jnp.arange(capacity)).any(axis=2)
            keys, values, slots = (x.reshape(len(x), 1, -1, *x.shape[3:]) for x in (keys, values, slots))
        if not self._forked:
            length = jnp.maximum(length, jnp.where(mask, positions + 1, 0).max(axis=(1, 2)))
        layer = layer.replace(keys=_put(layer.keys, keys, slots), values=_put(layer.values, values, slots))
        return self.replace(_layers=(layer,), _length=length, _ancestors=ancestors)

    def _read(self, queries: Array, positions: Array, mask: Array, pattern: Pattern) -> Array:
        """Attends over the shortest of a few spans that holds every filled slot, so a large budget costs nothing."""
        capacity = self._layers[0].keys.shape[3] // self._stride
        first = power_of_two(_FIRST_SPAN // self._stride)
        spans = [first << i for i in range(capacity.bit_length()) if 2 * (first << i) <= capacity]
        spans = [span for span in spans if span >= queries.shape[2]]

        def within(span: int) -> Array:
            return attend(queries, positions, self._segments(span), pattern)

        if not spans:
            return within(capacity)
        filled = jnp.where(mask, positions - self._start[:, None, None] + 1, 0).max()
        branches = [functools.partial(within, span) for span in (*spans, capacity)]
        return jax.lax.switch((filled > jnp.asarray(spans)).sum(), branches)

    def _segments(self, span: int) -> list[Segment]:
        (layer,) = self._layers
        entries = span * self._stride
        positions = self._start[:, None] + jnp.arange(entries) // self._stride
        visible = jnp.ones((1, 1, entries), bool) if self._ancestors is None else self._ancestors[..., :entries]
        segments = [Segment(layer.keys[:, :, :, :entries], layer.values[:, :, :, :entries], positions, visible)]
        if layer.prompt is not None:
            positions = jnp.arange(layer.prompt[0].shape[3])[None]
            segments.append(Segment(*layer.prompt, positions, (positions < self._length[:, None])[:, None]))
        return segments


def _put(
    held: Float[Array, "batch heads n slots size"], new: Float[Array, "batch n new heads size"], slots: Array
) -> Float[Array, "batch heads n slots size"]:
    """Writes in place, and drops what is aimed past the last slot."""
    new = new.transpose(0, 3, 1, 2, 4)
    if new.shape == held.shape:
        return jnp.where(slots[:, None, :, :, None] < held.shape[3], new, 0)
    # One index per head, even though they are all equal: XLA's CPU compiler turns a scatter with a single index into an
    # update that it then duplicates, copying the whole cache at every step (21 ms against 4 for GPT-2's 1024 slots).
    slots = jnp.broadcast_to(slots[:, None], new.shape[:-1])
    return jax.vmap(jax.vmap(jax.vmap(lambda rows, new, at: rows.at[at].set(new, mode="drop"))))(held, new, slots)
