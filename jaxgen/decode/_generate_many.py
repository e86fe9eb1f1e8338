"""Continuous batching: a batch whose rows take the next prompt as soon as they finish."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgen._arguments import is_traced, whole_number
from jaxgen._model import Model
from jaxgen.config._resolve import Settings
from jaxgen.decode._inputs import checked_model, read_inputs
from jaxgen.decode._plan import Plan
from jaxgen.decode._request import check_plan, checked_key, make_plan, make_request
from jaxgen.decode._results import Generation
from jaxgen.decode._rolling_batch import Job, RollingBatch
from jaxgen.transforms._base import Setup


def generate_many(
    model: Model,
    prompts: Iterable[Any],
    *,
    batch_size: int,
    max_new_tokens: int | Callable[[int], int] | None = None,
    capacity: int | None = None,
    key: Any = None,
    decoder_input_ids: Any = None,
    **arguments: Any,
) -> Iterator[tuple[int, Generation]]:
    """Generates for any number of prompts, and yields `(index, result)` as each one finishes.

    A row takes the next prompt as soon as it is free, so no row waits for a long neighbour. Each result is what
    `generate` gives for that prompt alone. Settings with one value per prompt are refused, since prompts move.

    Args:
        model: As for `generate`.
        prompts: Any iterable of unpadded token lists, an endless one too. It is read only as rows come free.
        batch_size: How many prompts run at a time.
        max_new_tokens: An int, or a function of the prompt's index.
        capacity: The most tokens that a prompt and its budget may take together, which bounds the memory. By default
            the model's context.
        key: One key, from which prompt i draws with `jax.random.fold_in(key, i)`; or a function from i to its key.
        decoder_input_ids: For an encoder-decoder: one forced start for all prompts.
        **arguments: The other arguments of `generate`, but for `attention_mask`.

    Raises:
        ValueError: At once for a bad argument. For a bad prompt, with its index, once every prompt before it has been
            yielded. The same goes for an error that `prompts` itself raises.
    """
    model = checked_model(model)
    if is_traced(model):
        raise TypeError("generate_many runs from Python; inside jit, use generate")
    batch_size = whole_number("batch_size", batch_size, 1)
    capacity = (
        model.max_positions or model.trained_positions if capacity is None else whole_number("capacity", capacity, 1)
    )
    plan, settings = make_plan(model, max_new_tokens=1 if callable(max_new_tokens) else max_new_tokens, **arguments)
    if settings.max_new_tokens is None and settings.max_length is None:
        raise ValueError("pass max_new_tokens or max_length, as an argument or in a generation config")
    for checked in (plan.strategy, plan.transform):
        checked.check(Setup(model.vocab_size, settings.eos_token_ids, None))
    if not callable(key) and (key := checked_key(key, None, plan.strategy)) is not None:
        key = functools.partial(_fold_in, key)

    def job(index: int, prompt: Any) -> Job:
        try:
            budget = settings.max_new_tokens
            if callable(max_new_tokens):
                budget = whole_number("max_new_tokens", max_new_tokens(index), 0)
            own_key = checked_key(None if key is None else key(index), None, plan.strategy)
            return _job(model, plan, settings, capacity, index, prompt, decoder_input_ids, budget, own_key)
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"prompt {index}: {error}") from error

    jobs = (job(index, prompt) for index, prompt in enumerate(prompts))
    return _run(RollingBatch(model, plan, batch_size, capacity), jobs)


_fold_in = jax.jit(jax.random.fold_in)
_as_batch = jax.jit(lambda key: key[None])


def _job(
    model: Model,
    plan: Plan,
    settings: Settings,
    capacity: int | None,
    index: int,
    prompt: Any,
    decoder_input_ids: Any,
    budget: int | None,
    key: Any,
) -> Job:
    inputs = read_inputs(model, prompt, None, decoder_input_ids, settings.decoder_start_token_id)
    if len(inputs.prompt.ids) != 1:
        raise ValueError(f"a prompt must be one sequence of ids, got {len(inputs.prompt.ids)} rows")
    request, steps = make_request(
        model, plan, inputs, budget, settings.max_length, None if key is None else _as_batch(key)
    )
    needed = min(int(inputs.prompt.known_lengths[0]) + steps, int(request.max_length))
    needed = max(needed, 0 if inputs.source is None else int(np.max(inputs.source.known_lengths)))
    if capacity is not None and needed > capacity:
        raise ValueError(f"it needs room for {needed} tokens, and capacity is {capacity}")
    check_plan(model, plan, settings, request, None)
    return Job(index, request, steps)


def _run(batch: RollingBatch, jobs: Iterator[Job]) -> Iterator[tuple[int, Generation]]:
    failure = None
    while True:
        arrivals: list[Job] = []
        try:
            while len(arrivals) < batch.free and (job := next(jobs, None)) is not None:
                arrivals.append(job)
        except Exception as error:
            failure = error  # It also ends `jobs`, so the rows in flight run out and nothing new is started.
        batch.admit(arrivals)
        if batch.is_empty:
            break
        yield from batch.run_until_some_finish()
    if failure is not None:
        raise failure
