"""Runs the step function from Python, as an iterator."""

import functools
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._model import Model
from jaxgen._pytree import Flattened, PyTree
from jaxgen.decode import _loop
from jaxgen.decode._generate import finish, start
from jaxgen.decode._request import Plan, prepare
from jaxgen.decode._results import Generation, Step, StepInfo, trim
from jaxgen.strategies._hypotheses import FinishReason
from jaxgen.transforms._context import first


def stream(model: Model, input_ids: Any, **arguments: Any) -> "Stream":
    """Like `generate`, with the same arguments and results, but yields a `Step` for each token position.

    The arguments are checked and the prompts are read at once. After that, work is done only when a step is asked for.
    """
    plan, request, steps = prepare(model, input_ids, **arguments)
    return Stream(model, plan, start(model, plan, request), steps)


class Stream(Iterator[Step]):
    """An iterator of `Step`, made by `stream`. As a context manager it closes itself."""

    def __init__(self, model: Model, plan: Plan, carry: _loop.Carry, steps: int) -> None:
        if isinstance(carry.search.steps, jax.core.Tracer):
            raise TypeError("stream runs from Python; inside jit, use generate, or init, step and finalize")
        self._model: Flattened | None = Flattened.of(model)
        self._plan, self._carry, self._steps = jax.device_put(plan), carry, steps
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
            search, active = _stop(self._plan, self._carry.search, mask.astype(bool))
            self._carry, self._done = self._carry.replace(search=search), not active

    def close(self) -> None:
        """Stops the work and frees the cache. `result` then gives what was made so far."""
        self._model, self._carry, self._done = None, self._carry.replace(cache=None), True

    def result(self) -> Generation:
        """Runs the steps that are left, and returns what `generate` returns."""
        for _ in self:
            pass
        return trim(finish(self._plan, self._carry.search), self._steps)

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


# The carry is private to the stream, so the cache can be updated in place.
@functools.partial(jax.jit, donate_argnames="carry")
def _advance(model: Flattened, plan: Plan, carry: _loop.Carry) -> tuple[_loop.Carry, _Report]:
    carry, info = _loop.advance(model.rebuild(), plan, carry)
    live = carry.search.live
    sequences = jnp.where(first(live.lengths, live.tokens.shape[-1]), live.tokens, plan.pad_token_id)
    return carry, _Report(info, sequences, *_committed(plan, carry.search))


@functools.partial(jax.jit, donate_argnames="search")
def _stop(plan: Plan, search: _loop.Search, mask: Array) -> tuple[_loop.Search, Array]:
    search = _loop.stop(plan, search, mask, FinishReason.STOP)
    return search, search.active.any()


def _committed(plan: Plan, search: _loop.Search) -> tuple[Array, Array, Array]:
    """The common start of the running hypotheses and of the ended ones that may still be returned."""
    results, scores = plan.strategy.results(search.strategy_state, search.live)
    contenders = search.live.join(results)
    counted = jnp.concatenate([search.live.running, scores > -jnp.inf], axis=1)
    one = contenders.take(counted.argmax(axis=1, keepdims=True))
    agrees = (contenders.tokens == one.tokens) & first(contenders.lengths, one.tokens.shape[-1])
    shared = (agrees | ~counted[..., None]).all(axis=1) & counted.any(axis=1, keepdims=True)
    return one.tokens[:, 0], one.logprobs[:, 0], jnp.cumprod(shared, axis=-1).sum(axis=-1)
