"""Checks a batch of prompts against a plan, and chooses the shapes in which it runs."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int, UInt32

from jaxgen._core.arguments import is_traced
from jaxgen._core.buckets import bucket, rung
from jaxgen._core.flat import flattened
from jaxgen._core.memory import require_memory
from jaxgen._core.programs import is_tracing
from jaxgen._core.pytree import PyTree, static
from jaxgen._protocols.model import Model
from jaxgen.decode._request.drafts import guess_count
from jaxgen.decode._request.footprint import tokens_that_fit
from jaxgen.decode._request.inputs import (
    Inputs,
    PromptArguments,
    check_capacity,
    check_positions,
    check_rotation,
    checked_capacity,
    checked_inputs,
    checked_model,
    checked_negative,
    outgrows_rotation,
)
from jaxgen.decode._request.keys import checked_keys
from jaxgen.decode._request.outputs import KeyCounts
from jaxgen.decode._request.plan import Limits, Plan, make_plan
from jaxgen.decode._request.shapes import (
    FIRST_STAGE,
    LEAST_SLOTS,
    Demand,
    Shapes,
    bucketed,
    choose_shapes,
    stage_budgets,
)
from jaxgen.decode._request.tokens import Tokens
from jaxgen.strategies._base import Strategy
from jaxgen.transforms._context import UNLIMITED

_BYTES_PER_TOKEN = 29  # Four 32-bit records in the loop, and three and a mask in the result.


class Request(PyTree):
    """A checked batch of prompts, with all that belongs to them and not to the plan.

    Attributes:
        inputs: What the model is given.
        max_new_tokens: For each prompt.
        max_length: The most tokens in a row, by any of the limits.
        keys: The data of one random key, or of one for each prompt.
        negative: The negative prompts, if the caller gave some.
        steps: The length of the results' token axis.
        capacity: As the caller or the prefix gave it.
        return_prefix: As the caller gave it.
        is_traced: Whether the values are unknown, so that the call is one program.
        key_counts: The keys of the attention weights that are returned.
    """

    inputs: Inputs
    max_new_tokens: Int[Array, " batch"]
    max_length: Int[Array, ""]
    keys: UInt32[Array, "*batch words"] | None
    negative: Tokens | None
    steps: int = static()
    capacity: int | None = static()
    return_prefix: bool = static()
    is_traced: bool = static()
    key_counts: KeyCounts = static()

    @property
    def budgets(self) -> Int[np.ndarray, " batch"]:
        """How many tokens each prompt may get, if the lengths are known."""
        return np.minimum(self.max_new_tokens, self.max_length - np.asarray(self.inputs.known_lengths))


class Stage(NamedTuple):
    """A stretch of a run in which no shape changes.

    Attributes:
        until: No step starts once a prompt has this many new tokens.
        cache_slots: The slots that each hypothesis owns in the cache.
        search_slots: The room for its new tokens in the search.
    """

    until: int
    cache_slots: int
    search_slots: int


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shapes of a run. The cache's do not depend on the rules, so that all rules share the model's pass.

    Attributes:
        cache: Those of the cache in the first stage.
        search_rows: The rows of the search, which has the cache's padding only if the plan takes it.
        search_width: Likewise, the slots for a prompt's tokens.
        stages: One, unless the run may be long.
    """

    cache: Shapes
    search_rows: int
    search_width: int
    stages: tuple[Stage, ...]


def parse_call(model: Model, input_ids: Any, arguments: dict[str, Any]) -> tuple[Model, Plan, PromptArguments]:
    """The checked model, and the keyword arguments of `generate` as a plan and a batch."""
    model = checked_model(model)
    return model, *split_arguments(model, input_ids, arguments)


def split_arguments(model: Model, input_ids: Any, arguments: dict[str, Any]) -> tuple[Plan, PromptArguments]:
    own = {name: value for name, value in arguments.items() if name in PromptArguments.__dataclass_fields__}
    plan = make_plan(model, **{name: arguments[name] for name in arguments.keys() - own})
    return plan, PromptArguments(input_ids, **own)


