"""Runs the step function from Python, as an iterator."""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from jaxgen._core.mesh import replicated
from jaxgen._core.programs import Program
from jaxgen._core.pytree import Flattened, PyTree, first, where_rows
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding import loop as _loop
from jaxgen.decode._decoding.results import Generation, Step, StepInfo
from jaxgen.decode._decoding.search import Search, stop
from jaxgen.decode._decoding.state import start, start_traced
from jaxgen.decode._generate import finalize, results_of
from jaxgen.decode._prefilling.prefill import prefill
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.request import Request, make_request, split_arguments
from jaxgen.strategies._hypotheses import FinishReason


def stream(model: Model, input_ids: Any = None, **arguments: Any) -> "Stream":
    """Like `generate`, with the same arguments and results, but yields a `Step` for each token position.

    The arguments are checked and the prompts are read at once. After that, work is done only when a step is asked for.

    Example:
        ```python
        for step in decode.stream(model, [[464, 3139, 286, 4881, 318]], max_new_tokens=8):
            print(step.tokens, step.logprobs)
        ```
    """
    model, plan, given = split_arguments(model, arguments)
    return stream_planned(model, plan, input_ids, **given)


def stream_planned(model: Model, plan: Plan, input_ids: ArrayLike, **given: Any) -> "Stream":
    """`stream`, for a checked model and its plan. It takes the other arguments, which belong to the prompts."""
    return Stream(model, plan.for_device, make_request(model, plan, input_ids, **given))


class Stream(Iterator[Step]):
    """An iterator of `Step`, made by `stream`. As a context manager it closes itself."""

    def __init__(self, model: Model, plan: Plan, request: Request) -> None:
        self._model: Flattened | None = Flattened.of(model)
        self._state = (start_traced if request.is_traced else start)(model, plan, request)
        if isinstance(self._state._progress.shown, jax.core.Tracer):
            raise TypeError("stream runs from Python; inside jit, use generate, or init, step and finalize")
        self._batch, self._steps = request.inputs.batch, request.steps
        self._unwatched = np.zeros(request.sizes.rows, bool)
        self._index, self._done = 0, self._steps == 0
        self._committed = [(np.zeros(0, np.int32), np.zeros(0, np.float32))] * self._batch

    def __len__(self) -> int:
        """The most steps that the stream can take."""
        return self._steps

    def __next__(self) -> Step:
        if self._done:
            self.close()
            raise StopIteration
        before = self._state._progress.shown
        self._step()
        report = jax.device_get(_report(self._state._plan, self._state._progress, before))
        report = jax.tree.map(lambda field: field[: self._batch], report)
        index, self._index, self._done = self._index, self._index + 1, bool(report.info.finished.all())
        for row, count in enumerate(report.committed_lengths):
            if count > len(self._committed[row][0]):
                self._committed[row] = report.committed[row, :count], report.committed_logprobs[row, :count]
        return Step._of(
            index=index,
            **{name: np.array(field) for name, field in vars(report.info).items() if field is not None},
            sequences=np.array(report.sequences[..., : index + 1]),
            committed=[np.array(tokens) for tokens, _ in self._committed],
            committed_logprobs=[np.array(logprobs) for _, logprobs in self._committed],
        )

    def finish(self, mask: ArrayLike) -> None:
        """Ends the hypotheses marked in a `[batch, n]` mask with `STOP`.

        Under beam search it ends each prompt whose live beams are all marked, and they compete with its other results.
        """
        mask, shape = np.asarray(mask), (self._batch, self._state._plan.strategy.width)
        if mask.shape != shape or not np.isin(mask, (0, 1)).all():
            raise ValueError(
                f"mask must be booleans shaped like a step's tokens, {shape}; got {mask.dtype} {mask.shape}"
            )
        if not self._done:
            mask = np.pad(mask.astype(bool), ((0, len(self._unwatched) - self._batch), (0, 0)))
            progress, active = _stop(self._state._plan, self._state._progress, mask)
            self._state, self._done = self._state.replace(_progress=progress), not active

    def close(self) -> None:
        """Stops the work and frees the cache, unless it is to be returned. `result` gives what was made so far."""
        self._done = True
        if self._state._prompts is None:
            self._model, self._state = None, self._state.replace(_memory=None)

    def result(self) -> Generation:
        """Runs the steps that are left, and returns what `generate` returns."""
        for _ in self:
            pass
        if self._model is None:
            return finalize(self._state)
        model, state = self._model.rebuild(), self._state
        if self._has_memory() or state._plan.strategy.ranks:
            results = results_of(model, state)
            if results.prefix is None or np.all(results.prefix._valid):
                return results
        results = finalize(state.replace(_prompts=None))
        return results.replace(prefix=_read_again(model, state._prompts, results))

    def _step(self) -> None:
        state = self._state
        try:
            progress, memory = _loop.run(
                self._model, state._plan, state._progress, state._memory, np.int32(1), self._unwatched
            )
            self._state = state.replace(_progress=progress, _memory=memory)
        except BaseException:
            # The step may have used up the cache. The progress is never given away, so the results so far are whole.
            self._done = True
            raise

    def _has_memory(self) -> bool:
        return not any(leaf.is_deleted() for leaf in jax.tree.leaves(self._state._memory))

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


def _read_again(model: Model, prompts: Prefix | None, results: Generation) -> Prefix:
    """The results' prefix, where an interruption has lost the cache or a draft has run too far past them."""
    assert prompts is not None
    if prompts._has_vectors:
        raise ValueError(
            "this stream's cache was lost, and a prefix with embeddings cannot be read again; run without return_prefix"
        )
    starts = (
        tokens[:length].tolist()
        for tokens, length in zip(*jax.device_get((prompts.tokens, prompts.lengths)), strict=True)
    )
    rows = [start + new for start, group in zip(starts, results.tolist(), strict=True) for new in group]
    return prefill(model, rows, capacity=prompts._capacity)


@Program
def _report(plan: Plan, progress: _loop.Progress, index: Array) -> _Report:
    shown = _loop.shown_search(plan, progress)
    sequences = jnp.where(first(shown.live.lengths, shown.live.tokens.shape[-1]), shown.live.tokens, plan.pad_token_id)
    return replicated(_Report(_loop.info_at(plan, shown, index), sequences, *_committed(plan, shown)))


@Program
def _stop(plan: Plan, progress: _loop.Progress, mask: Array) -> tuple[_loop.Progress, Array]:
    """Ends hypotheses where the consumer saw them, and drops what a draft has added to them since."""
    live = where_rows(mask, _loop.shown_search(plan, progress).live, progress.search.live)
    progress = progress.replace(search=stop(plan, progress.search.replace(live=live), mask, FinishReason.STOP))
    return progress, replicated(_loop.shown_search(plan, progress).active.any())


def _committed(plan: Plan, search: Search) -> tuple[Array, Array, Array]:
    """The common start of the running hypotheses and of the ended ones that may still be returned."""
    results, scores = plan.strategy.results(search.strategy_state, search.live)
    contenders = search.live.join(results)
    counted = jnp.concatenate([search.live.running, (scores > -jnp.inf) | (results.lengths > 0)], axis=1)
    one = contenders.take(counted.argmax(axis=1, keepdims=True))
    agrees = (contenders.tokens == one.tokens) & first(contenders.lengths, one.tokens.shape[-1])
    shared = (agrees | ~counted[..., None]).all(axis=1) & counted.any(axis=1, keepdims=True)
    return one.tokens[:, 0], one.logprobs[:, 0], jnp.cumprod(shared, axis=-1).sum(axis=-1)
