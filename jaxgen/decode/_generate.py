"""`generate`, and the three functions that it is made of."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
from jaxtyping import Array, Bool

from jaxgen._mesh import jit
from jaxgen._model import Model
from jaxgen._pytree import PyTree, static
from jaxgen.decode import _loop
from jaxgen.decode._inputs import checked_model
from jaxgen.decode._plan import Draft, Plan
from jaxgen.decode._request import Request, prepare
from jaxgen.decode._results import Generation, StepInfo, trim
from jaxgen.strategies._base import Strategy
from jaxgen.transforms._base import TransformLike
from jaxgen.transforms._context import Context

_start = jit(_loop.start)
_step = jit(_loop.step)


def generate(
    model: Model,
    input_ids: Any,
    *,
    attention_mask: Any = None,
    max_new_tokens: int | None = None,
    max_length: int | None = None,
    strategy: Strategy | None = None,
    transform: "TransformLike | None" = None,
    stop_when: Callable[[Context], Array] | None = None,
    draft: Draft | None = None,
    eos_token_id: int | Iterable[int] | None = None,
    pad_token_id: int | None = None,
    key: Array | None = None,
    decoder_input_ids: Any = None,
    top_logprobs: int | None = None,
    return_logits: Literal["raw", "processed"] | None = None,
    generation_config: Any = None,
) -> Generation:
    """Generates for a batch of prompts in one compiled loop.

    It also works inside the caller's `jax.jit`, `jax.vmap` and `lax.scan`. No gradient flows through it.

    Args:
        model: From `jaxgen.load_model`, or any `Model`.
        input_ids: `[batch, length]` ids (JAX, NumPy or torch), one flat sequence, or ragged lists. For an
            encoder-decoder, the source.
        attention_mask: 1 on real tokens, with padding on either side. Without it every token is real.
        max_new_tokens: The most tokens to add to each prompt.
        max_length: The most tokens in a row, its own real prompt tokens included. With both lengths, the first one
            reached ends the row.
        strategy: The search method; `Greedy()` by default.
        transform: A transform, a chain, or a function `(logits, context) -> logits`.
        stop_when: A function `context -> bool[batch, n]`, called once the new token is in the context. Where it is
            true the hypothesis ends with `STOP`. Beam search calls it on its candidates, so `n` can exceed the width.
        draft: A `PromptLookup` or a `DraftModel`, for speculative decoding. It changes the speed, not the result.
        eos_token_id: An id or several; by default the model's. `()` never stops early.
        pad_token_id: What fills `tokens` past a row's end. By default the model's, else the first end id, else 0.
        key: For strategies that sample: one random key, or one per prompt. From one, row b gets `fold_in(key, b)`.
        decoder_input_ids: For an encoder-decoder: a forced start of the output that begins with the start token. One
            for all prompts, or one each. It is not part of `tokens`.
        top_logprobs: Also return this many of the likeliest tokens at each position.
        return_logits: Also return the whole distribution at each position, before or after the transforms.
        generation_config: A `transformers.GenerationConfig`, a dict, a JSON file or a folder. Arguments override it,
            and it overrides the checkpoint's. Without one, only the checkpoint's token ids are used.

    Raises:
        ValueError: An argument has a bad value. Raised before anything compiles.
        TypeError: An argument has a bad type.
    """
    model, plan, request, steps = prepare(**locals())
    return trim(_run(model, plan, request), steps)


@jit
def _run(model: Model, plan: Plan, request: Request) -> Generation:
    carry = jax.lax.while_loop(
        lambda carry: carry.search.active.any(),
        lambda carry: _loop.advance(model, plan, carry),
        _loop.start(model, plan, request),
    )
    return _loop.finish(plan, carry.search)


class State(PyTree):
    """A run between two steps. It is a pytree, whose contents are private."""

    _plan: Plan
    _carry: _loop.Carry
    _steps: int = static()

    @property
    def done(self) -> Bool[Array, ""]:
        """Whether every prompt is done."""
        return ~_loop.shown_search(self._plan, self._carry).active.any()


def init(model: Model, input_ids: Any, **arguments: Any) -> State:
    """Reads the prompts, and returns the state before the first token. Takes the arguments of `generate`."""
    model, plan, request, steps = prepare(model, input_ids, **arguments)
    return State(plan, _start(model, plan, request), steps)


def step(model: Model, state: State) -> tuple[State, StepInfo]:
    """Chooses one token for each running hypothesis.

    Shapes stay the same and the old state stays usable. Once `state.done`, a step changes no result.
    """
    carry, info = _step(checked_model(model), state._plan, state._carry)
    return state.replace(_carry=carry), info


def finalize(state: State) -> Generation:
    """Returns the results so far. Hypotheses that are still running end with `LENGTH`."""
    return trim(finish_shown(state._plan, state._carry), state._steps)


@jit
def finish_shown(plan: Plan, carry: _loop.Carry) -> Generation:
    return _loop.finish(plan, _loop.shown_search(plan, carry))
