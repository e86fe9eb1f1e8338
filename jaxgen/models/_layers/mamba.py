"""Mamba-2, a recurrent layer that takes the place of attention."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.mesh import DATA, MODEL, mesh_of, shard
from jaxgen._protocols.visit import NO_VISIT, SiteShapes, Visit
from jaxgen.models._caches import RecurrentCache
from jaxgen.models._formats.stored import Stored
from jaxgen.models._kernels.state_space import GroupInputs, state_space
from jaxgen.models._layers.basic import Linear, Norm, activation_named, parameter
from jaxgen.models._layers.convolutions import CausalConvolution
from jaxgen.models._layers.extras import Extras


class Mamba2(nnx.Module):
    """Mamba-2 (Dao and Gu 2024): a short convolution, a state space for each head, and a gated norm.

    The heads of a group share their keys and queries, the paper's B and C. A mesh shards the groups.

    Args:
        projection: Gates, values, keys, queries and time steps, fused, in those groups.
        convolution: Over the values, keys and queries, in the same order.
        activation: Follows the convolution.
        log_speed: The logarithm of how fast each head forgets.
        step_bias: Added to each head's projected time step.
        skip: How much of each head's value goes straight to its output.
        norm: Of each group's output, with a weight for all of them.
        out: The output projection.
    """

    def __init__(
        self,
        projection: Linear,
        convolution: CausalConvolution,
        activation: str,
        log_speed: Stored,
        step_bias: Stored,
        skip: Stored,
        norm: Norm,
        out: Linear,
    ) -> None:
        self.projection, self.out = projection.split_outputs(projection.groups), out.split_inputs()
        self.convolution, self.activation, self.norm = convolution, activation_named(activation), norm
        self.log_speed, self.step_bias, self.skip = parameter(log_speed), parameter(step_bias), parameter(skip)

    @property
    def site_shapes(self) -> SiteShapes:
        _, values, _, _, heads = self.projection.sizes
        return {"heads": (self.projection.groups * heads, values // heads)}

    def init_cache(self, batch: int, slots: int) -> RecurrentCache:
        """The convolution's latest inputs and each head's matrix, in float32."""
        groups, (_, values, key, query, heads) = self.projection.groups, self.projection.sizes
        recent = jnp.zeros((batch, 1, groups, self.convolution.kernel - 1, values + key + query))
        return RecurrentCache((recent, jnp.zeros((batch, 1, groups, heads, values // heads, key))))

    def __call__(
        self,
        x: Float[Array, "batch n new width"],
        positions: Int[Array, "batch n new"],
        mask: Bool[Array, "batch n new"],
        cache: RecurrentCache,
        extras: Extras,
        visit: Visit = NO_VISIT,
    ) -> tuple[Float[Array, "batch n new width"], RecurrentCache]:
        groups, (gate, values, key, query, heads) = self.projection.groups, self.projection.sizes
        recent, state = cache.state
        real = mask[:, :, None, :, None]
        projected = jnp.where(real, self.projection(x).reshape(*mask.shape, groups, -1).swapaxes(2, 3), 0)
        gates, mixed, steps = jax.lax.split(projected, (gate, values + key + query, heads), axis=4)
        mixed, recent = self.convolution(mixed, recent, mask.sum(axis=-1))
        vectors, keys, queries = jax.lax.split(self.activation(mixed), (values, key, query), axis=4)

        log_speed, step_bias, skip = (
            vector.get_value().reshape(groups, heads, 1, 1) for vector in (self.log_speed, self.step_bias, self.skip)
        )
        vectors, steps = (y.reshape(*y.shape[:-1], heads, -1).swapaxes(3, 4) for y in (vectors, steps))
        steps = jnp.where(real[:, :, None], jax.nn.softplus(steps + step_bias), 0)
        inputs = GroupInputs(queries[:, :, :, None], keys[:, :, :, None], steps * vectors, -jnp.exp(log_speed) * steps)
        state, outputs = state_space(state, inputs)
        outputs = (outputs + skip * vectors).swapaxes(3, 4).reshape(gates.shape) * jax.nn.silu(gates)
        cache = cache.replace(state=shard(mesh_of(self), (recent, state), DATA, None, MODEL))
        outputs = self.norm.in_groups(outputs.swapaxes(2, 3)).reshape(*mask.shape, groups * heads, -1)
        return self.out(visit("heads", outputs).reshape(*mask.shape, -1)), cache
