"""Checks a batch of prompts against a plan, and chooses the shapes in which it runs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32
from numpy.typing import ArrayLike

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.buckets import bucket, rung
from jaxgen._core.memory import require_memory
from jaxgen._core.programs import is_tracing
from jaxgen._core.pytree import PyTree, static
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.guidance import read_negative
from jaxgen.decode._request import shapes as _sizes
from jaxgen.decode._request.drafts import guess_count
from jaxgen.decode._request.inputs import (
    Inputs,
    check_capacity,
    check_positions,
    check_rotation,
    checked_capacity,
    checked_model,
    read_inputs,
)
from jaxgen.decode._request.plan import Plan, make_plan
from jaxgen.decode._request.tokens import Tokens
from jaxgen.strategies._base import Strategy
from jaxgen.transforms._context import UNLIMITED

_BYTES_PER_TOKEN = 29  # Four 32-bit records in the loop, and three and a mask in the result.
_OF_PROMPTS = (
    "attention_mask",
    "prefix",
    "source",
    "decoder_input_ids",
    "key",
    "capacity",
    "return_prefix",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
)


class Request(PyTree):
    """A checked batch of prompts, with all that belongs to them and not to the plan.

    Attributes:
        inputs: What the model reads.
        max_new_tokens: For each prompt.
        max_length: The most tokens in a row, by any of the limits.
        keys: The data of one random key, or of one for each prompt.
        negative: The negative prompts, if the caller gave some.
        sizes: The shapes in which the prompts are read.
        slots: The room for each hypothesis's new tokens.
        steps: The length of the results' token axis.
        capacity: As the caller or the prefix gave it.
        return_prefix: As the caller gave it.
        is_traced: Whether the values are unknown, so that the call is one program.
    """

    inputs: Inputs
    max_new_tokens: Int[Array, " batch"]
    max_length: Int[Array, ""]
    keys: UInt32[Array, "*batch words"] | None
    negative: Tokens | None
    sizes: _sizes.Sizes = static()
    slots: int = static()
    steps: int = static()
    capacity: int | None = static()
    return_prefix: bool = static()
    is_traced: bool = static()


def split_arguments(model: Model, arguments: dict[str, Any]) -> tuple[Model, Plan, dict[str, Any]]:
    """The checked model, the plan for the arguments of `generate`, and those of them that `make_request` takes."""
    model = checked_model(model)
    plan = make_plan(model, **{name: value for name, value in arguments.items() if name not in _OF_PROMPTS})
    return model, plan, {name: value for name, value in arguments.items() if name in _OF_PROMPTS}


def make_request(
    model: Model,
    plan: Plan,
    input_ids: ArrayLike,
    *,
    key: Any = None,
    capacity: object = None,
    return_prefix: bool = False,
    negative_prompt_ids: Any = None,
    negative_prompt_attention_mask: Any = None,
    batch_size: int | None = None,
    shares_prefix: bool | None = None,
    is_stepped: bool = False,
    **given: Any,
) -> Request:
    """Makes every check that can be made before anything compiles.

    `batch_size` and `shares_prefix` are for one prompt that will be a row of a larger batch. `is_stepped` is for a
    state that the caller gets, which each step may copy, so that filler is not cheap.
    """
    inputs = read_inputs(model, input_ids, **given, start=plan.limits.decoder_start_token_id)
    if not isinstance(return_prefix, bool):
        raise TypeError(f"return_prefix must be True or False, got {return_prefix!r}")
    if return_prefix and model.is_encoder_decoder:
        raise ValueError("return_prefix is for decoders; an encoder-decoder takes a forced start in decoder_input_ids")
    batch, lengths, capacity = inputs.batch, inputs.known_lengths, checked_capacity(capacity, inputs.prefix)
    is_guided = plan.guidance_scale is not None
    negative = read_negative(model, negative_prompt_ids, negative_prompt_attention_mask, batch, is_guided)
    traced = is_tracing() or is_traced(model, plan, inputs, key, negative)

    # With unknown lengths, only a request that not even the shortest possible prompt could meet is sure to be wrong.
    least = np.ones(batch, int) if lengths is None else lengths
    steps = plan.limits.steps(1 if is_traced(inputs) else int(least.min()))
    budgets, what = plan.limits.budgets(least), "the prompt and its new tokens"
    if model.max_positions is not None:
        check_positions(model, least + budgets, what)
    if not traced:
        check_capacity(capacity, least + budgets, what)
    per_position = _BYTES_PER_TOKEN + 2 * plan.recording.bytes_per_position(model.vocab_size)
    require_memory(batch * plan.strategy.width * steps * per_position, describe(batch, plan.strategy.width, steps))
    if size := batch * plan.strategy.width * steps * plan.layers.bytes_per_position:
        require_memory(2 * size, f"return_hidden, with {size / 2**30:,.1f} GiB of states to keep and to return,")
    if negative is not None and lengths is not None and negative.known_lengths is not None:
        reach = negative.known_lengths + budgets, "the negative prompt and its new tokens"
        check_positions(model, *reach)
        check_capacity(capacity, *reach)
    if model.max_positions is None:
        check_positions(model, least + budgets, what)
    check_rotation(model, inputs.prefix, lengths, budgets)
    keys = checked_keys(key, batch, plan.strategy)
    plan.check(model, None if batch_size else batch, lengths, None if lengths is None else budgets)

    limits = plan.limits.max_length, model.max_positions, capacity, UNLIMITED
    max_length = np.asarray(min(limit for limit in limits if limit is not None), np.int32)
    fields: tuple[Any, Any, Any] = plan.limits.new_tokens(batch), max_length, keys
    # The cache takes the new tokens as it took the prompt, unless hypotheses fork from it and nothing is kept.
    grows = return_prefix or not forks(plan.strategy, False)
    shares = not (return_prefix or is_guided) and (batch > 1 if shares_prefix is None else shares_prefix)
    guesses = guess_count(plan.draft)
    takes_padding = _sizes.takes_padding(model, plan)
    is_cheap, rows = takes_padding and not (is_stepped or traced), batch_size or batch
    if takes_padding and not (return_prefix or batch_size):
        rows = _sizes.rows_on_mesh(
            model, _sizes.padded_rows(model, inputs, plan.strategy.width == 1) if is_cheap else batch
        )
    if traced:
        inputs, slots = _sizes.bucketed(inputs), bucket(steps)
        longer = 0 if negative is None else max(0, negative.ids.shape[1] - inputs.prompt.ids.shape[1])
        sizes = _sizes.traced_sizes(inputs, rows, longer + (slots + guesses) * grows, shares=shares, capacity=capacity)
    else:
        longest = least if negative is None else np.maximum(least, negative.known_lengths)
        needed = int((longest + (budgets + guesses) * grows).max())
        # A prefix that is returned will grow, turn by turn.
        roomy = _sizes.ROOMY * (2 if return_prefix and rows == 1 else 1) if is_cheap else _sizes.LEAST_SLOTS
        sizes = _sizes.sizes_from_python(model, inputs, rows, needed, roomy, shares=shares, capacity=capacity)
        slots = _slots(model, plan, sizes, steps, is_cheap and not forks(plan.strategy, return_prefix))
    sizes = dataclasses.replace(sizes, forks=not grows)
    return Request(inputs, *fields, negative, sizes, slots, steps, capacity, return_prefix, traced)


def forks(strategy: Strategy, return_prefix: bool) -> bool:
    """Whether hypotheses share their prompt's cache. If not, each has a row of the cache to itself."""
    return strategy.reorders or (strategy.width > 1 and (strategy.ranks or not return_prefix))


