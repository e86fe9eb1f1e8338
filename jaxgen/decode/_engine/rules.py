"""Which plans can choose their tokens in one program, with a row of numbers for each."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxgen._core.programs import Program
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.search import begin
from jaxgen.decode._request.drafts import guess_count
from jaxgen.decode._request.plan import Plan
from jaxgen.strategies._prompts import Prompts

_SMALL = 1024
"""An array of up to so many numbers is copied for each row. A larger one, such as a constraint's table, is shared."""


class Rules:
    """A plan, taken apart once for any number of requests.

    Attributes:
        plan: Without its limits.
        structure: Plans with the same one differ only in small arrays.
        numbers: Those arrays, by their index among the leaves.
        guesses: How many tokens its draft guesses at a step.
        draft_model: The model of its draft, if it has one.
        is_roomy: Whether a context with much room to spare costs next to nothing.
        can_resize: Whether a search may be given more room while it runs. A state may depend on that in any way.
    """

    def __init__(self, model: Model, plan: Plan) -> None:
        self.plan, self.guesses = plan.for_device, guess_count(plan.draft)
        self._vocab_size = model.vocab_size
        self.draft_model = None if plan.draft is None else plan.draft.draft_model
        self.is_roomy, self._is_per_prompt = plan.takes_padding(model), plan.has_values_per_prompt(model)
        self._keeps_much = bool(plan.recording.return_logits or plan.layers.returns_any)
        leaves, structure = jax.tree.flatten(self.plan)
        weights = set(map(id, jax.tree.leaves(self.draft_model)))
        self.numbers = {at: np.array(x) for at, x in enumerate(leaves) if id(x) not in weights and _is_small(x)}
        kinds = [
            (n.shape, n.dtype) if (n := self.numbers.get(at)) is not None else id(x) for at, x in enumerate(leaves)
        ]
        self.structure: Hashable = structure, tuple(kinds)
        self._bytes, self._leaves = [array.tobytes() for array in self.numbers.values()], len(leaves)

    @functools.cached_property
    def can_resize(self) -> bool:
        return not self._keeps_much and (self.is_roomy or not _has_state(self.plan, self._vocab_size))

    def shares_numbers_with(self, other: "Rules") -> bool:
        """Whether this one plan serves a batch of both."""
        return not self._is_per_prompt and self._bytes == other._bytes

    def stacked(self, by_row: Mapping[int, "Rules"], rows: int) -> Plan:
        """The plan in which each row has the numbers of its own rules. A free row has those of this one."""
        each = [by_row.get(row, self).numbers for row in range(rows)]
        stacks = {at: np.stack([numbers[at] for numbers in each]) for at in self.numbers}
        return self.plan.replace(rows=[stacks.get(at) for at in range(self._leaves)])


def _has_state(plan: Plan, vocab_size: int) -> bool:
    """Whether a rule or the strategy has one. A plan that raises is left to do so when it runs."""
    rows = np.ones(1, np.int32)
    prompts: Any = Prompts(np.zeros((1, 64), np.int32), rows, rows, rows > 0)  # type: ignore[arg-type]
    try:
        search = _begin.trace(plan, prompts, slots=64, vocab_size=vocab_size)
    except Exception:
        return True
    return bool(jax.tree.leaves((search.transform_state, search.strategy_state, search.live._stopping)))


_begin = Program(begin)


def _is_small(leaf: Any) -> bool:
    is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
    return not is_key and np.size(leaf) <= _SMALL and getattr(leaf, "is_fully_addressable", True)
