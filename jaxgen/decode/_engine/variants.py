"""Requests that run on a variant of the engine's model: with an adapter, or under interventions.

The arrays of the running variants are stacked in banks, and each row of a pass has an index into those.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.flat import Snapshot, flattened
from jaxgen._core.memory import device_memory
from jaxgen._core.mesh import DATA, mesh_of, replicated, shard
from jaxgen._core.programs import Program
from jaxgen._core.pytree import place_rows
from jaxgen._protocols.model import Model
from jaxgen._protocols.variants import ByRow, Change
from jaxgen.decode._engine.stamp import stamp_of
from jaxgen.decode._engine.weights import Weights
from jaxgen.decode._request.prefix import Maker

_SHARE_OF_MEMORY = 1 / 16
"""A bank has a slot for each request of the batch, but takes no more of a device than this."""


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """What a request's model adds to the engine's. It refers to none of the engine's weights.

    Attributes:
        stamp: Equal for the same model, so that its requests share pages and a slot.
        changes: The innermost first.
        maker: What the prefixes that it makes are marked with.
    """

    stamp: int
    changes: tuple[Change, ...]
    maker: Maker

    @classmethod
    def of(cls, given: Snapshot[Model], weights: Weights) -> "Variant | None":
        """`None` for the engine's own model."""
        model, changes = given.tree, list[Change]()
        with given.in_use():
            while stamp_of(flattened(model)) not in weights.stamps:
                if (change := model.as_change()) is None:
                    raise ValueError(
                        "model must be the engine's own, with LoRA factors (load_adapter, add_lora) or under "
                        "intervene; this one does not share the engine's current weights, or differs in another way"
                    )
                # A copy, since the caller may change a NumPy array in place.
                arrays = {name: x if isinstance(x, jax.Array) else np.array(x) for name, x in change.arrays.items()}
                model, changes = change.base, [change._replace(base=None, arrays=arrays), *changes]
            return cls(stamp_of(given.flat), tuple(changes), Maker.of(given.tree)) if changes else None

    @functools.cached_property
    def places(self) -> dict[Hashable, Change]:
        """The variant's changes, by the bank that each belongs in."""
        own = (change for change in self.changes if not change.zero_is_nothing)
        places: dict[Hashable, Change] = {change.kind: change for change in self.changes if change.zero_is_nothing}
        return places | {(depth, change.kind): change for depth, change in enumerate(own)}

    def alone(self, model: Model) -> Model:
        """The variant of these weights, for all rows."""
        for change in self.changes:
            model = change.apply(
                model, ByRow({name: jnp.asarray(array)[None] for name, array in change.arrays.items()})
            )
        return model


def pass_key(variant: Variant | None) -> Hashable:
    """What the variants of two requests must agree on to share a pass."""
    return () if variant is None else tuple(change.kind for change in variant.changes if not change.zero_is_nothing)


