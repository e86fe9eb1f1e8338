"""How to decode: everything about a call that is checked once, whatever its prompts are."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._arguments import whole_number
from jaxgen._cache import Cache
from jaxgen._model import Model
from jaxgen._pytree import PyTree, static
from jaxgen._types import Tensor, Tree
from jaxgen.decode._layers import Layers
from jaxgen.decode._records import Recording
from jaxgen.strategies._base import Strategy
from jaxgen.transforms._base import Setup, Transform
from jaxgen.transforms._context import UNLIMITED, Context

if TYPE_CHECKING:
    from jaxgen.decode._search import Search


class Draft(PyTree):
    """Base class of the guessers for speculative decoding. A subclass is a frozen dataclass and a pytree.

    It defines `guess`, and `num_tokens` as a class attribute or a static field. A wrong guess costs only time.

    Example:
        ```python
        class Repeat(decode.Draft):
            num_tokens = 2

            def guess(self, context):
                return context.last_token[..., None].repeat(self.num_tokens, axis=-1)
        ```
    """

    def guess(self, context: Context) -> Int[Array, "batch n num_tokens"]:
        """The tokens that may follow each hypothesis, or -1 where there is no guess. It must treat all rows alike.

        If no running hypothesis has a guess, the step is an ordinary one.
        """
        raise NotImplementedError(f"{type(self).__name__} must define guess(self, context)")

    def check(self, model: Model) -> None:
        """Runs on the host before anything compiles, and raises if the draft cannot serve this model."""

    @property
    def _count(self) -> int:
        return whole_number(f"{type(self).__name__}.num_tokens", getattr(self, "num_tokens", None), 1)

    def _start(self, batch: int, read: Callable[[Model], Cache]) -> Tree:
        """The draft's own state, with one row per prompt. `read` has another model read the prompts."""

    def _propose(self, model: Model, plan: "Plan", search: "Search", state: Tree) -> tuple[Array, Array | None, Tree]:
        """The guesses; whether any is worth checking, or `None` if they always are; and the next state."""
        live = search.live
        guesses = jnp.asarray(self.guess(search.prompts.context(live.tokens, live.lengths, plan.eos_token_ids)))
        if guesses.shape != (shape := (*live.lengths.shape, self._count)) or guesses.dtype.kind not in "iu":
            raise ValueError(
                f"{type(self).__name__}.guess must return ids of shape {shape}, "
                f"got {guesses.dtype} of shape {guesses.shape}"
            )
        worthwhile = (live.running & (guesses[..., 0] >= 0)).any()
        return jnp.clip(guesses.astype(jnp.int32), 0, model.vocab_size - 1), worthwhile, state


@dataclasses.dataclass(frozen=True)
class Limits:
    """The settings that only the host needs. `max_new_tokens` is one number, or one per prompt."""

    max_new_tokens: int | tuple[int, ...] | None = None
    max_length: int | None = None
    decoder_start_token_id: int | None = None

    def budgets(self, lengths: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
        """How many tokens prompts of these lengths may get."""
        if self.max_length is not None and self.max_length <= lengths.max():
            raise ValueError(f"max_length ({self.max_length}) leaves no room after a prompt of {lengths.max()} tokens")
        return np.minimum(self.new_tokens(len(lengths)), min(self.max_length or UNLIMITED, UNLIMITED) - lengths)

    def new_tokens(self, batch: int) -> Int[np.ndarray, " batch"]:
        """`max_new_tokens` for each prompt."""
        each = (self.max_new_tokens,) * batch if not isinstance(self.max_new_tokens, tuple) else self.max_new_tokens
        if len(each) != batch:
            raise ValueError(f"max_new_tokens has {len(each)} values for {batch} prompts: pass one, or one each")
        return np.array([UNLIMITED if new is None else min(new, UNLIMITED) for new in each], np.int32)

    def steps(self, shortest: int) -> int:
        """The length of the results' token axis."""
        if self.max_new_tokens is not None:
            return max(self.max_new_tokens) if isinstance(self.max_new_tokens, tuple) else self.max_new_tokens
        if self.max_length is None:
            raise ValueError("pass max_new_tokens or max_length, as an argument or in a generation config")
        return self.max_length - shortest


class Plan(PyTree):
    """A call's arguments and its generation config, resolved and checked. Any number of batches can run on one."""

    strategy: Strategy
    transform: Transform
    stop_when: Callable[[Context], Array] | None
    draft: Draft | None
    eos_token_ids: Int[Tensor, " ends"]
    pad_token_id: Int[Tensor, ""]
    recording: Recording
    layers: Layers
    guidance_scale: Float[Tensor, ""] | None  # `None` without guidance.
    limits: Limits = static(default=Limits())

    def with_limits(self, **changes: Any) -> "Plan":
        """The same plan with another `max_new_tokens`, `max_length` or `decoder_start_token_id`."""
        return self.replace(limits=dataclasses.replace(self.limits, **changes))

    @property
    def for_device(self) -> "Plan":
        """Without the limits, so that new ones compile nothing."""
        return self.replace(limits=Limits())

    def check(
        self, model: Model, batch_size: int | None, lengths: np.ndarray | None = None, budgets: np.ndarray | None = None
    ) -> None:
        """Lets the strategy and the transform object to a run. The arguments are the fields of `Setup`."""
        setup = Setup(model.vocab_size, tuple(self.eos_token_ids.tolist()), batch_size, lengths, budgets)
        self.strategy.check(setup)
        self.transform.check(setup)
