"""Attention layers."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxgen.models._attend import Pattern, Segment, attend
from jaxgen.models._kv_cache import KVCache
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

    def __call__(
        self,
        x: Float[Array, "batch n new width"],
        positions: Int[Array, "#batch #n new"],
        mask: Bool[Array, "batch n new"],
        cache: KVCache | None,
        bias: Array | None,
    ) -> tuple[Float[Array, "batch n new width"], Any]:
        queries, keys, values = (_heads(part, self.head_size) for part in self.qkv.parts(x))
        if self.query_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if self.rotary is not None:
            queries, keys = self.rotary(queries, positions), self.rotary(keys, positions)
        pattern = Pattern(causal=cache is not None, window=self.window, bias=bias)
        if cache is None:
            mixed = attend(queries * self.scale, positions, [_segment(keys, values, mask, self.qkv.dtype)], pattern)
        else:
            cache = cache._write(keys, values, positions, mask)
            mixed = cache._read(queries * self.scale, positions, mask, pattern)
        return self.out(mixed.reshape(*x.shape[:-1], -1)), cache


class CrossAttention(nnx.Module):
    """Attention from a decoder to its source, whose keys and values are computed once per prompt."""

    def __init__(self, query: Linear, kv: Linear, out: Linear, head_size: int, *, scale: float | None = None) -> None:
        self.query, self.kv, self.out = query, kv, out
        self.head_size, self.scale = head_size, head_size**-0.5 if scale is None else scale
        for linear in (query, kv):
            linear.split_outputs(query.weight.get_value().shape[0] // head_size)
        out.split_inputs()

    def remember(self, encoded: Float[Array, "batch 1 length width"], mask: Bool[Array, "batch 1 length"]) -> Segment:
        keys, values = (_heads(part, self.head_size) for part in self.kv.parts(encoded))
        return _segment(keys, values, mask, self.kv.dtype)

    def __call__(self, x: Float[Array, "batch n new width"], positions: Array, source: Segment) -> Array:
        queries = _heads(self.query(x), self.head_size) * self.scale
        return self.out(attend(queries, positions, [source], Pattern(causal=False)).reshape(*x.shape[:-1], -1))


def _heads(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], -1, size)


def _segment(keys: Array, values: Array, mask: Bool[Array, "batch 1 length"], dtype: Any) -> Segment:
    keys, values = (
        jnp.where(mask[..., None, None], x, 0).transpose(0, 3, 1, 2, 4).astype(dtype) for x in (keys, values)
    )
    return Segment(keys, values, jnp.broadcast_to(jnp.arange(mask.shape[-1]), mask[:, 0].shape), mask)
