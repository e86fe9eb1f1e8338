"""Sets of token ids as a setting."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgen._core.arguments import check_in_vocabulary, is_traced, token_ids
from jaxgen._core.buckets import power_of_two
from jaxgen._core.pytree import PyTree, static
from jaxgen.transforms._base import Logits, Setup
from jaxgen.transforms._settings import check_rows, prompts_in


class TokenSet(PyTree):
    """One set of ids or one per prompt, padded with -1 to a size that sets of similar sizes share."""

    ids: Int[Array, "*batch k"]
    name: str = static()

    @classmethod
    def of(cls, name: str, ids: Any) -> "TokenSet":
        """From an id, a collection of ids, or one collection per prompt."""
        if is_traced(ids):
            table = jnp.atleast_1d(jnp.asarray(ids))
            if table.ndim > 2 or not jnp.issubdtype(table.dtype, jnp.integer):
                raise TypeError(f"{name} must be ids, or one row of ids per prompt; got {jax.typeof(table)}")
            return cls(table, name)
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        nested = isinstance(ids, list | tuple) and any(map(is_collection, ids))
        table = pad_rows([token_ids(name, row) for row in (ids if nested else [ids])])
        return cls(table if nested else table[0], name)

    def against(self, logits: Logits) -> Bool[Array, "..."]:
        """Which tokens are in the set, shaped to broadcast against `logits`."""
        vocab = logits.shape[-1]
        self.check(Setup(vocab, (), prompts_in(logits)))

        def mark(ids: Array) -> Array:
            return jnp.zeros(vocab, bool).at[jnp.where(ids < 0, vocab, ids)].set(True, mode="drop")

        if self.ids.ndim == 1:
            return mark(self.ids)
        marks = jax.vmap(mark)(self.ids)
        return marks[0] if logits.ndim == 1 else jnp.expand_dims(marks, range(1, logits.ndim - 1))

    def check(self, setup: Setup) -> None:
        check_in_vocabulary(self.name, self.ids, setup.vocab_size)
        check_rows(self.name, self.ids.shape[:-1], setup.batch_size)


def is_collection(value: object) -> bool:
    """Whether `value` holds several things. A string and an array with no axis do not."""
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def pad_rows(rows: list[tuple[int, ...]]) -> Any:
    """Ragged ids as a table with -1 after each row's end."""
    table = np.full((len(rows), power_of_two(max(map(len, rows), default=0), 8)), -1, np.int32)
    for slots, row in zip(table, rows, strict=True):
        slots[: len(row)] = row
    return table
