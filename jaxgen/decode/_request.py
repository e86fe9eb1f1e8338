"""Checks the arguments of a run on the host, and turns them into the pytree that the compiled loop takes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxgen._arguments import is_traced
from jaxgen._buckets import bucket
from jaxgen._model import Model
from jaxgen._pytree import PyTree, static
from jaxgen.config._resolve import Settings, resolve
from jaxgen.decode._drafts import PromptLookup
from jaxgen.decode._inputs import Inputs, check_positions, checked_model, read_inputs
from jaxgen.decode._memory import require_memory
from jaxgen.decode._plan import Draft, Plan
from jaxgen.decode._records import Recording
from jaxgen.strategies._base import Strategy
from jaxgen.transforms._base import Setup, traceable
from jaxgen.transforms._context import UNLIMITED


class Request(PyTree):
    """What to decode, padded to its compile buckets."""

    inputs: Inputs
    max_new_tokens: Int[Array, ""]
    max_length: Int[Array, ""]
    key: Array | None
    slots: int = static()


def prepare(
    model: Model,
    input_ids: Any,
    *,
    attention_mask: Any = None,
    decoder_input_ids: Any = None,
    key: Any = None,
    **options: Any,
) -> tuple[Model, Plan, Request, int]:
    """Returns what the loop takes, and the length of the results' token axis."""
    model = checked_model(model)
    plan, settings = make_plan(model, **options)
    inputs = read_inputs(model, input_ids, attention_mask, decoder_input_ids, settings.decoder_start_token_id)
    request, steps = make_request(model, plan, inputs, settings.max_new_tokens, settings.max_length, key)
    check_plan(model, plan, settings, request, len(inputs.prompt.ids))
    return model, plan, request, steps


def make_plan(
    model: Model,
    *,
    max_new_tokens: Any = None,
    max_length: Any = None,
    strategy: Any = None,
    transform: Any = None,
    stop_when: Any = None,
    draft: Any = None,
    eos_token_id: Any = None,
    pad_token_id: Any = None,
    top_logprobs: Any = None,
    return_logits: Any = None,
    generation_config: Any = None,
    **unknown: Any,
) -> tuple[Plan, Settings]:
    if unknown:
        raise TypeError(f"unexpected argument {', '.join(unknown)}; the arguments are those of decode.generate")
    settings = resolve(
        model,
        generation_config,
        strategy=strategy,
        transform=transform,
        max_new_tokens=max_new_tokens,
        max_length=max_length,
        eos_token_id=eos_token_id,
        pad_token_id=pad_token_id,
        return_logits=return_logits,
    )
    plan = Plan(
        strategy=settings.strategy,
        transform=settings.transform,
        stop_when=None if stop_when is None else traceable("stop_when", stop_when),
        draft=_checked_draft(model, draft, settings),
        eos_token_ids=_int32(settings.eos_token_ids),
        pad_token_id=_int32(settings.pad_token_id),
        recording=Recording.of(top_logprobs, settings.return_logits, model.vocab_size),
    )
    return plan, settings


def make_request(
    model: Model, plan: Plan, inputs: Inputs, max_new_tokens: int | None, max_length: int | None, key: Any
) -> tuple[Request, int]:
    if max_new_tokens is None and max_length is None:
        raise ValueError("pass max_new_tokens or max_length, as an argument or in a generation config")
    batch, lengths = len(inputs.prompt.ids), inputs.prompt.known_lengths
    if max_length is not None and max_length <= (longest := 1 if lengths is None else lengths.max()):
        raise ValueError(f"max_length ({max_length}) leaves no room after a prompt of {longest} tokens")
    if max_new_tokens is not None:
        steps = max_new_tokens
    else:
        assert max_length is not None
        steps = max_length - (1 if is_traced(inputs) else int(lengths.min()))

    most_new, most_total = (min(UNLIMITED, UNLIMITED if n is None else n) for n in (max_new_tokens, max_length))
    # With a traced mask, only a request that not even the shortest possible prompt could meet is sure to be wrong.
    least = np.ones(batch, int) if lengths is None else lengths
    if model.max_positions is not None:
        check_positions(model, np.minimum(least + most_new, most_total), "the prompt and its new tokens")
    per_position = _BYTES_PER_TOKEN + 2 * plan.recording.bytes_per_position(model.vocab_size)
    require_memory(batch * plan.strategy.width * steps * per_position, describe(batch, plan.strategy.width, steps))
    if model.max_positions is None:
        check_positions(model, np.minimum(least + most_new, most_total), "the prompt and its new tokens")

    key = checked_key(key, batch, plan.strategy)
    return Request(inputs, _int32(most_new), _int32(most_total), key, bucket(steps)), steps


def check_plan(model: Model, plan: Plan, settings: Settings, request: Request, batch_size: int | None) -> None:
    """Lets the strategy and the transform object to the run."""
    lengths = request.inputs.prompt.known_lengths
    budgets = None if lengths is None else np.minimum(request.max_new_tokens, request.max_length - lengths)
    setup = Setup(model.vocab_size, settings.eos_token_ids, batch_size, lengths, budgets)
    plan.strategy.check(setup)
    plan.transform.check(setup)


def describe(batch: int, width: int, steps: int) -> str:
    return f"generating {batch} x {width} sequences of up to {steps:,} new tokens (max_new_tokens, max_length)"


_BYTES_PER_TOKEN = 29  # Four 32-bit records in the loop, and three and a mask in the result.


def _int32(value: Any) -> Any:
    return np.asarray(value, np.int32)


def _checked_draft(model: Model, draft: Any, settings: Settings) -> Draft | None:
    if draft is None and settings.prompt_lookup_num_tokens:
        draft = PromptLookup(settings.prompt_lookup_num_tokens, settings.max_matching_ngram_size or 3)
    if draft is None:
        return None
    if not isinstance(draft, Draft):
        raise TypeError(f"draft must be a decode.PromptLookup or a decode.DraftModel, got {type(draft).__name__}")
    if settings.strategy.reorders:
        name = type(settings.strategy).__name__
        raise ValueError(
            f"a draft (or prompt_lookup_num_tokens) works with greedy search and sampling, not with {name}"
        )
    draft.check(model)
    return draft


def checked_key(key: Any, batch: int | None, strategy: Strategy) -> Any:
    if key is None:
        if strategy.samples:
            raise ValueError(f"{type(strategy).__name__} draws random numbers: pass key=jax.random.key(seed)")
        return None
    if isinstance(key, list | tuple) and key and all(isinstance(one, jax.Array) for one in key):
        key = jnp.stack(key)
    if hasattr(key, "dtype") and key.dtype == np.uint32 and key.shape[-1:] in ((2,), (4,)):
        key = jax.random.wrap_key_data(key, impl="threefry2x32" if key.shape[-1] == 2 else "rbg")
    if not (hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0); got {key!r}")
    if key.shape not in ((), (batch,)):
        each = "" if batch is None else f", or {batch} for {batch} prompts"
        raise ValueError(f"key must be one key{each}; got shape {key.shape}")
    return key
