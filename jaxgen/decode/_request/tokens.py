"""Parses batches of token ids in the forms that callers have them, and checks them."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from numpy.typing import ArrayLike

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.buckets import bucket
from jaxgen._core.pytree import PyTree, first, pad_rows

IGNORED_LABEL = -100


class Tokens(PyTree):
    """Ids and which of them are real. They are NumPy arrays wherever their values are known."""

    ids: Int[Array, "*rows width"]
    mask: Bool[Array, "*rows width"]

    @classmethod
    def parse(
        cls, name: str, ids: object, mask_name: str = "", mask: ArrayLike | None = None, ranks: tuple[int, ...] = (2,)
    ) -> Self:
        """From an array of any library, one flat sequence, or ragged lists."""
        ids, present = _rectangular(name, ids)
        if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"{name} must hold integer token ids, got {ids.dtype}")
        if mask is not None:
            mask, mask_present = _rectangular(mask_name, mask)
            if not np.array_equal(present, mask_present):
                raise ValueError(
                    f"{mask_name} must have the shape of {name}, row by row: got {mask.shape} and {ids.shape}"
                )
            if not is_traced(mask) and not np.isin(mask, (0, 1)).all():
                raise ValueError(f"{mask_name} must hold only 0 and 1, got {mask[~np.isin(mask, (0, 1))][0]!r}")
            present = mask != 0
        if ids.ndim == 1:
            ids, present = ids[None], present[None]
        if ids.ndim not in ranks or 0 in ids.shape[:-1]:
            axes = " or ".join({2: "[batch, length]", 3: "[batch, n, length]"}[rank] for rank in ranks)
            raise ValueError(f"{name} must be one sequence or {axes} with at least one row, got shape {ids.shape}")
        return cls(ids if ids.size else ids.astype(np.int32), present)

    @classmethod
    def of_lengths(cls, ids: Int[Array, "*rows width"], lengths: Int[Array, "*rows"]) -> Self:
        return cls(ids, first(lengths, ids.shape[-1]))

    @property
    def known_lengths(self) -> Any:
        """The number of real tokens in each row, or `None` if the mask is traced."""
        return None if is_traced(self.mask) else self.mask.sum(axis=-1)

    def require_tokens(self, name: str) -> Self:
        lengths = self.known_lengths if self.ids.shape[-1] else np.zeros(len(self.ids))
        if lengths is not None and not lengths.all():
            raise ValueError(f"row {np.argmin(lengths)} of {name} has no real token")
        return self

    def require_vocabulary(self, name: str, vocab_size: int) -> Self:
        if not is_traced(self) and (outside := self.mask & ((self.ids < 0) | (self.ids >= vocab_size))).any():
            where = np.argwhere(outside)[0].tolist()
            raise ValueError(f"{name}{where} is {self.ids[tuple(where)]}; the model's ids are 0 to {vocab_size - 1}")
        return self

    def padded(self, width: int | None = None) -> Self:
        """As int32, with padding up to the compile bucket."""
        width = bucket(self.ids.shape[-1]) if width is None else width
        widths = [(0, 0)] * (self.ids.ndim - 1) + [(0, width - self.ids.shape[-1])]
        ids, mask = (numpy_for(array).pad(array, widths) for array in (self.ids, self.mask))
        return type(self)(ids.astype(np.int32), mask)

    def with_rows(self, rows: int) -> Self:
        """With more rows, which have no real token."""
        return pad_rows(self, rows)

    def packed(self, vocab_size: int) -> tuple[Int[Array, "*rows width"], Int[Array, "*rows"], Bool[Array, "*rows"]]:
        """The rows with their padding on the right, their lengths, and which hold only valid ids."""
        xp = numpy_for(self)
        order = xp.argsort(~self.mask, axis=-1, stable=True)
        ids = xp.take_along_axis(xp.where(self.mask, self.ids, 0), order, axis=-1).astype(np.int32)
        inside = (ids >= 0) & (ids < vocab_size)
        return xp.where(inside, ids, 0), self.mask.sum(axis=-1, dtype=np.int32), inside.all(axis=-1)


def appended(
    tokens: Int[Array, "rows width"], lengths: Array, new: Int[Array, "rows new"], count: Array, slots: int
) -> Int[Array, "rows slots"]:
    """Each row's first `lengths` tokens, then the first `count` of `new`, then zeros."""
    xp = numpy_for(tokens, lengths, new, count)
    offset = xp.arange(slots) - lengths[:, None]
    before = xp.pad(tokens, ((0, 0), (0, max(0, slots - tokens.shape[1]))))[:, :slots]
    after = xp.take_along_axis(xp.pad(new, ((0, 0), (0, 1))), xp.clip(offset, 0, new.shape[1]), axis=1)
    return xp.where(offset < 0, before, after * (offset < count[:, None])).astype(np.int32)


def _rectangular(name: str, value: Any) -> tuple[Any, Any]:
    """The value as one array, with ragged rows padded by zeros, and the mask of the entries that were given."""
    if isinstance(value, str | bytes) or not (hasattr(value, "shape") or isinstance(value, Sequence)):
        hint = "; tokenize text first" if isinstance(value, str) else ""
        raise TypeError(f"{name} must be an array or lists of numbers, got {type(value).__name__}{hint}")
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    if hasattr(value, "shape") and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list) and set(map(type, value)) == {int}:  # The usual row, without a look at each id.
        value = np.asarray(value)
    nested = isinstance(value, Sequence) and any(isinstance(row, Sequence) or getattr(row, "ndim", 0) for row in value)
    if not nested:
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        return array, np.ones(array.shape, bool)

    rows = [_rectangular(f"each row of {name}", row) for row in value]
    if len({array.shape[:-1] for array, _ in rows if array.ndim}) != 1 or any(not array.ndim for array, _ in rows):
        shapes = [array.shape for array, _ in rows]
        raise ValueError(f"the rows of {name} may differ only in their last length, got shapes {shapes}")
    width = max(array.shape[-1] for array, _ in rows)
    dtype = (
        jnp.result_type(*(a for a, _ in rows))
        if is_traced(value)
        else np.result_type(bool, *(a for a, _ in rows if a.size))
    )

    def stack(arrays: Sequence[Any]) -> Any:
        xp = numpy_for(arrays)
        return xp.stack([xp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, width - a.shape[-1])]) for a in arrays])

    return stack([array.astype(dtype) for array, _ in rows]), stack([present for _, present in rows])
