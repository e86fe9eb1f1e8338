"""The shapes that a call is padded to. Each set of them is compiled, so they are few, and filler must be cheap."""

import dataclasses

import jax
import numpy as np

from jaxgen._core.buckets import bucket, power_of_two, rung
from jaxgen._core.mesh import mesh_of, rows_for
from jaxgen._core.pytree import PyTree
from jaxgen._protocols.model import Model
from jaxgen.decode._request.inputs import Inputs
from jaxgen.decode._request.plan import Plan

FEW_ROWS = 8
"""Up to so many rows, a step mostly waits for the weights, and a roomy cache is small beside them."""

ROOMY = 512
LEAST_SLOTS = 64
_SNUG = 128
"""One short prompt gets so many slots. With none to skip, its loop compiles and runs the quickest."""


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The shapes in which prompts are read.

    Attributes:
        rows: The prompts, and rows of filler.
        slots: The most tokens that the cache can take before it is forked, those of a prefix included.
        own: If the rows share a prefix, the slots that each has after it.
        source: The width of an encoder's tokens.
        forks: Whether the cache is forked before it is fed the last token of a prompt.
    """

    rows: int
    slots: int
    own: int | None = None
    source: int = 0
    forks: bool = False


def takes_padding(model: Model, plan: Plan) -> bool:
    """Whether the plan is sure to take rows of filler, and a roomy context at next to no cost.

    A user's function or class may hold an array with one row per prompt, or make one the size of the context times the
    vocabulary.
    """

    def is_built_in(node: object) -> bool:
        if isinstance(node, PyTree):
            return type(node).__module__.startswith("jaxgen.") and all(map(is_built_in, vars(node).values()))
        return all(map(is_built_in, node)) if isinstance(node, tuple | list) else not callable(node)

    if not is_built_in((plan.strategy, plan.transform, plan.stop_when)):
        return False
    try:
        plan.check(model, None)
    except ValueError:  # A setting has one value per prompt.
        return False
    return True


def padded_rows(model: Model, inputs: Inputs, coarsely: bool) -> int:
    """The batch with its filler, which an encoder, a wide search and scoring pay for in full."""
    if inputs.features is not None:
        return inputs.batch
    rows = rung(inputs.batch)
    if coarsely and 1 < rows <= FEW_ROWS and inputs.source is None and not model.computes_empty_slots:
        rows = power_of_two(rows, 4)
    return rows


def rows_on_mesh(model: Model, rows: int) -> int:
    """So many that the model's mesh, if it has one, can share them out."""
    return rows_for(mesh_of(jax.tree.leaves(model)[:1]), rows)


def room(model: Model, rows: int, needed: int, least: int) -> int:
    """The slots for rows of up to `needed` tokens. Empty ones are skipped, or on a GPU are few beside the weights."""
    if model.computes_empty_slots:
        return power_of_two(needed, 32)
    if rows > FEW_ROWS:
        return rung(needed, LEAST_SLOTS)
    if rows == 1 and needed <= _SNUG and least <= ROOMY:
        least = min(least, _SNUG)
    slots = power_of_two(needed, least) if needed <= 4 * ROOMY else rung(needed)
    return slots if model.max_positions is None else min(slots, bucket(max(needed, model.max_positions)))


def sizes_from_python(
    model: Model, inputs: Inputs, rows: int, needed: int, least: int, *, shares: bool, capacity: int | None = None
) -> Sizes:
    """For rows of up to `needed` tokens. With `shares`, a prefix of one row is held once."""
    source = 0 if inputs.source is None else rung(inputs.source.ids.shape[1], 32)
    if (prefix := inputs.prefix) is None:
        only_starts = needed == 1 and model.is_encoder_decoder
        return Sizes(rows, capacity or (1 if only_starts else room(model, rows, needed, least)), None, source)
    held = prefix.tokens.shape[1]
    if shares and len(prefix.lengths) == 1:
        own = room(model, rows, needed - int(np.asarray(prefix._fed)[0]), LEAST_SLOTS)
        return Sizes(rows, held + own, own)
    return Sizes(rows, max(held, capacity or room(model, rows, needed, least)))


def traced_sizes(inputs: Inputs, rows: int, new: int, *, shares: bool, capacity: int | None = None) -> Sizes:
    """For the longest rows that the shapes allow, and `new` tokens more."""
    width, source = inputs.prompt.ids.shape[1] + new, 0 if inputs.source is None else inputs.source.ids.shape[1]
    if (prefix := inputs.prefix) is None:
        return Sizes(rows, capacity or max(width, 1), None, source)
    held = prefix.tokens.shape[1]
    if shares and len(prefix.lengths) == 1:
        own = min(width + prefix._most_unfed, capacity or width + prefix._most_unfed)
        own += -own % 16  # At an odd size, a TPU lays the cache out anew at each step.
        return Sizes(rows, held + own, own)
    return Sizes(rows, max(held, capacity or held + width))


def bucketed(inputs: Inputs) -> Inputs:
    """Traced input, padded so that `grad` or `vmap` outside `jit` compiles once for nearby widths."""
    prompt = inputs.prompt.padded(None if inputs.prompt.ids.shape[1] > 1 else inputs.prompt.ids.shape[1])
    return inputs.replace(prompt=prompt, source=None if inputs.source is None else inputs.source.padded())
