"""Runs the step function from Python, as an iterator."""

import functools
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._mesh import jit, replicated
from jaxgen._model import Model
from jaxgen._pytree import Flattened, PyTree, where_rows
from jaxgen.decode import _loop
from jaxgen.decode._generate import finish_shown
from jaxgen.decode._plan import Plan
from jaxgen.decode._request import Request, prepare
from jaxgen.decode._results import Generation, Step, StepInfo, trim
from jaxgen.decode._search import Search, stop
from jaxgen.strategies._hypotheses import FinishReason
from jaxgen.transforms._context import first


def stream(model: Model, input_ids: Any, **arguments: Any) -> "Stream":
    """Like `generate`, with the same arguments and results, but yields a `Step` for each token position.

    The arguments are checked and the prompts are read at once. After that, work is done only when a step is asked for.
    """
    model, plan, request, steps = prepare(model, input_ids, **arguments)
    return Stream(model, plan, request, steps)


class Stream(Iterator[Step]):
    """An iterator of `Step`, made by `stream`. As a context manager it closes itself."""

    def __init__(self, model: Model, plan: Plan, request: Request, steps: int) -> None:
        self._model: Flattened | None = Flattened.of(model)
        self._plan, self._steps = Flattened.of(plan), steps
        # Tracing finds a transform of the wrong shape now, and not at the first step.
        jax.eval_shape(_advance, self._model, self._plan, jax.eval_shape(_start, self._model, self._plan, request))
        self._carry = carry = _start(self._model, self._plan, request)
        if isinstance(carry.shown, jax.core.Tracer):
            raise TypeError("stream runs from Python; inside jit, use generate, or init, step and finalize")
        self._index, self._done = 0, steps == 0
        batch = len(carry.search.steps)
        self._committed = [(np.zeros(0, np.int32), np.zeros(0, np.float32))] * batch

    def __len__(self) -> int:
        """The most steps that the stream can take."""
        return self._steps

    def __next__(self) -> Step:
        if self._done:
            self.close()
            raise StopIteration
        self._carry, report = _advance(self._model, self._plan, self._carry)
        report = jax.device_get(report)
        index, self._index, self._done = self._index, self._index + 1, bool(report.info.finished.all())
        for row, count in enumerate(report.committed_lengths):
            if count > len(self._committed[row][0]):
                self._committed[row] = report.committed[row, :count], report.committed_logprobs[row, :count]
        return Step(
            index=index,
            **{name: np.array(field) for name, field in vars(report.info).items()},
            sequences=np.array(report.sequences[..., : index + 1]),
            committed=[np.array(tokens) for tokens, _ in self._committed],
            committed_logprobs=[np.array(logprobs) for _, logprobs in self._committed],
        )

    def finish(self, mask: Any) -> None:
        """Ends the hypotheses marked in a `[batch, n]` mask with `STOP`.

        Under beam search it ends each prompt whose live beams are all marked, and they compete with its other results.
        """
        mask, shape = np.asarray(mask), self._carry.search.live.lengths.shape
        if mask.shape != shape or not np.isin(mask, (0, 1)).all():
            raise ValueError(
                f"mask must be booleans shaped like a step's tokens, {shape}; got {mask.dtype} {mask.shape}"
            )
        if not self._done:
            search, active = _stop(self._plan, self._carry.replace(cache=None, draft_state=None), mask.astype(bool))
            self._carry, self._done = self._carry.replace(search=search), not active

    def close(self) -> None:
        """Stops the work and frees the cache. `result` then gives what was made so far."""
        self._model, self._carry, self._done = None, self._carry.replace(cache=None, draft_state=None), True

    def result(self) -> Generation:
        """Runs the steps that are left, and returns what `generate` returns."""
        for _ in self:
            pass
        return trim(finish_shown(self._plan.rebuild(), self._carry), self._steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Report(PyTree):
    """What the host needs of a step."""

    info: StepInfo
    sequences: Int[Array, "batch n slots"]
    committed: Int[Array, "batch slots"]
    committed_logprobs: Float[Array, "batch slots"]
    committed_lengths: Int[Array, " batch"]


@jit
def _start(model: Flattened, plan: Flattened, request: Request) -> _loop.Carry:
    return _loop.start(model.rebuild(), plan.rebuild(), request)


# The carry is private to the stream, so the cache can be updated in place.
@functools.partial(jit, donate="carry")
def _advance(model: Flattened, flat_plan: Flattened, carry: _loop.Carry) -> tuple[_loop.Carry, _Report]:
    plan = flat_plan.rebuild()
    carry, info = _loop.step(model.rebuild(), plan, carry)
    shown = _loop.shown_search(plan, carry)
    sequences = jnp.where(first(shown.live.lengths, shown.live.tokens.shape[-1]), shown.live.tokens, plan.pad_token_id)
    return carry, replicated(_Report(info, sequences, *_committed(plan, shown)))


@jit
def _stop(flat_plan: Flattened, carry: _loop.Carry, mask: Array) -> tuple[Search, Array]:
    """Ends hypotheses where the consumer saw them, and drops what a draft has added to them since."""
    plan = flat_plan.rebuild()
    live = where_rows(mask, _loop.shown_search(plan, carry).live, carry.search.live)
    search = stop(plan, carry.search.replace(live=live), mask, FinishReason.STOP)
    return search, replicated(_loop.shown_search(plan, carry.replace(search=search)).active.any())


def _committed(plan: Plan, search: Search) -> tuple[Array, Array, Array]:
    """The common start of the running hypotheses and of the ended ones that may still be returned."""
    results, scores = plan.strategy.results(search.strategy_state, search.live)
    contenders = search.live.join(results)
    counted = jnp.concatenate([search.live.running, (scores > -jnp.inf) | (results.lengths > 0)], axis=1)
    one = contenders.take(counted.argmax(axis=1, keepdims=True))
    agrees = (contenders.tokens == one.tokens) & first(contenders.lengths, one.tokens.shape[-1])
    shared = (agrees | ~counted[..., None]).all(axis=1) & counted.any(axis=1, keepdims=True)
    return one.tokens[:, 0], one.logprobs[:, 0], jnp.cumprod(shared, axis=-1).sum(axis=-1)
