"""Continuous batching: a batch whose rows take the next prompt as soon as they finish."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxgen._core.arguments import is_traced, whole_number
from jaxgen._core.programs import Program
from jaxgen._core.types import Tree
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.results import Generation
from jaxgen.decode._request.inputs import checked_capacity, checked_features, checked_model
from jaxgen.decode._request.plan import Plan, make_plan
from jaxgen.decode._request.prefix import Prefix, checked_prefix
from jaxgen.decode._request.request import Request, checked_keys, make_request
from jaxgen.decode._rolling_batch import RollingBatch


def generate_many(
    model: Model,
    prompts: Iterable[Any] | None = None,
    *,
    batch_size: int,
    max_new_tokens: int | Callable[[int], int] | None = None,
    capacity: int | None = None,
    key: Array | None = None,
    decoder_input_ids: ArrayLike | None = None,
    prefix: Prefix | None = None,
    return_prefix: bool = False,
    source: Tree = None,
    negative_prompt_ids: ArrayLike | None = None,
    **arguments: Any,
) -> Iterator[tuple[int, Generation]]:
    """Generates for any number of prompts, and yields `(index, result)` as each one finishes.

    A row takes the next prompt as soon as it is free, so no row waits for a long neighbour. Each result is what
    `generate` gives for that prompt alone. Settings with one value per prompt are refused, since prompts move.
    At Ctrl-C it yields the rows that have finished, and then raises `KeyboardInterrupt`.

    Args:
        model: As for `generate`.
        prompts: Any iterable of unpadded token lists, an endless one too. It is read only as rows come free.
        batch_size: How many prompts run at a time.
        max_new_tokens: An int, or a function of the prompt's index.
        capacity: The most tokens that a prompt and its budget may take together, which bounds the memory. By default
            the prefix's, else the model's context.
        key: One key, from which prompt i draws with `jax.random.fold_in(key, i)`; or a function from i to its key.
        decoder_input_ids: For an encoder-decoder: one forced start for all prompts.
        prefix: One row that comes before every prompt and is held once, or one row for each prompt.
        return_prefix: Also return each prompt followed by its results.
        source: In place of `prompts`, for an encoder that does not read tokens: arrays with one row per prompt.
        negative_prompt_ids: For guidance: one unpadded sequence for all prompts.
        **arguments: The other arguments of `generate`, but for the masks.

    Raises:
        ValueError: At once for a bad argument. For a bad prompt, with its index, once every prompt before it has been
            yielded. The same goes for an error that `prompts` itself raises.

    Example:
        ```python
        for index, result in decode.generate_many(model, [[464], [15496, 11], [40]], batch_size=2, max_new_tokens=4):
            print(index, result.tolist())
        ```
    """
    model = checked_model(model)
    if is_traced(model, prefix):
        raise TypeError("generate_many runs from Python; inside jit, use generate")
    plan = make_plan(model, max_new_tokens=1 if callable(max_new_tokens) else max_new_tokens, **arguments)
    if isinstance(plan.limits.max_new_tokens, tuple):
        raise ValueError("here max_new_tokens is one number, or a function of the prompt's index")
    prefix = None if prefix is None else checked_prefix(model, prefix)
    return generate_many_planned(
        model,
        plan,
        prompts,
        batch_size=whole_number("batch_size", batch_size, 1),
        budget=max_new_tokens if callable(max_new_tokens) else None,
        limit=checked_capacity(capacity, prefix) or model.max_positions or model.trained_positions,
        key=key,
        decoder_input_ids=decoder_input_ids,
        prefix=prefix,
        return_prefix=return_prefix,
        source=source,
        negative_prompt_ids=negative_prompt_ids,
    )


def generate_many_planned(
    model: Model,
    plan: Plan,
    prompts: Iterable[Any] | None,
    *,
    batch_size: int,
    budget: Callable[[int], int] | None = None,
    limit: int | None = None,
    key: Any = None,
    prefix: Prefix | None = None,
    source: Tree = None,
    **given: Any,
) -> Iterator[tuple[int, Generation]]:
    """`generate_many`, for a checked model and its plan. `budget` replaces the plan's `max_new_tokens`."""
    if budget is None:
        plan.limits.steps(1)
    plan.check(model, None)
    if not callable(key) and (data := checked_keys(key, None, plan.strategy)) is not None:
        impl = jax.random.key_impl(key) if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) else None
        impl = impl or ("threefry2x32" if len(data) == 2 else "rbg")

        def key(index: int) -> jax.Array:
            return _fold_in(data, np.uint32(index), impl=impl)

    rows = 1 if prefix is None else len(prefix.lengths)
    if source is not None:
        if prompts is not None:
            raise ValueError("with source, prompts must be None")
        source, count = checked_features(source)
        prompts = [None] * count
    elif prompts is None:
        if prefix is None:
            raise TypeError("pass prompts, a prefix or a source")
        prompts = [[]] * rows
    if rows > 1 and isinstance(prompts, Sized):
        _require_rows(rows, len(prompts))

    def request(index: int, prompt: Any) -> Request:
        own = (
            plan
            if budget is None
            else plan.with_limits(max_new_tokens=whole_number("max_new_tokens", budget(index), 0))
        )
        if 1 < rows <= index:
            _require_rows(rows, index + 1)
        start = prefix if prefix is None or rows == 1 else prefix.take([index])
        features = jax.tree.map(lambda leaf: np.asarray(leaf)[index : index + 1], source)
        own_key = checked_keys(None if key is None else key(index), None, plan.strategy)
        return _checked(
            limit,
            make_request(
                model,
                own,
                prompt,
                key=None if own_key is None else own_key[None],
                prefix=start,
                source=features,
                batch_size=batch_size,
                shares_prefix=rows == 1,
                **given,
            ),
        )

    def requests(prompts: Iterable[Any]) -> Iterator[tuple[int, Request]]:
        index = -1
        for index, prompt in enumerate(prompts):
            try:
                checked = request(index, prompt)
            except (TypeError, ValueError) as error:
                raise (TypeError if isinstance(error, TypeError) else ValueError)(f"prompt {index}: {error}") from error
            yield index, checked
        if rows > 1:
            _require_rows(rows, index + 1)

    return _run(RollingBatch(model, plan, batch_size), requests(prompts))