class _Bank:
    """The arrays of several changes of one kind, each in a slot. Slot 0 holds zeros."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size, self._shapes = batch_size, dict[Any, jax.ShapeDtypeStruct]()
        self.free()

    def free(self) -> None:
        """It keeps its shapes, so that later changes that fit them compile nothing."""
        self.arrays: dict[Any, Array] = {}
        self.slots: dict[int, int] = {}  # By a variant's stamp, the least recently loaded first.

    def widen(self, change: Change) -> None:
        for name, array in change.arrays.items():
            old = self._shapes.get(name)
            shape = array.shape if old is None else tuple(map(max, old.shape, array.shape))
            if old is None or old.shape != shape:
                self._shapes[name] = jax.ShapeDtypeStruct(shape, jax.typeof(array).dtype)
                self.free()

    @property
    def capacity(self) -> int:
        size = sum(math.prod(each.shape) * each.dtype.itemsize for each in self._shapes.values())
        return max(1, int(min(self._batch_size, _SHARE_OF_MEMORY * device_memory(1) / max(size, 1))))

    def load(self, needed: Mapping[int, Change], anchor: Array) -> bool:
        """Gives each of these a slot, and says whether that has changed the arrays."""
        missing = [stamp for stamp in needed if stamp not in self.slots]
        # Variants that were admitted before the bank was widened may be more than it should now hold.
        size = 1 + max(self.capacity, len(needed))
        if missing and (not self.slots or any(len(held) < size for held in self.arrays.values())):
            self.free()
            self.arrays = {name: _zeros(anchor, like=each, size=size) for name, each in self._shapes.items()}
            missing = list(needed)
        for stamp in missing:
            unused = sorted(set(range(1, size)) - set(self.slots.values()))
            slot = unused[0] if unused else self.slots.pop(next(old for old in self.slots if old not in needed))
            arrays, self.arrays = self.arrays, {}  # An interruption then leaves no array that has been used up.
            loaded, self.slots = self.slots, {}
            self.arrays = {
                name: _store(held, np.int32(slot), needed[stamp].arrays.get(name)) for name, held in arrays.items()
            }
            self.slots = loaded | {stamp: slot}
        return bool(missing)


class Variants:
    """The banks of one runner. `running` gives the variants of its running requests, which keep their slots."""

    def __init__(self, batch_size: int, running: Callable[[], Iterable[Variant | None]]) -> None:
        self._running = running
        self._batch_size, self._banks = batch_size, dict[Hashable, _Bank]()
        self._models: dict[Hashable, Snapshot[Model]] = {}

    def expect(self, variant: Variant | None) -> None:
        """Makes the banks wide enough for a request that has arrived."""
        if variant is not None:
            for place, change in variant.places.items():
                self._banks.setdefault(place, _Bank(self._batch_size)).widen(change)

    def has_room(self, variant: Variant | None) -> bool:
        if variant is None:
            return True
        needed = _needed([variant, *self._running()])
        return all(len(needed[place]) <= self._banks[place].capacity for place in variant.places)

    def free_unused(self, unfinished: Iterable[Variant | None]) -> None:
        if not self._banks:
            return
        in_use = {place for variant in set(unfinished) if variant is not None for place in variant.places}
        for place, bank in self._banks.items():
            if place not in in_use and bank.slots:
                bank.free()
                self.forget_models()
        if len(self._banks) > len(in_use) + 64:  # Each new function makes a new kind.
            self._banks = {place: self._banks[place] for place in in_use}

    def forget_models(self) -> None:
        self._models = {}

    def model_for(self, weights: Weights, rows: Sequence[Variant | None]) -> Snapshot[Model]:
        """The model of a pass whose rows have these variants, which have one `pass_key`. An idle row has `None`."""
        if not any(rows):
            return weights
        own, needed = _needed(rows), _needed([*rows, *self._running()])
        for place in own:
            if self._banks[place].load(needed[place], weights.anchor):
                self.forget_models()
        key = tuple(variant and variant.stamp for variant in rows)
        if key not in self._models:
            if len(self._models) > 8:
                self.forget_models()
            self._models[key] = Snapshot(self._applied(weights, key, own))
        return self._models[key]

    def _applied(self, weights: Weights, stamps: Sequence[Any], own: Mapping[Hashable, Any]) -> Model:
        model, changes = weights.model, {place: next(iter(each.values())) for place, each in own.items()}
        for place in sorted(changes, key=lambda place: not changes[place].zero_is_nothing):
            bank, change = self._banks[place], changes[place]
            idle = 0 if change.zero_is_nothing else bank.slots[next(iter(own[place]))]
            index: Any = np.array([bank.slots[stamp] if stamp in own[place] else idle for stamp in stamps], np.int32)
            model = change.apply(model, ByRow(bank.arrays, weights.put(index, DATA)))
        return model


def _needed(variants: Iterable[Variant | None]) -> dict[Hashable, dict[int, Change]]:
    """For each bank, the changes that these variants have in it, by their stamps."""
    needed: dict[Hashable, dict[int, Change]] = {}
    for variant in filter(None, dict.fromkeys(variants)):
        for place, change in variant.places.items():
            needed.setdefault(place, {})[variant.stamp] = change
    return needed


@Program
def _zeros(anchor: Array, *, like: jax.ShapeDtypeStruct, size: int) -> Array:
    return shard(mesh_of(anchor), jnp.zeros((size, *like.shape), like.dtype) + anchor.astype(like.dtype))


def _stored(held: Array, slot: Array, array: Array | None) -> Array:
    return replicated(place_rows(held, slot, jnp.zeros_like(held[:1]) if array is None else array[None]))


_store = Program(_stored, donate=0)
