"""Caches that are made of other caches."""

from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.arguments import is_traced
from jaxgen._core.pytree import static
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.visit import NO_VISIT, Visit
from jaxgen.models._caches.attention import AttentionCache
from jaxgen.models._caches.full import FullCache, PagedCache
from jaxgen.models._kernels.segments import Sight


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
        layer: int | Int[Array, ""],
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
        sight: Sight | None = None,
    ) -> tuple[Float[Array, "batch n new heads size"], Self]:
        """`FullCache.attend` for the layer with this index.

        The index may be traced, as in a `lax.scan` over the layers that carries the cache. Outside an engine's pages,
        that copies the layer's keys and values once for reading.
        """
        inputs = queries, keys, values, positions
        options: dict[str, Any] = {"scale": scale, "window": window, "bias": bias, "soft_cap": soft_cap, "sight": sight}
        if not is_traced(layer):
            layers = list(self._layers)
            mixed, layers[layer] = layers[layer].attend(*inputs, mask, visit=visit, **options)
            return mixed, self.replace(_layers=tuple(layers))

        # Every layer is fed, but only one of them any real token. Results that are not used are not computed.
        index = layer % len(self._layers)
        feed = jax.jit(lambda own, mask: own.attend(*inputs, mask, **options))
        results, fed = zip(*(feed(own, mask & (index == at)) for at, own in enumerate(self._layers)), strict=True)
        if isinstance(self._layers[0], PagedCache) and visit is NO_VISIT:  # There a row with no token reads nothing.
            return jax.lax.select_n(index, *results), self.replace(_layers=fed)
        # Feeding the same positions again changes nothing.
        own = jax.lax.switch(index, [lambda layers, at=at: layers[at] for at in range(len(fed))], fed)
        return own.attend(*inputs, mask, visit=visit, **options)[0], self.replace(_layers=fed)