@Program
def _fold_in(data: jax.Array, index: jax.Array, *, impl: object) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(data, impl=impl), index))


def _require_rows(rows: int, prompts: int) -> None:
    if rows != prompts:
        raise ValueError(f"the prefix has {rows} rows for {prompts} prompts: pass one row, or one each")


def _checked(limit: int | None, request: Request) -> Request:
    inputs = request.inputs
    if (lengths := inputs.known_lengths) is None or inputs.batch != 1:
        raise ValueError(f"a prompt must be one sequence of ids, got {inputs.batch} rows")
    needed = min(int(lengths[0]) + request.steps, int(request.max_length))
    needed = max(needed, 0 if inputs.source is None else int(inputs.source.known_lengths[0]))
    if limit is not None and needed > limit:
        raise ValueError(f"it needs room for {needed} tokens, and capacity is {limit}")
    return request


def _run(batch: RollingBatch, requests: Iterator[tuple[int, Request]]) -> Iterator[tuple[int, Generation]]:
    failure = None
    while True:
        arrivals: list[tuple[int, Request]] = []
        try:
            while len(arrivals) < batch.free and (arrival := next(requests, None)) is not None:
                arrivals.append(arrival)
        except Exception as error:
            failure = error  # It also ends `requests`, so the rows in flight run out and nothing new is started.
        batch.admit(arrivals)
        if batch.is_empty:
            break
        batch.run_until_some_finish()
        try:
            yield from batch.take_finished()
        except KeyboardInterrupt:
            yield from batch.take_finished()
            raise
    if failure is not None:
        raise failure
