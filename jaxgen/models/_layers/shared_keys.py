"""Attention in which several layers use the keys and values of one (Brandon et al. 2024)."""

from typing import Any, cast

from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.pytree import static
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.visit import NO_VISIT, SiteShapes, Visit
from jaxgen.models._caches import FullCache, WindowCache
from jaxgen.models._layers.basic import Linear, Norm
from jaxgen.models._layers.extras import Extras, NewKeys
from jaxgen.models._layers.rotary import Rotary


class KeyProjection(nnx.Module):
    """Makes keys and values, each with a norm for a head. If `linear` has one part, that serves as both."""

    def __init__(self, linear: Linear, key_norm: Norm, value_norm: Norm) -> None:
        self.linear, self.key_norm, self.value_norm = linear.split_outputs(linear.groups), key_norm, value_norm

    def __call__(self, x: Float[Array, "batch n new width"]) -> NewKeys:
        parts = [part.reshape(*x.shape[:-1], self.linear.groups, -1) for part in self.linear.parts(x)]
        return self.key_norm(parts[0]), self.value_norm(parts[-1])


class Borrowed(Cache):
    """Stands for the cache of a layer that uses an earlier layer's. It holds only the sizes."""

    heads: int = static()
    head_size: int = static()
    dtype: Any = static()
    window: int | None = static()

    def own(self, batch: int, slots: int = 1) -> FullCache | WindowCache:
        sizes: dict[str, Any] = {"batch": batch, "slots": slots, "dtype": self.dtype}
        sizes |= {"heads": self.heads, "head_size": self.head_size}
        return FullCache.empty(**sizes) if self.window is None else WindowCache.empty(window=self.window, **sizes)


class SharedKeyAttention(nnx.Module):
    """Causal attention with unscaled scores, whose keys and values may be an earlier layer's.

    Layers that share them pass one cache along, and each feeds it the same new keys, which leaves it as it was.

    Args:
        query: The query projection, with a group for each key head.
        query_norm: Of each head.
        keys: Makes this layer's keys, if it has its own.
        out: The output projection.
        rotary: Applied to queries and keys.
        window: The size of a sliding window.
        is_last: Whether no later layer uses the cache.
    """

    def __init__(
        self,
        query: Linear,
        query_norm: Norm,
        keys: KeyProjection | None,
        out: Linear,
        *,
        rotary: Rotary,
        window: int | None,
        is_last: bool,
    ) -> None:
        self.query, self.query_norm, self.out = query.split_outputs(query.groups), query_norm, out.split_inputs()
        self.keys, self.rotary, self.window, self.is_last = keys, rotary, window, is_last

    @property
    def site_shapes(self) -> SiteShapes:
        heads = self.query.groups * self.query.sizes[0] // self.query_norm.width
        return {"heads": (heads, self.query_norm.width), "pattern": (heads, None)}

    def init_cache(self, batch: int, slots: int) -> Cache:
        sizes = Borrowed(self.query.groups, self.query_norm.width, self.query.dtype, self.window)
        return sizes if self.keys is None else sizes.own(batch, slots)

    def __call__(
        self,
        x: Float[Array, "batch n new width"],
        positions: Int[Array, "#batch #n new"],
        mask: Bool[Array, "batch n new"],
        cache: Any,
        extras: Extras,
        visit: Visit = NO_VISIT,
    ) -> tuple[Float[Array, "batch n new width"], Any]:
        keys, values = extras.keys or cast(KeyProjection, self.keys)(x)
        queries = self.query_norm(self.query(x).reshape(*mask.shape, -1, self.query_norm.width))
        queries, keys = self.rotary(queries, positions), self.rotary(keys, positions)
        sight = None if self.window is None else extras.sight  # Without a window, Gemma 4 is causal in images too.
        mixed, fed = cache.attend(queries, keys, values, positions, mask, scale=1.0, visit=visit, sight=sight)
        # In a ring, several new tokens overwrite keys that the first of them still needs in the next layer.
        must_wait = not self.is_last and isinstance(cache, WindowCache) and mask.shape[-1] > 1
        return self.out(visit("heads", mixed).reshape(*mask.shape, -1)), cache if must_wait else fed
