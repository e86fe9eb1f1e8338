"""The arguments of the engine's pass, for programs that are only lowered or compiled."""

import jax.numpy as jnp

from jaxgen import decode
from jaxgen._core.mesh import DATA, data_shards, mesh_of, on_mesh, shard
from jaxgen.decode._engine.weights import PagedCache, run_paged_pass, split
from jaxgen.decode._request.outputs import Layers


def pass_arguments(model, *, rows, pages, page_size, width, new=1):
    """The feed, the chosen tokens and the memory, for so many pages in the pool and in a row's table."""
    mesh, (state, layers) = mesh_of(model), split(model.init_cache(rows, page_size))
    pool = [layer.to_pages(page_size).take(jnp.zeros(pages, int)) for layer in layers]
    table = decode.PageTable(jnp.zeros((rows, width), int))
    if new == 1 and rows > data_shards(mesh):
        each = rows // data_shards(mesh)
        table = table.replace(tiles=jnp.zeros((rows // 2, min(each, 8)), int), shared=jnp.zeros(rows, int))
    feed, table = shard(mesh, (jnp.zeros((rows, 1 + 2 * new), int), table), DATA)
    chosen = jnp.zeros((2, 1024), int) if new == 1 else None
    return feed, chosen, PagedCache.of(*on_mesh(mesh, (state, pool)), table)


def traced_pass(model, arguments, page_size):
    """The very program that an engine dispatches for these arguments, which may be abstract."""
    layers = None if arguments[1] is None else Layers()
    form, leaves = run_paged_pass._form((model, layers, *arguments), {"page_size": page_size})
    return form.jitted.trace(*leaves)
