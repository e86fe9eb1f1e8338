"""Multi-head latent attention (DeepSeek-AI 2024), whose cache holds one short vector for each token."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxgen._protocols.visit import NO_VISIT, SiteShapes, Visit
from jaxgen.models._caches import FullCache
from jaxgen.models._layers.basic import Linear, Norm
from jaxgen.models._layers.extras import Extras
from jaxgen.models._layers.rotary import Rotary


class LatentAttention(nnx.Module):
    """Every head's key and value are linear in one latent vector, and a rotated key that all heads share follows.

    Keys and values are never made. A query is mapped into the latent's space instead, and its result out of it.

    Args:
        down: Fused: the queries, or the latent that they are made from; and the latent followed by the rotated key.
        query_up: The norm of the queries' latent and the projection from it, if they have one.
        latent_norm: Of the latent.
        up: From the latent to each head's key and value.
        out: The output projection.
        heads: The number of heads.
        rotary: Applied to the shared key, and to the end of each query.
        interleaved: Whether it turns neighbouring dimensions, in place of those half a head apart.
        scale: Multiplies the scores.
    """

    def __init__(
        self,
        down: Linear,
        query_up: tuple[Norm, Linear] | None,
        latent_norm: Norm,
        up: Linear,
        out: Linear,
        heads: int,
        *,
        rotary: Rotary,
        interleaved: bool,
        scale: float,
    ) -> None:
        self.down, self.latent_norm, self.up, self.out = down, latent_norm, up.split_outputs(heads), out.split_inputs()
        self.query_norm: Any = query_up and query_up[0]
        self.query_up: Any = query_up and query_up[1].split_outputs(heads)
        self.heads, self.value_size = heads, out.weight.get_value().shape[1] // heads
        self.rotary, self.interleaved, self.scale = rotary, interleaved, scale

    @property
    def _rotated_size(self) -> int:
        return self.down.sizes[1] - self.latent_norm.width

    @property
    def site_shapes(self) -> SiteShapes:
        return {"heads": (self.heads, self.value_size), "pattern": (self.heads, None)}

    def init_cache(self, batch: int, slots: int) -> FullCache:
        sizes = {"head_size": self._rotated_size, "latent_size": self.latent_norm.width}
        return FullCache.empty(batch=batch, slots=slots, heads=1, dtype=self.down.dtype, **sizes)

    def __call__(
        self,
        x: Float[Array, "batch n new width"],
        positions: Int[Array, "#batch #n new"],
        mask: Bool[Array, "batch n new"],
        cache: Any,
        extras: Extras,
        visit: Visit = NO_VISIT,
    ) -> tuple[Float[Array, "batch n new width"], Any]:
        queries, compressed = self.down.parts(x)
        if self.query_up is not None:
            queries = self.query_up(self.query_norm(queries))
        queries = queries.reshape(*mask.shape, self.heads, -1)
        queries, query_ends = jnp.split(queries, [queries.shape[-1] - self._rotated_size], axis=-1)
        latents, key_ends = jnp.split(compressed[..., None, :], [self.latent_norm.width], axis=-1)

        # Both products take the whole matrix, of keys and values: on a CPU, a slice of it would be copied first.
        queries = self.up.per_head(jnp.pad(queries, [(0, 0)] * 4 + [(0, self.value_size)]), self.heads, backwards=True)
        queries = jnp.concatenate([queries, self._rotated(query_ends, positions)], axis=-1)
        key_ends, latents = self._rotated(key_ends, positions), self.latent_norm(latents)
        mixed, cache = cache.attend(
            queries, key_ends, latents, positions, mask, scale=self.scale, latent=True, visit=visit
        )
        mixed = self.up.per_head(mixed, self.heads)[..., -self.value_size :]
        return self.out(visit("heads", mixed).reshape(*mask.shape, -1)), cache

    def _rotated(self, x: Float[Array, "*rows heads size"], positions: Array) -> Float[Array, "*rows heads size"]:
        # Queries and keys are reordered alike, which changes no score.
        return self.rotary(x.reshape(*x.shape[:-1], -1, 2).mT.reshape(x.shape) if self.interleaved else x, positions)
