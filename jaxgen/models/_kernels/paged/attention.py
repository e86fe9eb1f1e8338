"""The one interface. Its shapes depend on the rows, and its cost on the tokens that they hold."""

import functools

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.mesh import DATA, MODEL, mesh_of
from jaxgen._core.platforms import by_platform
from jaxgen._protocols.cache import PageTable
from jaxgen.models._kernels.paged import choice, plain
from jaxgen.models._kernels.paged.layouts import KeysValues, Pool
from jaxgen.models._kernels.segments import Pattern


def attend_to_pages(
    pool: Pool,
    new: KeysValues,
    queries: Float[Array, "rows 1 new heads size"],
    positions: Int[Array, "rows 1 new"],
    mask: Bool[Array, "rows 1 new"],
    table: PageTable,
    pattern: Pattern,
    keys_wanted: int = 0,
) -> tuple[Pool, Array, Array | None]:
    """Writes the new keys and values into their pages, and then attends, for scaled queries.

    It returns the pool, the result, and with `keys_wanted` the weights of so many positions. On a mesh each device
    works on its own rows, heads and pages, so nothing is exchanged.
    """
    attend = functools.partial(_on_one_device, keys_wanted=keys_wanted)
    if (mesh := mesh_of(queries)) is not None:
        data, parts, count = DATA if DATA in mesh.shape else None, mesh.shape.get(MODEL), pool.shapes[0].shape[1]
        kv_heads = MODEL if parts and count % parts == 0 else None
        heads = MODEL if parts and count == 1 and queries.shape[3] % parts == 0 else kv_heads
        of_keys, of_rows = PartitionSpec(data, kv_heads), PartitionSpec(data)
        of_queries = PartitionSpec(data, None, None, heads)
        per_head = {name: PartitionSpec(*[None] * (x.ndim - 1), heads) for name, x in pattern.per_head.items()}
        of_pattern = jax.tree.map(lambda _: PartitionSpec(), pattern).replace(**per_head)
        of_pattern = of_pattern.replace(sight=jax.tree.map(lambda _: of_rows, pattern.sight))
        of_step = plain.Step(of_keys, of_queries, of_rows, of_rows, of_rows, of_pattern)  # type: ignore[arg-type]
        results = of_keys, of_queries, of_queries
        attend = jax.shard_map(attend, mesh=mesh, in_specs=(of_keys, of_step), out_specs=results, check_vma=False)
    return attend(pool, plain.Step(new, queries, positions, mask, table, pattern))


def _on_one_device(pool: Pool, step: plain.Step, keys_wanted: int) -> tuple[Pool, Array, Array | None]:
    if (kernel := choice.kernel_for(pool, step)) is None:
        pool, mixed = plain.attend(pool, step)
    else:
        pool, mixed = by_platform(pool, step, default=plain.attend, **{kernel.PLATFORM: kernel.attend})
    return pool, mixed, plain.weights(pool, step, keys_wanted) if keys_wanted else None
