"""Caches that are made of other caches."""

from typing import Any, Self, cast

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.pytree import static
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.visit import NO_VISIT, Visit
from jaxgen.models._caches.attention import AttentionCache
from jaxgen.models._caches.full import FullCache


class Caches(Cache):
    """Several caches as one: those of a model's layers, or of several models.

    Attributes:
        members: A tuple whose items are caches, or any pytrees of them.
    """

    members: tuple[Any, ...]


class LazyFork(Cache):
    """A block's cache that is forked only while the block runs, so that a last pass holds one layer's new keys."""

    _unforked: Any
    _width: int = static()
    _slots: int = static()

    @classmethod
    def of_each(cls, cache: Caches, width: int, slots: int) -> Caches:
        return Caches(tuple(cls(member, width, slots) for member in cache.members))

    def forked(self) -> Any:
        return cast(Caches, Caches((self._unforked,)).fork(self._width, self._slots, False)).members[0]


class KVCache(Cache):
    """A `FullCache` for each attention layer of a plain transformer."""

    _layers: tuple[AttentionCache, ...]

    @classmethod
    def empty(
        cls, *, layers: int, batch: int, slots: int, heads: int, head_size: int, dtype: DTypeLike = jnp.float32
    ) -> Self:
        """The cache for `Model.init_cache` to return. `heads` counts key-value heads."""
        return cls((FullCache.empty(batch=batch, slots=slots, heads=heads, head_size=head_size, dtype=dtype),) * layers)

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
        bias: Float[Array, "offsets heads"] | None = None,
        soft_cap: float | None = None,
        visit: Visit = NO_VISIT,
    ) -> tuple[Float[Array, "batch n new heads size"], Self]:
        """`FullCache.attend` for the layer with this index."""
        layers = list(self._layers)
        mixed, layers[layer] = layers[layer].attend(
            queries,
            keys,
            values,
            positions,
            mask,
            scale=scale,
            window=window,
            bias=bias,
            soft_cap=soft_cap,
            visit=visit,
        )
        return mixed, self.replace(_layers=tuple(layers))
