"""Where arrays live when a model's weights are on a mesh. With no mesh, nothing here does anything."""

from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxgen._core.types import Tree

T = TypeVar("T")

DATA = "data"
MODEL = "model"
EXPERT = "expert"


def automatic(mesh: Mesh) -> Mesh:
    """The same mesh with axes on which the compiler may choose the shardings that are not stated."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def with_automatic_axes(model: T) -> T:
    """Moves weights that are on a mesh with explicit axes to its automatic twin. Each stays on the devices it is on."""

    def is_explicit(leaf: object) -> bool:
        sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
        return isinstance(sharding, NamedSharding) and not sharding.mesh.are_all_axes_auto

    def moved(leaf: Any) -> Any:
        sharding = NamedSharding(automatic(leaf.sharding.mesh), leaf.sharding.spec)
        return jax.make_array_from_single_device_arrays(leaf.shape, sharding, [s.data for s in leaf.addressable_shards])

    if not any(map(is_explicit, jax.tree.leaves(model))):
        return model
    return jax.tree.map(lambda leaf: moved(leaf) if is_explicit(leaf) else leaf, model)


def mesh_of(tree: Tree) -> AbstractMesh | None:
    """The abstract mesh that these arrays are on, or `None`."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty and mesh.are_all_axes_auto), None)


def spec(mesh: Any, sizes: tuple[int, ...], axes: tuple[str | None, ...]) -> PartitionSpec:
    """Splits each leading dimension over its axis if the mesh has it and it divides the size, else replicates it."""
    pairs = zip(sizes, axes, strict=False)
    return PartitionSpec(
        *(axis if axis in mesh.shape and size % mesh.shape[axis] == 0 else None for size, axis in pairs)
    )


def shard(mesh: AbstractMesh | None, tree: T, *axes: str | None) -> T:
    """Constrains the leading dimensions of each leaf to these axes of the mesh, and replicates the others."""
    if mesh is None:
        return tree
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec(mesh, x.shape, axes))), tree
    )


def on_mesh(mesh: AbstractMesh | None, cache: T) -> T:
    """Shards a cache's rows or pages over the data axis, and the heads of keys and values over the model axis."""
    return jax.tree.map(lambda leaf: shard(mesh, leaf, DATA, MODEL if leaf.ndim == 5 else None), cache)


def data_shards(mesh: AbstractMesh | None) -> int:
    return 1 if mesh is None else mesh.shape.get(DATA, 1)


def replicated(tree: T) -> T:
    """Puts a result on every device, so that every host can read it."""
    return shard(mesh_of(tree), tree)


def rows_for(mesh: AbstractMesh | None, batch: int) -> int:
    """The batch, rounded up until the mesh divides it."""
    return batch + -batch % data_shards(mesh)


def varying_like(tree: T, *others: Tree) -> T:
    """Inside `jax.shard_map`, marks each leaf as varying over every axis that the others vary over.

    The branches of a conditional, and the two ends of a loop, must agree on that. Elsewhere this does nothing.
    """

    def axes(tree: Tree) -> set[Any]:
        return {axis for leaf in jax.tree.leaves(tree) for axis in jax.typeof(leaf).manual_axis_type.varying}

    if not (varying := axes(others)):
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(varying - axes(x)), to="varying"), tree)


def spans_hosts(model: Tree) -> bool:
    """Whether other processes hold some of the weights, so that all must run the same programs on the same input."""
    weights = jax.tree.leaves(model) if jax.process_count() > 1 else ()
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_addressable for leaf in weights)
