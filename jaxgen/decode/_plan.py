"""How to decode: everything about a run that is the same for every prompt."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Int

from jaxgen._model import Model
from jaxgen._pytree import PyTree
from jaxgen.decode._inputs import Inputs
from jaxgen.decode._records import Recording
from jaxgen.strategies._base import Strategy
from jaxgen.transforms._base import Transform
from jaxgen.transforms._context import Context


class Draft(PyTree):
    """A source of guesses at the next tokens. A subclass has the field `num_tokens`."""

    def check(self, model: Model) -> None:
        """Raises if the draft cannot serve this model."""

    def start(self, inputs: Inputs, width: int, slots: int) -> Any:
        """The draft's own state, with one row per prompt."""

    def propose(self, plan: "Plan", search: Any, state: Any) -> tuple[Int[Array, "batch n guesses"], Array | None, Any]:
        """The guesses; whether any is worth checking, or `None` if they always are; and the next state."""
        raise NotImplementedError


class Plan(PyTree):
    strategy: Strategy
    transform: Transform
    stop_when: Callable[[Context], Array] | None
    draft: Draft | None
    eos_token_ids: Int[Array, " ends"]
    pad_token_id: Int[Array, ""]
    recording: Recording
