"""The indexer of Qwen4's sparse attention, which picks the groups of tokens that each query sees."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxgen.models._caches import FullCache
from jaxgen.models._caches.attention import IndexCache
from jaxgen.models._kernels.best_groups import Budget
from jaxgen.models._kernels.segments import Sight
from jaxgen.models._layers.basic import Linear, Norm
from jaxgen.models._layers.rotary import Rotary

_AXES = 3


class Indexer(nnx.Module):
    """A group's key is the mean of its tokens' keys, normalised, and rotated as its first token.

    Args:
        projection: Gives the queries of all heads, and then one key.
        norms: Of the queries and of the keys.
    """

    def __init__(self, projection: Linear, norms: tuple[Norm, Norm], rotary: Rotary, budget: Budget) -> None:
        self.projection, self.rotary, self.budget = projection, rotary, nnx.static(budget)
        self.query_norm, self.key_norm = norms

    def init_cache(self, batch: int, slots: int) -> IndexCache:
        size, dtype = self.key_norm.width, self.projection.dtype
        keys = FullCache.empty(batch=batch, slots=slots, heads=1, head_size=size, dtype=dtype, latent_size=1)
        return IndexCache(keys, jnp.zeros((batch, 1, self.budget.size - 1, size + _AXES)))

    def __call__(
        self,
        x: Float[Array, "batch n new width"],
        positions: Int[Array, "batch n new"],
        mask: Bool[Array, "batch n new"],
        cache: IndexCache,
        coordinates: Int[Array, "batch n new axes"] | None,
    ) -> tuple[Sight, IndexCache]:
        size, group, new = self.key_norm.width, self.budget.size, mask.shape[2]
        heads = self.projection(x).reshape(*mask.shape, -1, size)
        coordinates = positions[..., None] if coordinates is None else coordinates
        queries = self.rotary.by_coordinates(self.query_norm(heads[..., :-1, :]), coordinates)

        # Each token gets the key of the group that would end with it. Only those that do end one are read.
        own = jnp.concatenate([heads[..., -1, :], jnp.broadcast_to(coordinates, (*mask.shape, _AXES))], axis=-1)
        joined = jnp.concatenate([cache.recent, jax.lax.stop_gradient(own)], axis=2)
        means = jnp.stack([joined[:, :, at : at + new, :size] for at in range(group)]).mean(axis=0)
        first = joined[:, :, :new, size:]
        keys = self.rotary.by_coordinates(self.key_norm(means)[..., None, :], first.astype(jnp.int32))

        queries, keys, held = jax.lax.stop_gradient((queries, keys, cache.keys))  # A choice has no gradient.
        sight, held = held._best_groups(queries, keys, positions, mask, self.budget)
        latest = mask.sum(axis=-1)[..., None, None] + jnp.arange(group - 1)[:, None]
        return sight, IndexCache(held, jnp.take_along_axis(joined, latest, axis=2, mode="clip"))
