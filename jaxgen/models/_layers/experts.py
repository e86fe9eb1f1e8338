"""A feed-forward layer of routed experts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen._core.mesh import EXPERT, mesh_of
from jaxgen._core.platforms import by_platform
from jaxgen._protocols.visit import NO_VISIT, SiteShapes, Visit
from jaxgen.models._layers.basic import FeedForward, Linear, Norm, maybe
from jaxgen.models._layers.routers import Router

_LEAST_TILE, _LARGEST_TILE = 8, 256


class Experts(nnx.Module):
    """Sends each token to the experts that its router chooses, and adds their weighted results.

    No token is dropped. Tokens are sorted into tiles that each belong to one expert, and only the tiles that hold a
    token are run, so the time follows the experts that are chosen.

    Args:
        router: Chooses the experts.
        expert: The blueprint of one expert, with `{}` for its number in the names. Each expert is sharded like it.
        shared: An expert that every token uses too.
        shared_gate: It has one output, whose sigmoid multiplies the shared expert's result.
        bottleneck: Projections into the routed experts' width and out of it, if that is not the model's.
    """

    def __init__(
        self,
        router: Router,
        expert: FeedForward,
        *,
        shared: FeedForward | None = None,
        shared_gate: Linear | None = None,
        bottleneck: tuple[Linear, Linear] | None = None,
    ) -> None:
        self.router, self.shared, self.shared_gate = router, shared, shared_gate
        self.experts = jax.tree.map(lambda weight: dataclasses.replace(weight, copies=router.count), expert)
        self.project_in: Any = bottleneck and bottleneck[0]
        self.project_out: Any = bottleneck and bottleneck[1]

    @property
    def site_shapes(self) -> SiteShapes:
        """No neurons, since each token meets those of other experts."""
        return {}

    def __call__(self, x: Float[Array, "*rows width"], visit: Visit = NO_VISIT) -> Float[Array, "*rows width"]:
        rows = x.reshape(-1, x.shape[-1])
        y = maybe(self.project_out, self.mix(maybe(self.project_in, rows), *self.router(rows)))
        if self.shared is not None:
            y += self.shared(rows) * (1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(rows)))
        return y.reshape(x.shape)

    def mix(
        self, rows: Float[Array, "rows width"], weights: Float[Array, "rows chosen"], choices: Int[Array, "rows chosen"]
    ) -> Float[Array, "rows width"]:
        """The weighted sum of the chosen experts' results."""
        mesh = mesh_of(self.experts)
        shards = 1 if mesh is None else mesh.shape.get(EXPERT, 1)
        if shards == 1 or self.router.count % shards:
            return _weighted(self.experts, rows, weights, choices)
        # Every device sees all the tokens, and adds up what its own experts make of them.
        each = jax.shard_map(
            _of_own_experts,
            mesh=mesh,
            in_specs=(jax.P(EXPERT), jax.P(EXPERT), jax.P(), jax.P(), jax.P()),
            out_specs=jax.P(EXPERT),
            axis_names={EXPERT},
            check_vma=False,
        )
        return each(self.experts, jnp.arange(self.router.count), rows, weights, choices).sum(axis=0)


class DenseAndRouted(nnx.Module):
    """A dense layer beside routed experts, each between two norms. The router reads the input before either."""

    def __init__(self, dense: tuple[Norm, FeedForward, Norm], routed: tuple[Norm, Experts, Norm]) -> None:
        self.dense_norm, self.dense, self.dense_update_norm = dense
        self.routed_norm, self.routed, self.routed_update_norm = routed

    @property
    def site_shapes(self) -> SiteShapes:
        return self.dense.site_shapes

    def __call__(self, x: Float[Array, "*rows width"], visit: Visit = NO_VISIT) -> Float[Array, "*rows width"]:
        rows = x.reshape(-1, x.shape[-1])
        routed = self.routed.mix(self.routed_norm(rows), *self.routed.router(rows)).reshape(x.shape)
        return self.dense_update_norm(self.dense(self.dense_norm(x), visit)) + self.routed_update_norm(routed)


def _weighted(experts: FeedForward, rows: Array, weights: Array, choices: Array) -> Float[Array, "rows width"]:
    """A choice of -1 is an expert that is held elsewhere."""
    results = by_expert(experts, rows, choices)
    return (jnp.where(choices[..., None] >= 0, results, 0) * weights[..., None]).sum(axis=1)


