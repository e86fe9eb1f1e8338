"""Numeric settings that are a scalar or one value per prompt."""

import dataclasses
import math
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxgen._arguments import is_traced
from jaxgen._pytree import PyTree, expand_to, static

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
        """The value, shaped to broadcast along the leading axis of `array`."""
        if self.value.ndim:
            self.check(array.shape[0])
        return expand_to(self.value, array.ndim)

    def check(self, batch_size: int | None) -> None:
        if self.value.ndim and batch_size is None:
            raise ValueError(
                f"{self.name} has one value per prompt, but here prompts move between rows: pass one number"
            )
        if self.value.ndim and len(self.value) != batch_size:
            raise ValueError(
                f"{self.name} has {len(self.value)} values for {batch_size} prompts: pass one, or one each"
            )


def check_settings(owner: Any, batch_size: int | None) -> None:
    """Checks each `Setting` among the fields of a dataclass."""
    for field in dataclasses.fields(owner):
        if isinstance(setting := getattr(owner, field.name), Setting):
            setting.check(batch_size)


def _checked(name: str, value: Any, dtype: Any, low: float, high: float, above: bool) -> Any:
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    whole = dtype is np.int32
    if not (jnp.issubdtype(array.dtype, jnp.integer) or (not whole and jnp.issubdtype(array.dtype, jnp.floating))):
        raise TypeError(f"{name} must be {'an int' if whole else 'a number'} or one per prompt, got {value!r}")
    if array.ndim > 1:
        raise ValueError(f"{name} must be a scalar or have one value per prompt, got shape {array.shape}")
    if not is_traced(array) and not np.all(
        np.isfinite(array) & (array > low if above else array >= low) & (array <= high)
    ):
        limits = [f"{'above' if above else 'at least'} {low}"] * (low > -math.inf) + [f"at most {high}"] * (
            high < math.inf
        )
        raise ValueError(f"{name} must be {' and '.join(limits if whole else ['finite', *limits])}, got {value!r}")
    return array.astype(dtype)
