"""A feed-forward layer of routed experts."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen._protocols.visit import NO_VISIT, SiteShapes, Visit
from jaxgen.models._layers.basic import Embedding, FeedForward

_LEAST_TILE, _LARGEST_TILE = 8, 256


class Experts(nnx.Module):
    """Sends each token to its `chosen` likeliest experts, and adds their results, weighted by their probabilities.

    No token is dropped. Tokens are sorted into tiles that each belong to one expert, and only the tiles that hold a
    token are run, so the time follows the experts that are chosen.

    Args:
        router: A vector for each expert. It is never quantised, since a small error can change the choice.
        expert: The blueprint of one expert, with `{}` for its number in the names. Each expert is sharded like it.
        chosen: The number of experts per token.
        normalize: Whether the chosen experts' weights are scaled to add up to 1.
    """

    def __init__(self, router: Embedding, expert: FeedForward, chosen: int, *, normalize: bool) -> None:
        count = router.weight.get_value().shape[0]
        if chosen > count:
            raise ValueError(f"num_experts_per_tok in config.json is {chosen}, and there are {count} experts")
        self.router, self.chosen, self.normalize = router, chosen, normalize
        self.experts = jax.tree.map(lambda weight: dataclasses.replace(weight, copies=count), expert)

    @property
    def site_shapes(self) -> SiteShapes:
        """No neurons, since each token meets those of other experts."""
        return {}

    def __call__(self, x: Float[Array, "*rows width"], visit: Visit = NO_VISIT) -> Float[Array, "*rows width"]:
        rows = x.reshape(-1, x.shape[-1])
        probabilities = jax.nn.softmax(self.router.attend(rows))
        weights, choices = jax.lax.top_k(probabilities, self.chosen)
        if self.normalize:
            weights /= weights.sum(axis=-1, keepdims=True)
        results = jax.lax.platform_dependent(self.experts, rows, choices, cuda=_on_gpu, default=_in_tiles)
        return (results * weights[..., None]).sum(axis=1).reshape(x.shape)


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
    tokens = jnp.zeros(tiles * size, jnp.int32).at[slots].set(jnp.arange(rows, dtype=jnp.int32)[:, None])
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