def _of_own_experts(
    experts: FeedForward, numbers: Int[Array, " own"], rows: Array, weights: Array, choices: Array
) -> Float[Array, "1 rows width"]:
    is_own = (choices >= numbers[0]) & (choices <= numbers[-1])
    return _weighted(experts, rows, weights, jnp.where(is_own, choices - numbers[0], -1))[None]


def by_expert(
    experts: Any, rows: Float[Array, "rows width"], choices: Int[Array, "rows chosen"]
) -> Float[Array, "rows chosen width"]:
    """Each row's result from each of its experts. `experts` is a callable pytree, with a first axis on each weight."""
    return by_platform(experts, rows, choices, cuda=_on_gpu, default=_in_tiles)


def _in_tiles(
    experts: FeedForward, rows: Float[Array, "rows width"], choices: Int[Array, "rows chosen"]
) -> Float[Array, "rows chosen width"]:
    slots, tokens, owners = _tiling(choices, _count(experts))
    return _run_tiles(experts, rows[tokens], owners).reshape(-1, rows.shape[-1])[slots]


def _on_gpu(
    experts: FeedForward, rows: Float[Array, "rows width"], choices: Int[Array, "rows chosen"]
) -> Float[Array, "rows chosen width"]:
    """On a GPU each tile copies its expert and waits for the host, so tiles are used only for many rows."""
    if len(rows) > _LARGEST_TILE:
        return _in_tiles(experts, rows, choices)
    if choices.size <= _count(experts):
        alone = rows.repeat(choices.shape[1], axis=0)[:, None]
        return jax.vmap(_run_tile, (None, 0, 0))(experts, alone, choices.ravel()).reshape(*choices.shape, -1)
    # Most experts are chosen by some row, and loading the weights is the main cost, so each runs on all the rows.
    return jax.vmap(lambda expert: expert(rows))(experts)[choices, jnp.arange(len(rows))[:, None]]


def _count(experts: FeedForward) -> int:
    return len(jax.tree.leaves(experts)[0])


def _tiling(
    choices: Int[Array, "rows chosen"], experts: int
) -> tuple[Int[Array, "rows chosen"], Int[Array, "tiles size"], Int[Array, " tiles"]]:
    """Sorts the (token, expert) pairs into tiles of one expert each.

    Returns each pair's slot in the flattened tiles, each slot's token, and each tile's expert (-1 for an empty tile).
    """
    rows, total = len(choices), choices.size
    size = min(rows, max(_LEAST_TILE, min(_LARGEST_TILE, 1 << (total // experts).bit_length())))
    # Only an expert's last tile can be partly filled, and no token chooses an expert twice.
    tiles = min(total, experts + (total // size if size < rows else 0))

    is_chosen = (choices[..., None] == jnp.arange(experts)).any(axis=1)
    arrivals = is_chosen.cumsum(axis=0)
    needed = -(-arrivals[-1] // size)
    ends = needed.cumsum()
    slots = jnp.take_along_axis((ends - needed) * size + arrivals - 1, choices, axis=1)
    slots = jnp.where(choices >= 0, slots, tiles * size)  # Past the end, where nothing is written.
    tokens = jnp.zeros(tiles * size, jnp.int32).at[slots].set(jnp.arange(rows, dtype=jnp.int32)[:, None], mode="drop")
    owners = (jnp.arange(tiles)[:, None] >= ends).sum(axis=1)
    return slots, tokens.reshape(tiles, size), jnp.where(owners < experts, owners, -1)


def _run_tile(experts: FeedForward, tile: Float[Array, "size width"], owner: Int[Array, ""]) -> Array:
    return jax.tree.map(lambda stack: jax.lax.dynamic_index_in_dim(stack, owner, keepdims=False), experts)(tile)


@jax.custom_jvp
def _run_tiles(experts: FeedForward, tiles: Float[Array, "tiles size width"], owners: Int[Array, " tiles"]) -> Array:
    def run(pair: tuple[Array, Array]) -> Array:
        return jax.lax.cond(pair[1] >= 0, lambda: _run_tile(experts, *pair), lambda: pair[0])

    return jax.lax.map(run, (tiles, owners))


@_run_tiles.defjvp
def _run_tiles_at_once(
    primals: tuple[FeedForward, Array, Array], tangents: tuple[FeedForward, Array, Array]
) -> tuple[Array, Array]:
    """Differentiates a batched form. The loop's own derivative would add a gradient of all experts for each tile."""
    return jax.jvp(jax.vmap(_run_tile, (None, 0, 0)), primals, tangents)