def _slots(model: Model, plan: Plan, sizes: _sizes.Sizes, steps: int, is_cheap: bool) -> int:
    """Where slots cost a few numbers each, there are as many as the cache has, so that budgets share a program."""
    if plan.recording.return_logits or plan.layers.returned:
        return bucket(steps)
    if is_cheap and steps <= (sizes.own or sizes.slots):
        return sizes.own or sizes.slots
    return rung(steps, 16 if model.computes_empty_slots else _sizes.LEAST_SLOTS)


def describe(batch: int, width: int, steps: int) -> str:
    return f"generating {batch} x {width} sequences of up to {steps:,} new tokens (max_new_tokens, max_length)"


def checked_keys(key: Any, batch: int | None, strategy: Strategy) -> Any:
    """The data of one key or of `batch` keys, on the host if it is known."""
    if key is None:
        if strategy.samples:
            raise ValueError(f"{type(strategy).__name__} draws random numbers: pass key=jax.random.key(seed)")
        return None
    if isinstance(key, list | tuple) and key and all(hasattr(one, "dtype") for one in key):
        data = numpy_for(key).stack([_key_data(one) for one in key])
    else:
        data = _key_data(key)
    if data.shape[:-1] not in ((), (batch,)):
        each = "" if batch is None else f", or {batch} for {batch} prompts"
        raise ValueError(f"key must be one key{each}; got shape {data.shape[:-1]}")
    return data


def _key_data(key: Array) -> Any:
    if hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    elif not (hasattr(key, "dtype") and key.dtype == np.uint32 and key.shape[-1:] in ((2,), (4,))):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0); got {key!r}")
    return numpy_for(key).asarray(key)
