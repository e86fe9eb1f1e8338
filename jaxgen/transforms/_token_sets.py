"""Sets of token ids as a setting."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgen._arguments import check_in_vocabulary, is_traced, token_ids
from jaxgen._buckets import power_of_two
from jaxgen._pytree import PyTree, static
from jaxgen.transforms._base import Logits, Setup
from jaxgen.transforms._settings import Setting


class TokenSet(PyTree):
    """One set of ids or one per prompt, padded with -1 to a size that sets of similar sizes share."""

    ids: Int[Array, "*batch k"]
    name: str = static()

    @classmethod
    def of(cls, name: str, ids: Any) -> "TokenSet":
        """From an id, a collection of ids, or one collection per prompt."""
        if is_traced(ids):
            return cls(jnp.atleast_1d(jnp.asarray(ids, jnp.int32)), name)
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        nested = isinstance(ids, list | tuple) and any(np.ndim(row) or isinstance(row, set) for row in ids)
        table = pad_rows([token_ids(name, row) for row in (ids if nested else [ids])])
        return cls(table if nested else table[0], name)

    def against(self, logits: Logits) -> Bool[Array, "..."]:
        """Which tokens are in the set, shaped to broadcast against `logits`."""
        vocab = logits.shape[-1]
        check_in_vocabulary(self.name, self.ids, vocab)

        def mark(ids: Array) -> Array:
            return jnp.zeros(vocab, bool).at[jnp.where(ids < 0, vocab, ids)].set(True, mode="drop")

        if self.ids.ndim == 1:
            return mark(self.ids)
        self._check_rows(logits.shape[0])
        return jax.vmap(mark)(self.ids).reshape(-1, *(1,) * (logits.ndim - 2), vocab)

    def check(self, setup: Setup) -> None:
        check_in_vocabulary(self.name, self.ids, setup.vocab_size)
        self._check_rows(setup.batch_size)

    def _check_rows(self, batch_size: int | None) -> None:
        Setting(np.empty(self.ids.shape[:-1]), self.name).check(batch_size)


def pad_rows(rows: list[tuple[int, ...]]) -> Any:
    """Ragged ids as a table with -1 after each row's end."""
    table = np.full((len(rows), power_of_two(max(map(len, rows), default=0), 8)), -1, np.int32)
    for slots, row in zip(table, rows, strict=True):
        slots[: len(row)] = row
    return table
