"""What a model's cache is like, found from its shapes without making one."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgen._core.flat import flattened, one_weight
from jaxgen._core.memory import device_memory, size_of
from jaxgen._core.mesh import MODEL, data_shards, mesh_of
from jaxgen._core.programs import Program
from jaxgen._core.types import Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.transforms._context import UNLIMITED

_PROBE = 2**13


@Program
def _empty_cache(model: Model, *, shape: tuple[int, int]) -> Cache:
    return model.init_cache(*shape, None)


def empty_cache_shapes(model: Model, rows: int, slots: int) -> Cache:
    """The shapes of a decoder's cache."""
    return _empty_cache.trace(model, shape=(rows, slots))


def room_for(model: Model, cache: Tree) -> float:
    """How many bytes of caches like this one fit beside the weights, on the devices that those are on."""
    mesh = mesh_of(one_weight(model))
    if mesh is None:
        return max(device_memory(1) - size_of(flattened(model)), 0)
    weights = sum(_bytes_on_each_device(leaf) for leaf in jax.tree.leaves(model))
    # A device holds all the heads of a cache if the mesh does not divide them.
    parts = mesh.shape.get(MODEL, 1)
    is_split = all(leaf.shape[1] % parts == 0 for leaf in jax.tree.leaves(cache) if leaf.ndim == 5)
    return max(device_memory(mesh.size) / mesh.size - weights, 0) * data_shards(mesh) * (parts if is_split else 1)


def _bytes_on_each_device(weight: Any) -> int:
    is_placed = isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer)
    return weight.addressable_shards[0].data.nbytes if is_placed else size_of(weight)


def tokens_that_fit(model: Model) -> int:
    """How many tokens a decoder's cache can hold in the memory that the weights leave."""
    slots = min(_PROBE, model.max_positions or _PROBE)
    cache = empty_cache_shapes(model, 1, slots)
    return int(min(room_for(model, cache) / max(size_of(cache) / slots, 1), UNLIMITED))


@Program
def _rewound(model: Model, *, slots: int) -> Cache:
    return model.init_cache(1, slots, None).rewind(jnp.zeros(1, jnp.int32)).with_rewind_room(1)


def can_rewind(model: Model, slots: int) -> bool:
    """Whether a decoder's cache of so many tokens can go back to any length. A state or a full ring cannot."""
    try:
        rewound = _rewound.trace(model, slots=slots)
    except TypeError:
        return False
    return size_of(rewound) == size_of(empty_cache_shapes(model, 1, slots))
