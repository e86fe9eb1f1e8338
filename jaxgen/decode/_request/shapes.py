"""The shapes that a call is padded to. Each set of them is compiled, so they are few, and padding must be cheap."""

import dataclasses
from typing import Literal

import numpy as np

from jaxgen._core.buckets import bucket, power_of_two, rung
from jaxgen._core.flat import one_weight
from jaxgen._core.mesh import mesh_of, rows_for
from jaxgen._protocols.model import Model
from jaxgen.decode._request.inputs import Inputs

FEW_ROWS = 8
"""Up to so many rows, a step mostly waits for the weights, and a cache of `ROOMY` slots is small beside them."""

ROOMY = 512
LEAST_SLOTS = 64
FIRST_STAGE = 1024
"""A cache that can grow starts with at most so many slots, or twice its prompt, and then doubles."""

_SNUG = 128
"""One short prompt gets so many slots. With none to skip, its pass compiles and runs the quickest."""


@dataclasses.dataclass(frozen=True)
class Demand:
    """What a call needs of its cache, beyond room for its inputs.

    Attributes:
        job: `"step"` is for a state that the caller gets. Each step may copy that, so padding is not cheap.
        is_traced: Whether the values are unknown, so that only the shapes of the inputs count.
        new: How many more tokens each row of the cache takes after its prompt: one number, or one for each.
        width: The hypotheses or candidates of each prompt.
        forks: Whether those get slots of their own by `Cache.fork`, and so none of `new`.
        shares: Whether a prefix of one row may be held once for all rows.
        pads_rows: Whether rows of padding may be added.
        is_kept: Whether the cache is returned as a prefix, which later calls will add to.
        capacity: The number of slots, if the caller has fixed it.
    """

    job: Literal["generate", "step", "prefill", "score"]
    is_traced: bool
    new: int | np.ndarray = 0
    width: int = 1
    forks: bool = False
    shares: bool = False
    pads_rows: bool = True
    is_kept: bool = False
    capacity: int | None = None


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The shapes of a call's cache.

    Attributes:
        rows: The prompts, and then rows of padding.
        slots: The most tokens that a row can take before it is forked, those of a prefix included.
        own: If the rows share a prefix, the slots that each has after it.
        source: The width of an encoder's tokens.
        forks: Whether the cache is forked before it is fed the last token of a prompt.
    """

    rows: int
    slots: int
    own: int | None = None
    source: int = 0
    forks: bool = False


def choose_shapes(model: Model, inputs: Inputs, demand: Demand) -> Shapes:
    """The one place where the sizes of generating, prefilling and scoring are rounded."""
    rows, prefix = _rows(model, inputs, demand), inputs.prefix
    held = 0 if prefix is None else prefix.tokens.shape[1]
    shares = demand.shares and prefix is not None and len(prefix.lengths) == 1
    source = 0 if inputs.source is None else inputs.source.ids.shape[1]

    if demand.is_traced:
        needed = inputs.prompt.ids.shape[1] + int(np.max(demand.new))
        if shares and prefix is not None:
            own = min(needed + prefix._most_unfed, demand.capacity or needed + prefix._most_unfed)
            own += -own % 16  # At an odd size, a TPU lays the cache out anew at each step: see `make check-tpu`.
            return Shapes(rows, held + own, own, source, demand.forks)
        return Shapes(rows, max(held, demand.capacity or held + needed, 1), None, source, demand.forks)

    lengths, source = inputs.known_lengths, source and rung(source, 32)
    assert lengths is not None
    needed = int((lengths + demand.new).max())
    if demand.job == "score" and lengths.max() == 1 and prefix is None:
        # No token comes before the targets. A lazy fork then brings all the slots, a layer at a time.
        is_lazy = model.lazy_fork is not None
        return Shapes(rows, 1 if is_lazy else needed, None, source, demand.forks or is_lazy)
    if shares and prefix is not None:
        own = slots_for(model, rows, needed - int(np.asarray(prefix._fed)[0]), LEAST_SLOTS)
        return Shapes(rows, held + own, own, source, demand.forks)
    if needed == 1 and model.is_encoder_decoder:
        return Shapes(rows, demand.capacity or 1, None, source, demand.forks)
    least = {"generate": ROOMY, "prefill": ROOMY, "score": 2 * LEAST_SLOTS, "step": LEAST_SLOTS}[demand.job]
    least *= 2 if demand.job == "generate" and demand.is_kept and rows == 1 else 1
    return Shapes(rows, max(held, demand.capacity or slots_for(model, rows, needed, least)), None, source, demand.forks)


def _rows(model: Model, inputs: Inputs, demand: Demand) -> int:
    """The batch with its padding. An encoder, a wide search and scoring pay for that in full, so they get less."""
    if demand.is_kept or not demand.pads_rows or model.prompt_count is not None:
        return inputs.batch
    rows = inputs.batch
    if not (demand.is_traced or demand.job == "step" or inputs.features is not None):
        rows = rung(rows)
        is_cheap = demand.job == "generate" and demand.width == 1 and inputs.source is None
        if is_cheap and 1 < rows <= FEW_ROWS and not model.computes_empty_slots:
            rows = power_of_two(rows, 4)
    return rows_for(mesh_of(one_weight(model)), rows)


def slots_for(model: Model, rows: int, needed: int, least: int) -> int:
    """The slots for rows of up to `needed` tokens. Empty ones are skipped, or on a GPU are few beside the weights."""
    if model.computes_empty_slots:
        return power_of_two(needed, 32)
    if rows > FEW_ROWS:
        return rung(needed, LEAST_SLOTS)
    if rows == 1 and needed <= _SNUG and least <= ROOMY:
        least = min(least, _SNUG)
    slots = power_of_two(needed, least) if needed <= 2 * FIRST_STAGE else rung(needed)
    return slots if model.max_positions is None else min(slots, bucket(max(needed, model.max_positions)))


def stage_budgets(held: int, steps: int) -> list[int]:
    """The steps after which a cache that starts with `held` tokens is doubled, on the way to `steps` new ones."""
    if held + steps <= max(FIRST_STAGE, 2 * held):
        return []
    totals = (FIRST_STAGE << doublings for doublings in range((held + steps).bit_length()))
    return [total - held for total in totals if _SNUG <= total - held < steps]


def bucketed(inputs: Inputs) -> Inputs:
    """Traced input, padded so that `grad` or `vmap` outside `jit` compiles once for nearby widths."""
    prompt = inputs.prompt.padded(None if inputs.prompt.ids.shape[1] > 1 else inputs.prompt.ids.shape[1])
    return inputs.replace(prompt=prompt, source=None if inputs.source is None else inputs.source.padded())
