"""Says in words what a program is compiled for, for the log."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

_FEW = 3


class Argument(NamedTuple):
    """One argument of a program: what tells it from others, and the types of its arrays if it is traced."""

    identity: Hashable
    arrays: tuple[Any, ...] | None = None

    def __str__(self) -> str:
        if self.arrays is None:
            return f"{self.identity!r:.100}"
        if len(self.arrays) <= _FEW:
            return " ".join(map(_typed, self.arrays))
        return f"{len(self.arrays)} arrays up to {_typed(max(self.arrays, key=lambda x: math.prod(x.shape)))}"

    def change_from(self, old: "Argument") -> str:
        if self.arrays is None or old.arrays is None:
            return f"was {old}, and is {self}"
        if len(old.arrays) != len(self.arrays):
            return f"had {len(old.arrays)} arrays, and has {len(self.arrays)}"
        pairs = dict.fromkeys(zip(map(_typed, old.arrays), map(_typed, self.arrays), strict=True))
        changes = [f"{new} for {was}" for was, new in pairs if was != new]
        return f"has {', '.join(changes[:_FEW])}" if changes else "has another class, function or static field"


Signature = Mapping[str, Argument]


def signature_of(
    function: Callable[..., Any], outlines: Sequence[Hashable], leaves: Sequence[list[Any]], static: Mapping[str, Any]
) -> Signature:
    names = [*inspect.getfullargspec(function).args, *(f"argument {at}" for at in range(len(outlines)))]
    traced = (Argument(outline, tuple(map(jax.typeof, own))) for outline, own in zip(outlines, leaves, strict=True))
    return dict(zip(names, traced, strict=False)) | {name: Argument(value) for name, value in static.items()}


def sizes(signature: Signature) -> str:
    return "; ".join(f"{name}: {text}" for name, argument in signature.items() if (text := str(argument)))


def differences(signature: Signature, other: Signature) -> list[str]:
    shared = (name for name in signature if name in other and signature[name].identity != other[name].identity)
    return [f"{name} {signature[name].change_from(other[name])}" for name in shared]


def _typed(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"
