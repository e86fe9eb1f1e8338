"""What a session keeps from one call to the next."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxgen import decode
from jaxgen._protocols.model import Model
from jaxgen.text._starts import Starts, can_share, common_length


class KeptPrefix:
    """One row that a model has read. It is replaced only by a call that succeeds, so a failure leaves it whole."""

    def __init__(self) -> None:
        self._kept: tuple[decode.Prefix, list[weakref.ref]] | None = None

    @contextlib.contextmanager
    def resumed(
        self, model: Model, rows: Sequence[list[int]], *, more: int = 0, has_one_result: bool = False
    ) -> Iterator[Starts]:
        """The starts of a call's rows. It keeps the call's one result, or else what all the rows begin with."""

        def keep(prefix: decode.Prefix | None) -> None:
            self._kept = None if prefix is None else (prefix, list(map(weakref.ref, _parts(model))))

        if not rows or not can_share(model, max(map(len, rows)) + more):
            yield Starts(model)
            return
        shared = rows[0][: common_length(min(rows), max(rows))]
        known = self._start_of(model, shared)
        length = 0 if known is None else known.lengths.item()
        starts = Starts(model, shared[:length] if has_one_result else shared, known)
        starts.keep_result = keep if has_one_result else None
        yield starts
        # If it holds all of their start already, what it has after that may serve a chat's next turn.
        if not has_one_result and length < len(shared):
            keep(starts.read(starts.root)[0])

    def _start_of(self, model: Model, ids: list[int]) -> decode.Prefix | None:
        """As much of the ids as is kept."""
        if self._kept is None:
            return None
        prefix, parts = self._kept
        if [id(part()) for part in parts] != list(map(id, _parts(model))):
            return None
        length = common_length(np.asarray(prefix.tokens)[0, : prefix.lengths.item()].tolist(), ids)
        try:
            return prefix.truncate(length) if length else None
        except ValueError:  # A recurrent state, or a sliding window that has moved on, cannot go back.
            return None


def starts_of(
    kept_prefix: KeptPrefix | None, model: Model, rows: Sequence[list[int]], **options: Any
) -> contextlib.AbstractContextManager[Starts]:
    """`KeptPrefix.resumed` in a session, and a fresh start outside one."""
    return contextlib.nullcontext(Starts(model)) if kept_prefix is None else kept_prefix.resumed(model, rows, **options)


def _parts(model: Model) -> list[object]:
    """The objects of which one is replaced when the model is: by training, which NNX does in place, or by another."""
    return [model, *(leaf for leaf in jax.tree.leaves(model) if isinstance(leaf, jax.Array | np.ndarray))]