def make_request(model: Model, plan: Plan, batch: PromptArguments, *, room: int | None = None) -> Request:
    """Makes every check that can be made before anything compiles.

    An engine passes `room`, the most tokens that it can hold, and has seen to it that the model is not traced.
    """
    inputs, width = checked_inputs(model, batch, plan.limits.decoder_start_token_id), plan.strategy.width
    if not isinstance(batch.return_prefix, bool):
        raise TypeError(f"return_prefix must be True or False, got {batch.return_prefix!r}")
    if batch.return_prefix and model.is_encoder_decoder:
        raise ValueError("return_prefix is for decoders; an encoder-decoder takes a forced start in decoder_input_ids")
    count, lengths, capacity = inputs.batch, inputs.known_lengths, checked_capacity(batch.capacity, inputs.prefix)
    negative = checked_negative(
        model, batch.negative_prompt_ids, batch.negative_prompt_attention_mask, count, plan.guidance_scale is not None
    )
    traced = is_traced(plan, inputs, batch.key, negative) or (
        room is None and (is_tracing() or is_traced(flattened(model).leaves))
    )

    # With unknown lengths, only a request that not even the shortest possible prompt could meet is sure to be wrong.
    least = np.ones(count, int) if lengths is None else lengths
    limits = _fitted(model, plan, least, capacity, room)
    steps = limits.steps(1 if is_traced(inputs) else int(least.min()))
    budgets, what = limits.budgets(least), "the prompt and its new tokens"
    if model.max_positions is not None:
        check_positions(model, least + budgets, what)
    if not traced:
        check_capacity(capacity, least + budgets, what)
    per_position = _BYTES_PER_TOKEN + 2 * plan.recording.bytes_per_position(model.vocab_size)
    require_memory(count * width * steps * per_position, describe(count, width, steps))
    key_counts = plan.layers.key_counts(inputs, steps - 1)
    plan.layers.require_room(count * width * steps, key_counts, copies=2)
    if negative is not None and lengths is not None and negative.known_lengths is not None:
        reach = negative.known_lengths + budgets, "the negative prompt and its new tokens"
        check_positions(model, *reach)
        check_capacity(capacity, *reach)
    if model.max_positions is None:
        check_positions(model, least + budgets, what)
    check_rotation(model, inputs.prefix, lengths, budgets)
    if lengths is not None and (
        traced or plan.draft is not None or plan.guidance_scale is not None or batch.return_prefix
    ):
        cause = "under jit" if traced else "with a draft, guidance or return_prefix"
        refuse_new_rotation(model, lengths, budgets, cause)
    keys = checked_keys(batch.key, count, plan.strategy)
    plan.check(model, count, lengths, None if lengths is None else budgets)

    most = min(limit for limit in (limits.max_length, model.max_positions, capacity, UNLIMITED) if limit is not None)
    bounds: tuple[Any, Any] = limits.new_tokens(count), np.asarray(most, np.int32)
    inputs = bucketed(inputs) if traced else inputs
    return Request(inputs, *bounds, keys, negative, steps, capacity, batch.return_prefix, traced, key_counts)


def refuse_new_rotation(model: Model, lengths: np.ndarray, budgets: np.ndarray, cause: str) -> None:
    """For a run that cannot prefill its text again where LongRoPE changes its frequencies."""
    if (passes := outgrows_rotation(model, lengths, lengths, budgets)).any():
        raise ValueError(
            f"row {passes.argmax()} may pass the {model.rope_switch_length} tokens at which this model changes its "
            f"rotation. Its text would have to be prefilled again, which cannot be done {cause}: end the run there "
            "with max_length, and go on from the longer prompt"
        )


def steps_at_new_rotation(model: Model, request: Request) -> set[int]:
    """The steps before which a run from Python must prefill its text again, since a row passes LongRoPE's limit."""
    if request.is_traced or (limit := model.rope_switch_length) is None:
        return set()
    lengths: Any = request.inputs.known_lengths
    passes = outgrows_rotation(model, lengths, lengths, request.budgets - 1)  # The last token is never fed.
    return set((limit + 1 - lengths[passes]).tolist())


