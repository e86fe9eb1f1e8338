"""The recurrent layer of Qwen3.5, which takes the place of attention."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.mesh import DATA, MODEL, mesh_of, shard
from jaxgen._protocols.visit import NO_VISIT, SiteShapes, Visit
from jaxgen.models._caches import RecurrentCache
from jaxgen.models._formats.stored import Stored
from jaxgen.models._kernels.delta_rule import HeadInputs, delta_rule
from jaxgen.models._layers.basic import Linear, Norm, activation_named, parameter
from jaxgen.models._layers.convolutions import CausalConvolution
from jaxgen.models._layers.extras import Extras


class GatedDeltaNet(nnx.Module):
    """Gated DeltaNet (Yang et al. 2024): a short convolution, the gated delta rule for each head, and a gated norm.

    Everything is grouped by key head, which is the axis that a mesh shards.

    Args:
        projection: Queries, keys, values, gates, rates and decays, fused, with one group per key head.
        convolution: Over the queries, keys and values, in the same order.
        activation: Follows the convolution.
        log_speed: The logarithm of how fast each value head forgets.
        decay_bias: Added to each value head's projected decay.
        norm: Of each value head's output.
        out: The output projection.
        gate: The activation of the gates on the heads' outputs.
    """

    def __init__(
        self,
        projection: Linear,
        convolution: CausalConvolution,
        activation: str,
        log_speed: Stored,
        decay_bias: Stored,
        norm: Norm,
        out: Linear,
        gate: str = "silu",
    ) -> None:
        self.projection, self.out = projection.split_outputs(projection.groups), out.split_inputs()
        self.convolution, self.activation, self.norm = convolution, activation_named(activation), norm
        self.gate = activation_named(gate)
        self.log_speed, self.decay_bias = parameter(log_speed), parameter(decay_bias)

    @property
    def site_shapes(self) -> SiteShapes:
        return {"heads": (self.projection.groups * self.projection.sizes[4], self.norm.width)}

    def init_cache(self, batch: int, slots: int) -> RecurrentCache:
        """The convolution's latest inputs and each head's matrix. They are float32, since errors in a state add up."""
        groups, (query, key, values, _, heads, _) = self.projection.groups, self.projection.sizes
        recent = jnp.zeros((batch, 1, groups, self.convolution.kernel - 1, query + key + values))
        return RecurrentCache((recent, jnp.zeros((batch, 1, groups, heads, key, values // heads))))

    def __call__(
        self,
        x: Float[Array, "batch n new width"],
        positions: Int[Array, "batch n new"],
        mask: Bool[Array, "batch n new"],
        cache: RecurrentCache,
        extras: Extras,
        visit: Visit = NO_VISIT,
    ) -> tuple[Float[Array, "batch n new width"], RecurrentCache]:
        groups, (query, key, values, _, heads, _) = self.projection.groups, self.projection.sizes
        recent, state = cache.state
        real = mask[:, :, None, :, None]
        projected = jnp.where(real, self.projection(x).reshape(*mask.shape, groups, -1).swapaxes(2, 3), 0)
        mixed, gates, rates, decays = jax.lax.split(projected, (query + key + values, values, heads, heads), axis=4)
        mixed, recent = self.convolution(mixed, recent, mask.sum(axis=-1))
        queries, keys, vectors = jax.lax.split(self.activation(mixed), (query, key, values), axis=4)

        def per_head(y: Float[Array, "batch n groups new size"]) -> Float[Array, "batch n groups heads new part"]:
            return y.reshape(*y.shape[:-1], heads, -1).swapaxes(3, 4)

        def unit(y: Float[Array, "batch n groups new size"]) -> Float[Array, "batch n groups heads new size"]:
            y *= jax.lax.rsqrt(jnp.square(y).sum(axis=-1, keepdims=True) + 1e-6)
            return jnp.repeat(y[:, :, :, None], heads, axis=3)

        log_speed, decay_bias = (
            vector.get_value().astype(jnp.float32).reshape(groups, 1, heads)
            for vector in (self.log_speed, self.decay_bias)
        )
        log_decays = -jnp.exp(log_speed) * jax.nn.softplus(decays + decay_bias)
        steps = (per_head(jnp.where(real, y, 0)) for y in (jax.nn.sigmoid(rates), log_decays))
        state, outputs = delta_rule(state, HeadInputs(unit(queries) * key**-0.5, unit(keys), per_head(vectors), *steps))
        outputs = jnp.moveaxis(self.norm(outputs) * self.gate(per_head(gates)), 4, 2)
        outputs = visit("heads", outputs.reshape(*mask.shape, groups * heads, -1))
        cache = cache.replace(state=shard(mesh_of(self), (recent, state), DATA, None, MODEL))
        return self.out(outputs.reshape(*mask.shape, -1)), cache
