"""Attention layers."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxgen._protocols.cache import Cache
from jaxgen._protocols.visit import NO_VISIT, SiteShapes, Visit
from jaxgen.models._caches import FullCache, SourceCache, WindowCache
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Linear, Norm, parameter
from jaxgen.models._layers.extras import Extras
from jaxgen.models._layers.indexer import Indexer
from jaxgen.models._layers.rotary import Rotary


class _WithLengths(Cache):
    """An attention cache, and the length of the text that each row is reading, for a rotation that depends on it."""

    attention: FullCache | WindowCache
    lengths: Int[Array, "batch n"]

    def expect(self, lengths: Int[Array, " batch"]) -> Self:
        return self.replace(lengths=jnp.zeros_like(self.lengths) + lengths[:, None])

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        return self.replace(attention=self.attention.rewind(lengths))


class SelfAttention(nnx.Module):
    """Multi-head or grouped-query attention: causal with a cache, and bidirectional without one.

    Args:
        qkv: The query, key and value projections, fused.
        out: The output projection.
        head_size: The width of a head.
        scale: Multiplies the scores; by default `head_size ** -0.5`.
        rotary: Applied to queries and keys.
        window: The size of a sliding window.
        head_norms: Of the queries and of the keys, before the rotation: of each head, or of all, by the norm's width.
        soft_cap: The bound on the scores.
        gated: Whether each query head is followed by a gate, whose sigmoid multiplies that head's result.
        sinks: One more score for each head, which takes its share of the softmax and has no value.
        query_growth: `(gain, length)`. Queries are multiplied by `1 + gain * log(1 + position // length)`.
    """

    def __init__(
        self,
        qkv: Linear,
        out: Linear,
        head_size: int,
        *,
        scale: float | None = None,
        rotary: Rotary | None = None,
        window: int | None = None,
        head_norms: tuple[Norm, Norm] | None = None,
        soft_cap: float | None = None,
        gated: bool = False,
        sinks: Stored | None = None,
        query_growth: tuple[float, int] | None = None,
    ) -> None:
        self.qkv, self.out = qkv, out
        self.query_norm: Any = head_norms and head_norms[0]
        self.key_norm: Any = head_norms and head_norms[1]
        self.head_size, self.scale = head_size, head_size**-0.5 if scale is None else scale
        self.rotary, self.window, self.soft_cap, self.gated = rotary, window, soft_cap, gated
        self.sinks, self.query_growth = parameter(sinks), query_growth
        qkv.split_outputs(self.kv_heads)
        out.split_inputs()

    @property
    def kv_heads(self) -> int:
        return self.qkv.groups * self.qkv.sizes[1] // self.head_size

    @property
    def site_shapes(self) -> SiteShapes:
        heads = self.qkv.groups * self.qkv.sizes[0] // self.head_size // (1 + self.gated)
        return {"heads": (heads, self.head_size), "pattern": (heads, None)}

    def init_cache(self, batch: int, slots: int) -> Cache:
        heads = self.kv_heads
        sizes = {"batch": batch, "slots": slots, "heads": heads, "head_size": self.head_size, "dtype": self.qkv.dtype}
        cache = FullCache.empty(**sizes) if self.window is None else WindowCache.empty(window=self.window, **sizes)
        needs_lengths = self.rotary is not None and self.rotary.depends_on_length
        return _WithLengths(cache, jnp.zeros((batch, 1), jnp.int32)) if needs_lengths else cache

    def __call__(
        self,
        x: Float[Array, "batch n new width"],
        positions: Int[Array, "#batch #n new"],
        mask: Bool[Array, "batch n new"],
        cache: Any,
        extras: Extras,
        visit: Visit = NO_VISIT,
    ) -> tuple[Float[Array, "batch n new width"], Cache | None]:
        queries, keys, values = (_heads(part, self.head_size) for part in self.qkv.parts(x))
        if self.gated:
            queries, gates = queries[..., ::2, :], queries[..., 1::2, :]
        if self.query_norm is not None:
            queries, keys = _normed(self.query_norm, queries), _normed(self.key_norm, keys)
        own, lengths = (cache.attention, cache.lengths[..., None]) if isinstance(cache, _WithLengths) else (cache, 0)
        if self.rotary is not None and extras.coordinates is not None:
            queries, keys = (self.rotary.by_coordinates(part, extras.coordinates) for part in (queries, keys))
        elif self.rotary is not None:
            queries, keys = self.rotary(queries, positions, lengths), self.rotary(keys, positions, lengths)
        if self.query_growth is not None:
            gain, length = self.query_growth
            queries *= 1 + gain * jnp.log1p(positions // length)[..., None, None]
        options: dict[str, Any] = {"scale": self.scale, "soft_cap": self.soft_cap, "visit": visit}
        options |= {"bias": extras.bias, "sight": extras.sight}
        if own is None:
            itself = SourceCache.of(keys[:, 0], values[:, 0], mask[:, 0], dtype=self.qkv.dtype)
            mixed = itself.attend(queries, positions, site="pattern", **options)
        else:
            sinks = None if self.sinks is None else self.sinks.get_value()
            mixed, own = own.attend(queries, keys, values, positions, mask, sinks=sinks, **options)
        if self.gated:
            mixed *= jax.nn.sigmoid(gates)
        cache = cache.replace(attention=own) if isinstance(cache, _WithLengths) else own
        return self.out(visit("heads", mixed).reshape(*x.shape[:-1], -1)), cache


class IndexedAttention(nnx.Module):
    """Sparse attention: each query sees only the keys that an indexer picks for it."""

    def __init__(self, attention: SelfAttention, indexer: Indexer) -> None:
        self.attention, self.indexer = attention, indexer

    @property
    def rotary(self) -> Rotary | None:
        return self.attention.rotary

    @property
    def site_shapes(self) -> SiteShapes:
        return self.attention.site_shapes

    def init_cache(self, batch: int, slots: int) -> tuple[Cache, Cache]:
        return self.attention.init_cache(batch, slots), self.indexer.init_cache(batch, slots)

    def __call__(
        self, x: Array, positions: Array, mask: Array, cache: Any, extras: Extras, visit: Visit = NO_VISIT
    ) -> tuple[Float[Array, "batch n new width"], tuple[Cache | None, Cache]]:
        sight, index = self.indexer(x, positions, mask, cache[1], extras.coordinates)
        update, own = self.attention(x, positions, mask, cache[0], extras.replace(sight=sight), visit)
        return update, (own, index)


class CrossAttention(nnx.Module):
    """Attention from a decoder to its source, whose keys and values are computed once per prompt."""

    def __init__(self, query: Linear, kv: Linear, out: Linear, head_size: int, *, scale: float | None = None) -> None:
        self.query, self.kv, self.out = query, kv, out
        self.head_size, self.scale = head_size, head_size**-0.5 if scale is None else scale
        for linear in (query, kv):
            linear.split_outputs(query.weight.get_value().shape[0] // head_size)
        out.split_inputs()

    @property
    def site_shapes(self) -> SiteShapes:
        heads = self.query.groups * self.query.sizes[0] // self.head_size
        return {"cross_heads": (heads, self.head_size), "cross_pattern": (heads, None)}

    def remember(self, encoded: Float[Array, "batch length width"], mask: Bool[Array, "batch length"]) -> SourceCache:
        keys, values = (_heads(part, self.head_size) for part in self.kv.parts(encoded))
        return SourceCache.of(keys, values, mask, dtype=self.kv.dtype)

    def __call__(self, x: Float[Array, "batch n new width"], source: SourceCache, visit: Visit = NO_VISIT) -> Array:
        mixed = source.attend(_heads(self.query(x), self.head_size), scale=self.scale, visit=visit)
        return self.out(visit("cross_heads", mixed).reshape(*x.shape[:-1], -1))


def _normed(norm: Norm, heads: Float[Array, "*rows heads size"]) -> Float[Array, "*rows heads size"]:
    return norm(heads.reshape(*heads.shape[:-2], -1, norm.width)).reshape(heads.shape)


def _heads(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], -1, size)
