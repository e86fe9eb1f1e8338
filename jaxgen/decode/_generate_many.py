"""`generate_many`: any number of prompts with one set of rules, through the engine."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxgen._core.arguments import whole_number
from jaxgen._core.programs import Program
from jaxgen._core.types import Tree
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.results import Generation
from jaxgen.decode._engine.engine import generation_of
from jaxgen.decode._engine.job import Job
from jaxgen.decode._engine.rules import Rules
from jaxgen.decode._engine.runner import Runner
from jaxgen.decode._request.inputs import PromptArguments, checked_capacity, checked_rows
from jaxgen.decode._request.keys import checked_keys
from jaxgen.decode._request.plan import make_plan
from jaxgen.decode._request.prefix import Prefix, checked_prefix
from jaxgen.strategies._base import Strategy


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

    It runs them on an `Engine` of its own, so no prompt waits or pays for a long neighbour. Each result is what
    `generate` gives for that prompt alone. For settings that differ between prompts, use an `Engine`.
    At Ctrl-C it yields the rows that have finished, and then raises `KeyboardInterrupt`.

    Args:
        model: As for `generate`.
        prompts: Any iterable of unpadded token lists, an endless one too. It is read only as rows come free.
        batch_size: How many prompts run at a time.
        max_new_tokens: An int, or a function of the prompt's index.
        capacity: The most tokens that a prompt and its budget may take together. By default
            the prefix's, else the model's context.
        key: One key, from which prompt i draws with `jax.random.fold_in(key, i)`; or a function from i to its key.
        decoder_input_ids: For an encoder-decoder: one forced start for all prompts.
        prefix: One row that comes before every prompt, or one row for each prompt.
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
    runner = Runner(model, batch_size)
    model = runner.model
    plan = make_plan(model, max_new_tokens=1 if callable(max_new_tokens) else max_new_tokens, **arguments)
    if isinstance(plan.limits.max_new_tokens, tuple):
        raise ValueError("here max_new_tokens is one number, or a function of the prompt's index")
    plan.limits.steps(1)
    plan.check(model, None)
    prefix = None if prefix is None else checked_prefix(model, prefix)
    limit = checked_capacity(capacity, prefix) or model.max_positions or model.trained_positions
    rules, key_of, rows = (
        Rules(model, plan),
        _keys_by_index(key, plan.strategy),
        1 if prefix is None else len(prefix.lengths),
    )
    if source is not None:
        if prompts is not None:
            raise ValueError("with source, prompts must be None")
        source, count = checked_rows("source", source)
        prompts = [None] * count
    elif prompts is None:
        if prefix is None:
            raise TypeError("pass prompts, a prefix or a source")
        prompts = [[]] * rows
    if rows > 1 and isinstance(prompts, Sized):
        _require_rows(rows, len(prompts))

    def make_job(index: int, prompt: Any) -> Job:
        own = plan
        if callable(max_new_tokens):
            own = plan.with_limits(max_new_tokens=whole_number("max_new_tokens", max_new_tokens(index), 0))
        if 1 < rows <= index:
            _require_rows(rows, index + 1)
        batch = PromptArguments(
            prompt,
            prefix=prefix if prefix is None or rows == 1 else prefix.take([index]),
            source=jax.tree.map(lambda leaf: np.asarray(leaf)[index : index + 1], source),
            decoder_input_ids=decoder_input_ids,
            key=key_of(index),
            return_prefix=return_prefix,
            negative_prompt_ids=negative_prompt_ids,
        )
        job = runner.make_job(own, batch, rules=rules)
        needed = max(job.length + job.budget, 0 if job.prompt.source is None else job.prompt.source.shape[1])
        if limit is not None and needed > limit:
            raise ValueError(f"it needs room for {needed} tokens, and capacity is {limit}")
        return job

    indices: dict[Job, int] = {}

    def jobs(prompts: Iterable[Any]) -> Iterator[Job]:
        index = -1
        for index, prompt in enumerate(prompts):
            try:
                indices[job := make_job(index, prompt)] = index
            except (TypeError, ValueError) as error:
                raise (TypeError if isinstance(error, TypeError) else ValueError)(f"prompt {index}: {error}") from error
            yield job
        if rows > 1:
            _require_rows(rows, index + 1)

    def result(job: Job) -> tuple[int, Generation]:
        generation = generation_of(job)
        return indices.pop(job), generation

    return runner.completed(jobs(prompts), batch_size, result)


def _keys_by_index(key: Any, strategy: Strategy) -> Callable[[int], Any]:
    """From a prompt's index to the data of its key, as one row."""
    if callable(key):
        return lambda index: None if (data := checked_keys(key(index), None, strategy)) is None else data[None]
    if (data := checked_keys(key, None, strategy)) is None:
        return lambda index: None
    impl = jax.random.key_impl(key) if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) else None
    impl = impl or ("threefry2x32" if len(data) == 2 else "rbg")
    return lambda index: np.asarray(_fold_in(data, np.uint32(index), impl=impl))[None]


@Program
def _fold_in(data: jax.Array, index: jax.Array, *, impl: object) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(data, impl=impl), index))


def _require_rows(rows: int, prompts: int) -> None:
    if rows != prompts:
        raise ValueError(f"the prefix has {rows} rows for {prompts} prompts: pass one row, or one each")
