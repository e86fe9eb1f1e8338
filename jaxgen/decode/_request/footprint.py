"""What a model's cache is like, found from its shapes without making one."""

import jax.numpy as jnp

from jaxgen._core.memory import device_memory, size_of
from jaxgen._core.programs import Program
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.transforms._context import UNLIMITED

_PROBE = 2**13


@Program
def _empty_cache(model: Model, *, shape: tuple[int, int]) -> Cache:
    return model.init_cache(*shape, None)


def empty_cache_shapes(model: Model, rows: int, slots: int) -> Cache:
    """Those of a decoder's cache."""
    return _empty_cache.trace(model, shape=(rows, slots))


def tokens_that_fit(model: Model) -> int:
    """How many tokens a cache can hold in the memory that the weights leave."""
    if model.is_encoder_decoder:  # Its cache has no shape without a source.
        return UNLIMITED
    slots = min(_PROBE, model.max_positions or _PROBE)
    per_token = size_of(empty_cache_shapes(model, 1, slots)) / slots
    return int(min(max(device_memory() - size_of(model), 0) / max(per_token, 1), UNLIMITED))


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
