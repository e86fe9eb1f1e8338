"""`generate`, and `init` and `step` for a loop of your own."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Never

import jax
import jax.numpy as jnp
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxgen._core.mesh import replicated
from jaxgen._core.programs import Program
from jaxgen._core.types import Tree
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.loop import Run, run_traced
from jaxgen.decode._decoding.results import Generation, StepInfo, with_key_counts
from jaxgen.decode._decoding.start import start, start_traced
from jaxgen.decode._decoding.state import State, results_of
from jaxgen.decode._decoding.step import Carry, advance, when
from jaxgen.decode._decoding.views import info_at, shown_search
from jaxgen.decode._request.drafts import Draft
from jaxgen.decode._request.inputs import PromptArguments, checked_model, checked_snapshot
from jaxgen.decode._request.plan import Plan, make_plan
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.request import choose_layout, make_request, parse_call, refuse_new_rotation
from jaxgen.strategies._base import Strategy
from jaxgen.transforms._base import TransformLike
from jaxgen.transforms._context import Context


def generate(
    model: Model,
    input_ids: Any = None,
    *,
    attention_mask: ArrayLike | None = None,
    max_new_tokens: int | Sequence[int] | None = None,
    max_length: int | None = None,
    strategy: Strategy | None = None,
    transform: "TransformLike | None" = None,
    stop_when: Callable[[Context], Array] | None = None,
    prune_when: Callable[[Context], Array] | None = None,
    draft: Draft | None = None,
    eos_token_id: int | Iterable[int] | None = None,
    pad_token_id: int | None = None,
    key: Array | None = None,
    decoder_input_ids: ArrayLike | None = None,
    top_logprobs: int | None = None,
    return_logits: Literal["raw", "processed"] | None = None,
    generation_config: Any = None,
    prefix: Prefix | None = None,
    return_prefix: bool = False,
    capacity: int | None = None,
    source: Tree = None,
    return_hidden: bool | Sequence[int] | None = None,
    return_attention: bool | Sequence[int] | None = None,
    negative_prompt_ids: ArrayLike | None = None,
    negative_prompt_attention_mask: ArrayLike | None = None,
    images: Any = None,
    **unknown: Never,
) -> Generation:
    """Generates for a batch of prompts in one call.

    Inside the caller's `jax.jit`, `jax.vmap` or `lax.scan` it is one compiled loop. No gradient flows through it.

    Args:
        model: From `jaxgen.load_model`, or any `Model`.
        input_ids: `[batch, length]` ids (JAX, NumPy or torch), one flat sequence, or ragged lists. For an
            encoder-decoder, the source. After a `prefix` it may be `None`, or have empty rows.
        attention_mask: 1 on real tokens, with padding on either side. Without it every token is real.
        max_new_tokens: The most tokens to add to each prompt: one number, or one for each.
        max_length: The most tokens in a row, its own real prompt tokens included. With both lengths, the first one
            reached ends the row.
        strategy: The search method; `Greedy()` by default.
        transform: A transform, a chain, or a function `(logits, context) -> logits`.
        stop_when: A function `context -> bool[batch, n]`, called once the new token is in the context. Where it is
            true the hypothesis ends with `STOP`. Beam search calls it on its candidates, so `n` can exceed the width.
            For one with state, see `StoppingRule`.
        prune_when: The same, but the hypothesis ends with `PRUNED`, unless it also stops.
        draft: A `Draft`, such as `PromptLookup`, for speculative decoding. It changes the speed, not the result.
        eos_token_id: An id or several; by default the model's. `()` never stops early.
        pad_token_id: What fills `tokens` past a row's end. By default the model's, else the first end id, else 0.
        key: For strategies that sample, and for `Context.key`: one random key, or one per prompt. From one, row b gets
            `fold_in(key, b)`.
        decoder_input_ids: For an encoder-decoder: a forced start of the output that begins with the start token. One
            for all prompts, or one each. It is not part of `tokens`.
        top_logprobs: Also return this many of the likeliest tokens at each position.
        return_logits: Also return the whole distribution at each position, before or after the transforms.
        generation_config: A `transformers.GenerationConfig`, a dict, a JSON file or a folder. Arguments override it,
            and it overrides the checkpoint's. Without one, only the checkpoint's token ids are used.
        prefix: What comes before `input_ids`, already prefilled: one row for all prompts, or one for each. The result
            is that of the joined prompts.
        return_prefix: Also return each prompt followed by each of its results, as `Generation.prefix`.
        capacity: The most tokens that a row will ever hold; by default the prefix's. With one result per prompt, the
            prefix that is returned then has the shapes of the one given.
        source: For an encoder that does not read tokens, in place of `input_ids`: any pytree of arrays with one row
            per prompt.
        return_hidden: Also return hidden states: `True` for every layer, or a list of layers. They are numbered as in
            transformers: 0 is the embeddings, and the last, also -1, has the final norm.
        return_attention: Also return attention weights: `True` for every block, or a list of their indices from 0.
        negative_prompt_ids: What a config's `guidance_scale` steers away from: one row, or one for each prompt. By
            default, each prompt's last token alone.
        negative_prompt_attention_mask: 1 on its real tokens.
        images: What the model's processor returns beside `input_ids` and `attention_mask`, or a list of such dicts.
            Their vectors take the places of the image tokens in turn, row after row.
        **unknown: Each is an error, which says what to pass in its place.

    Raises:
        ValueError: An argument has a bad value. Raised before anything compiles.
        TypeError: An argument has a bad type.

    Example:
        ```python
        out = decode.generate(model, [[464, 3139, 286, 4881, 318]], max_new_tokens=8, strategy=decode.Beam(4))
        print(out.tolist(), out.scores)
        ```
    """
    snapshot = checked_snapshot(model)
    model = snapshot.tree
    plan = make_plan(
        model,
        max_new_tokens=max_new_tokens,
        max_length=max_length,
        strategy=strategy,
        transform=transform,
        stop_when=stop_when,
        prune_when=prune_when,
        draft=draft,
        eos_token_id=eos_token_id,
        pad_token_id=pad_token_id,
        top_logprobs=top_logprobs,
        return_logits=return_logits,
        return_hidden=return_hidden,
        return_attention=return_attention,
        generation_config=generation_config,
        **unknown,
    )
    batch = PromptArguments(
        input_ids=input_ids,
        attention_mask=attention_mask,
        prefix=prefix,
        source=source,
        decoder_input_ids=decoder_input_ids,
        key=key,
        capacity=capacity,
        return_prefix=return_prefix,
        negative_prompt_ids=negative_prompt_ids,
        negative_prompt_attention_mask=negative_prompt_attention_mask,
        images=images,
    )
    with snapshot.in_use():
        request = make_request(model, plan, batch)
        layout = choose_layout(model, plan, request)
        if request.is_traced:  # Without `steps`, the same program serves every budget of a bucket.
            state = run_traced(model, plan.for_device, request.replace(steps=0), layout=layout)
            return results_of(model, state.replace(_steps=request.steps))
        return results_of(model, Run(snapshot, plan.for_device, request, layout).to_end())


def init(model: Model, input_ids: Any = None, **arguments: Any) -> State:
    """Prefills the prompts, and returns the state before the first token. Takes the arguments of `generate`.

    Example:
        ```python
        state = decode.init(model, [[464, 3139, 286]], max_new_tokens=8)
        state, infos = jax.lax.scan(lambda state, _: decode.step(model, state), state, length=8)
        print(infos.tokens, decode.finalize(state).tolist())
        ```
    """
    model, plan, batch = parse_call(model, input_ids, arguments)
    request = make_request(model, plan, batch)
    if (lengths := request.inputs.known_lengths) is not None:
        refuse_new_rotation(model, lengths, request.budgets, "by step")
    begin, layout = start_traced if request.is_traced else start, choose_layout(model, plan, request, is_stepped=True)
    return begin(model, plan.for_device, request.replace(steps=0), layout=layout).replace(_steps=request.steps)


def step(model: Model, state: State) -> tuple[State, StepInfo]:
    """Chooses one token for each running hypothesis.

    Shapes stay the same and the old state stays usable. Once `state.done`, a step changes no result.
    """
    carry = state._progress, state._memory
    (progress, memory), info = _step(checked_model(model), state._plan, carry, batch=state._batch)
    return state.replace(_progress=progress, _memory=memory), with_key_counts(info, state._key_counts)


@Program
def _step(model: Model, plan: Plan, carry: Carry, *, batch: int) -> tuple[Carry, StepInfo]:
    """Hands out the next position, and advances if some prompt has not reached it."""
    index, search = carry[0].shown, carry[0].search
    if plan.draft is None:
        progress, memory = advance(model, plan, carry)
    else:
        lags = (search.active & (search.steps <= index)).any()
        progress, memory = when(lags, functools.partial(advance, model, plan), carry)
    progress = progress.replace(shown=jnp.minimum(index + 1, progress.search.steps))
    info = info_at(plan, shown_search(plan, progress), index)
    return (progress, memory), replicated(jax.tree.map(lambda field: field[:batch], info))
