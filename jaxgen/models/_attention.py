"""Attention layers."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxgen.models._caches import FullCache, SourceCache, WindowCache
from jaxgen.models._layers import Linear, Norm
from jaxgen.models._positions import Rotary


class SelfAttention(nnx.Module):
    """Multi-head or grouped-query attention: causal with a cache, and bidirectional without one.

    Args:
        qkv: The query, key and value projections, fused.
        out: The output projection.
        head_size: The width of a head.
        scale: Multiplies the scores; by default `head_size ** -0.5`.
        rotary: Applied to queries and keys.
        window: The size of a sliding window.
        head_norms: Applied to each query head and to each key head, before the rotation.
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
    ) -> None:
        self.qkv, self.out = qkv, out
        self.query_norm: Any = head_norms and head_norms[0]
        self.key_norm: Any = head_norms and head_norms[1]
        self.head_size, self.scale = head_size, head_size**-0.5 if scale is None else scale
        self.rotary, self.window = rotary, window
        qkv.split_outputs(self.kv_heads)
        out.split_inputs()

    @property
    def kv_heads(self) -> int:
        return self.qkv.weight.get_value().shape[0] // sum(self.qkv.sizes) * self.qkv.sizes[1] // self.head_size

    def init_cache(self, batch: int, slots: int) -> FullCache | WindowCache:
        heads = self.kv_heads
        sizes = {"batch": batch, "slots": slots, "heads": heads, "head_size": self.head_size, "dtype": self.qkv.dtype}
        return FullCache.empty(**sizes) if self.window is None else WindowCache.empty(window=self.window, **sizes)

    def __call__(
        self,
        x: Float[Array, "batch n new width"],
        positions: Int[Array, "#batch #n new"],
        mask: Bool[Array, "batch n new"],
        cache: FullCache | WindowCache | None,
        bias: Array | None,
    ) -> tuple[Float[Array, "batch n new width"], FullCache | WindowCache | None]:
        queries, keys, values = (_heads(part, self.head_size) for part in self.qkv.parts(x))
        if self.query_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if self.rotary is not None:
            queries, keys = self.rotary(queries, positions), self.rotary(keys, positions)
        if cache is None:
            itself = SourceCache.of(keys[:, 0], values[:, 0], mask[:, 0], dtype=self.qkv.dtype)
            mixed = itself.attend(queries, positions, scale=self.scale, bias=bias)
        else:
            mixed, cache = cache.attend(queries, keys, values, positions, mask, scale=self.scale, bias=bias)
        return self.out(mixed.reshape(*x.shape[:-1], -1)), cache


class CrossAttention(nnx.Module):
    """Attention from a decoder to its source, whose keys and values are computed once per prompt."""

    def __init__(self, query: Linear, kv: Linear, out: Linear, head_size: int, *, scale: float | None = None) -> None:
        self.query, self.kv, self.out = query, kv, out
        self.head_size, self.scale = head_size, head_size**-0.5 if scale is None else scale
        for linear in (query, kv):
            linear.split_outputs(query.weight.get_value().shape[0] // head_size)
        out.split_inputs()

    def remember(self, encoded: Float[Array, "batch length width"], mask: Bool[Array, "batch length"]) -> SourceCache:
        keys, values = (_heads(part, self.head_size) for part in self.kv.parts(encoded))
        return SourceCache.of(keys, values, mask, dtype=self.kv.dtype)

    def __call__(self, x: Float[Array, "batch n new width"], source: SourceCache) -> Array:
        mixed = source.attend(_heads(self.query(x), self.head_size), scale=self.scale)
        return self.out(mixed.reshape(*x.shape[:-1], -1))


def _heads(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], -1, size)
