"""Runs the step function from Python, as an iterator."""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from jaxgen._core.flat import Flat, Snapshot, kept_flat, tree_of
from jaxgen._core.mesh import DATA, mesh_of, replicated, shard
from jaxgen._core.programs import Program
from jaxgen._core.pytree import PyTree, first, pad_rows, where_rows
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.loop import Run
from jaxgen.decode._decoding.results import Generation, Step, StepInfo, with_key_counts
from jaxgen.decode._decoding.search import committed, stop
from jaxgen.decode._decoding.state import finalize, results_of
from jaxgen.decode._decoding.step import Progress
from jaxgen.decode._decoding.views import info_at, shown_search
from jaxgen.decode._prefilling.prefill import prefill
from jaxgen.decode._request.inputs import checked_snapshot
from jaxgen.decode._request.plan import Plan
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.request import Request, choose_layout, make_request, split_arguments
from jaxgen.strategies._hypotheses import FinishReason


def stream(model: Model, input_ids: Any = None, **arguments: Any) -> "Stream":
    """Like `generate`, with the same arguments and results, but yields a `Step` for each token position.

    The arguments are checked and the prompts are prefilled at once. Later work is done only when a step is asked for.

    Example:
        ```python
        for step in decode.stream(model, [[464, 3139, 286, 4881, 318]], max_new_tokens=8):
            print(step.tokens, step.logprobs)
        ```
    """
    snapshot = Snapshot(checked_snapshot(model).flat.tree)  # A copy, since the caller may change the model meanwhile.
    with snapshot.in_use():
        plan, batch = split_arguments(snapshot.tree, input_ids, arguments)
        return Stream(snapshot, plan, make_request(snapshot.tree, plan, batch))


class Stream(Iterator[Step]):
    """An iterator of `Step`, made by `stream`. As a context manager it closes itself."""

    def __init__(self, snapshot: Snapshot[Model], plan: Plan, request: Request) -> None:
        self._run: Run | None = Run(snapshot, plan.for_device, request, choose_layout(snapshot.tree, plan, request))
        self._model: Model | None = snapshot.tree
        self._state = self._run.state.replace(_memory=None)  # It is brought up to date when the stream is closed.
        if isinstance(self._state._progress.shown, jax.core.Tracer):
            raise TypeError("stream runs from Python; inside jit, use generate, or init, step and finalize")
        self._progress, self._plan = self._state._progress, kept_flat(self._state._plan.for_results)
        self._batch, self._steps = request.inputs.batch, request.steps
        self._index, self._done = 0, self._steps == 0
        self._committed: list[Any] = [(np.zeros(0, np.int32), np.zeros(0, np.float32))] * self._batch

    def __len__(self) -> int:
        """The most steps that the stream can take."""
        return self._steps

    def __next__(self) -> Step:
        if self._done:
            self.close()
            raise StopIteration
        report = self._step()
        index, self._index, self._done = self._index, self._index + 1, bool(report.info.finished.all())
        for row, count in enumerate(report.committed_lengths):
            if count > len(self._committed[row][0]):
                self._committed[row] = report.committed[row, :count], report.committed_logprobs[row, :count]
        info = with_key_counts(report.info, self._state._key_counts)
        return Step._of(
            index=index,
            **{name: np.array(field) for name, field in vars(info).items() if field is not None},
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
            assert self._run is not None
            mask = pad_rows(mask.astype(bool), len(self._progress.shown))
            self._progress, active = _stop(self._state._plan, self._progress, mask)
            self._done = not active
            self._run.changed_outside(self._progress)

    def close(self) -> None:
        """Stops the work and frees the cache, unless it is to be returned. `result` gives what was made so far."""
        if self._run is not None:
            self._state = self._run.state.replace(_progress=self._progress)
        self._done, self._run = True, None
        if self._state._prompts is None:
            self._model, self._state = None, self._state.replace(_memory=None)

    def result(self) -> Generation:
        """Runs the steps that are left, and returns what `generate` returns."""
        for _ in self:
            pass
        if self._model is None:
            return finalize(self._state)
        model, state = self._model, self._state
        if self._has_memory() or state._plan.strategy.ranks:
            results = results_of(model, state)
            if results.prefix is None or np.all(results.prefix._valid):
                return results
        results = finalize(state.replace(_prompts=None))
        return results.replace(prefix=_prefilled_again(model, state._prompts, results))

    def _step(self) -> "_Report":
        run = self._run
        assert run is not None
        try:
            run.to_next_position()
            progress = tree_of(run.progress)
            shown, report = _report(self._plan, progress.replace(search=progress.search.without_rules))
            self._progress = run.progress = progress.replace(shown=shown)
        except BaseException:
            # The step may have used up the cache. The progress is never given away, so the results so far are whole.
            self._done = True
            raise
        return report.outline.unflatten([np.asarray(field)[: self._batch] for field in report.leaves])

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


def _prefilled_again(model: Model, prompts: Prefix | None, results: Generation) -> Prefix:
    """The results' prefix, where an interruption has lost the cache or a draft has run too far past them."""
    assert prompts is not None
    if prompts._has_vectors:
        raise ValueError(
            "this stream's cache was lost, and a prefix with embeddings or images cannot be prefilled again; "
            "run without return_prefix"
        )
    starts = (
        tokens[:length].tolist()
        for tokens, length in zip(*jax.device_get((prompts.tokens, prompts.lengths)), strict=True)
    )
    rows = [start + new for start, group in zip(starts, results.tolist(), strict=True) for new in group]
    return prefill(model, rows, capacity=prompts._capacity, images={})


@Program
def _report(plan: Plan, progress: Progress) -> tuple[Array, Flat[_Report]]:
    """Hands out one more position: the new count of them, and what is at it."""
    count = shard(mesh_of(progress), jnp.minimum(progress.shown + 1, progress.search.steps), DATA)
    shown = shown_search(plan, progress.replace(shown=count))
    sequences = jnp.where(first(shown.live.lengths, shown.live.tokens.shape[-1]), shown.live.tokens, plan.pad_token_id)
    report = _Report(info_at(plan, shown, progress.shown), sequences, *committed(plan, shown))
    return count, kept_flat(replicated(report))


@Program
def _stop(plan: Plan, progress: Progress, mask: Array) -> tuple[Progress, Array]:
    """Ends hypotheses where the consumer saw them, and drops what a draft has added to them since."""
    live = where_rows(mask, shown_search(plan, progress).live, progress.search.live)
    progress = progress.replace(search=stop(plan, progress.search.replace(live=live), mask, reason=FinishReason.STOP))
    return progress, replicated(shown_search(plan, progress).active.any())