def _fitted(model: Model, plan: Plan, lengths: np.ndarray, capacity: int | None, room: int | None) -> Limits:
    """The plan's limits. A long one that only the checkpoint has set is cut to the positions and the memory."""
    limits = plan.limits
    if not limits.is_checkpoints or model.is_encoder_decoder or _length(limits) <= FIRST_STAGE:
        return limits
    rows = len(lengths) * plan.strategy.width * (1 if plan.guidance_scale is None else 2)
    # Half, since a cache that doubles is held twice for a moment.
    tokens = (tokens_that_fit(model) // 2 if room is None else room) // rows - guess_count(plan.draft)
    return limits.within(min(tokens, model.max_positions or tokens, capacity or tokens), int(lengths.max()))


def _length(limits: Limits) -> int:
    return limits.steps(0) if limits.max_length or limits.max_new_tokens else 0


def choose_layout(model: Model, plan: Plan, request: Request, *, is_stepped: bool = False) -> Layout:
    """`is_stepped` is for a state that the caller gets, whose shapes must never change."""
    inputs, strategy, guesses = request.inputs, plan.strategy, guess_count(plan.draft)
    is_forked, takes_padding = forks(strategy, request.return_prefix), plan.takes_padding(model)
    # The prompt's own row takes the new tokens too, unless hypotheses fork from it and nothing is kept.
    grows = request.return_prefix or not is_forked
    shares = inputs.batch > 1 and not request.return_prefix and plan.guidance_scale is None

    if request.is_traced:
        steps = bucket(request.steps)
        longest = inputs.prompt.ids.shape[1] + (0 if inputs.prefix is None else inputs.prefix.tokens.shape[1])
        longer = 0 if request.negative is None else max(0, request.negative.ids.shape[1] - inputs.prompt.ids.shape[1])
        budgets: Any = steps
    else:
        lengths: Any = inputs.known_lengths
        longer = 0 if request.negative is None else np.maximum(request.negative.known_lengths - lengths, 0)
        steps, budgets = request.steps, request.budgets
        longest = int((lengths + longer).max())

    def stage(budget: int) -> tuple[Shapes, Stage]:
        new = longer + (np.minimum(budgets, budget) + guesses) * grows
        job: Any = "step" if is_stepped else "generate"
        demand = Demand(
            job,
            request.is_traced,
            new,
            strategy.width,
            not grows,
            shares,
            True,
            request.return_prefix,
            request.capacity,
        )
        shapes = choose_shapes(model, inputs, demand)
        own, search = shapes.own or shapes.slots, _search_slots(model, plan, budget, request.is_traced)
        if takes_padding and not (is_forked or is_stepped or request.is_traced or _keeps_much(plan)):
            search = max(own, search) if budget <= own else search  # So that budgets share a program.
        until = budget - guesses if budget < steps else UNLIMITED
        return shapes, Stage(until, search + guesses if is_forked else own, search)

    drafter = None if plan.draft is None else plan.draft.draft_model
    is_fixed = is_stepped or request.capacity is not None or (is_forked and request.return_prefix)
    is_fixed |= bool(steps_at_new_rotation(model, request))
    can_grow = model.resizable_cache and (drafter is None or drafter.resizable_cache) and not is_fixed
    early = stage_budgets(guesses if is_forked else longest + guesses, steps) if can_grow else []
    shapes, stages = zip(*map(stage, [*early, steps]), strict=True)
    if not takes_padding:  # Its state may depend on the width of the context in any way.
        stages = tuple(each._replace(search_slots=stages[-1].search_slots) for each in stages)
    if takes_padding or request.is_traced:
        return Layout(shapes[0], shapes[0].rows if takes_padding else inputs.batch, shapes[0].slots, stages)
    return Layout(shapes[0], inputs.batch, min(shapes[0].slots, rung(longest, LEAST_SLOTS)), stages)


def _keeps_much(plan: Plan) -> bool:
    """Whether each slot of the search holds a whole distribution or the model's insides, and not just a few numbers."""
    return bool(plan.recording.return_logits or plan.layers.returns_any)


def _search_slots(model: Model, plan: Plan, steps: int, is_traced: bool) -> int:
    if is_traced or _keeps_much(plan):
        return bucket(steps)
    return rung(steps, 16 if model.computes_empty_slots else LEAST_SLOTS)


def forks(strategy: Strategy, return_prefix: bool) -> bool:
    """Whether hypotheses share their prompt's cache. If not, each has a row of the cache to itself."""
    return strategy.reorders or (strategy.width > 1 and (strategy.ranks or not return_prefix))


def describe(batch: int, width: int, steps: int) -> str:
    return f"generating {batch} x {width} sequences of up to {steps:,} new tokens (max_new_tokens, max_length)"
