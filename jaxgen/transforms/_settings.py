"""Numeric settings that are a scalar or one value per prompt."""

import dataclasses
import math
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgen._core.arguments import is_traced
from jaxgen._core.pytree import Converter, PyTree, expand_to, static
from jaxgen._core.types import Tensor

PerPrompt: TypeAlias = Any
"""A number, or a sequence or array with one number per prompt."""


class Setting(PyTree):
    """A checked number or `[batch]` numbers, under the name that errors give it."""

    value: Any
    name: str = static()

    @classmethod
    def real(
        cls, name: str, value: PerPrompt, low: float = -math.inf, high: float = math.inf, *, above: bool = False
    ) -> "Setting":
        """A finite float32 in `[low, high]`, or with `above` in `(low, high]`."""
        return cls(_checked(name, value, np.float32, low, high, above), name)

    @classmethod
    def count(cls, name: str, value: PerPrompt) -> "Setting":
        """An int32 that is not negative."""
        return cls(_checked(name, value, np.int32, 0, np.iinfo(np.int32).max, False), name)

    def against(self, array: Any) -> Any:
        """The value, shaped to broadcast along the leading axis of `array`, which is logits or `[batch, n]`."""
        check_rows(self.name, self.value.shape, prompts_in(array))
        return expand_to(self.value, array.ndim)

    def check(self, batch_size: int | None) -> None:
        check_rows(self.name, self.value.shape, batch_size)


def real(low: float = -math.inf, high: float = math.inf) -> Converter:
    """For a public field that holds the value of a `Setting.real`."""
    return lambda name, value: Setting.real(name, value, low, high).value


def prompts_in(array: Tensor) -> int:
    """The size of the leading axis. A lone row of logits has none, and belongs to one prompt."""
    return array.shape[0] if array.ndim > 1 else 1


def check_rows(name: str, rows: tuple[int, ...], batch_size: int | None) -> None:
    """Raises unless a setting is shared (`rows` is empty) or has one value for each prompt."""
    if rows and batch_size is None:
        raise ValueError(f"{name} has one value per prompt, but here prompts move between rows: pass one for all")
    if rows and rows[0] != batch_size:
        raise ValueError(f"{name} has {rows[0]} values for {batch_size} prompts: pass one, or one each")


def check_settings(owner: Any, batch_size: int | None) -> None:
    """Checks each `Setting` among the fields of a dataclass."""
    for field in dataclasses.fields(owner):
        if isinstance(setting := getattr(owner, field.name), Setting):
            setting.check(batch_size)


def _checked(name: str, value: object, dtype: DTypeLike, low: float, high: float, above: bool) -> Any:
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    whole = dtype is np.int32
    if not (jnp.issubdtype(array.dtype, jnp.integer) or (not whole and jnp.issubdtype(array.dtype, jnp.floating))):
        raise TypeError(f"{name} must be {'an int' if whole else 'a number'} or one per prompt, got {value!r}")
    if array.ndim > 1:
        raise ValueError(f"{name} must be a scalar or have one value per prompt, got shape {array.shape}")
    if is_traced(array):
        return array.astype(dtype)
    with np.errstate(over="ignore"):
        # A real number is checked as the float32 that it will be, in which 1e-50 is 0 and 1e50 is infinite.
        held = array if whole else array.astype(dtype)
    if not np.all(np.isfinite(held) & (held > low if above else held >= low) & (held <= high)):
        limits = [] if whole else ["finite"]
        limits += [f"{'above' if above else 'at least'} {low}"] if low > -math.inf else []
        limits += [f"at most {high}"] if high < math.inf else []
        raise ValueError(f"{name} must be {' and '.join(limits)}, got {value!r}")
    return held.astype(dtype)
