"""Feeds a model prompts and their given continuations, for the hidden states that predict each token."""

from jaxtyping import Array, Bool, Shaped

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.programs import Program, is_tracing
from jaxgen._core.pytree import PyTree, first
from jaxgen._protocols.model import Model
from jaxgen.decode._prefilling.feed import (
    fed_after_prefill,
    fork,
    own_start,
    padded_prompts,
    positions_from,
    prefill_prompts,
)
from jaxgen.decode._prefilling.images import placed
from jaxgen.decode._request.inputs import Inputs
from jaxgen.decode._request.outputs import Layers, States
from jaxgen.decode._request.shapes import Demand, Shapes, bucketed, choose_shapes
from jaxgen.decode._request.tokens import Tokens
from jaxgen.strategies._prompts import Prompts


class TargetStates(PyTree):
    """The hidden states for the targets, with their padding moved to the right.

    Attributes:
        hidden: The state from which each token is predicted.
        states: Those of the layers that were asked for.
        valid: False for input that would have raised, had its values been known on the host.
    """

    hidden: Shaped[Array, "rows n slots hidden"]
    states: States
    valid: Bool[Array, "rows n"]


def teacher_force(
    model: Model, layers: Layers, inputs: Inputs, targets: Tokens, *, pads_rows: bool
) -> tuple[TargetStates, Prompts]:
    """Feeds `[batch, n, slots]` targets after their prompts. With `pads_rows`, the results may have more rows."""
    _, width, slots = targets.ids.shape
    traced = inputs.known_lengths is None or is_tracing() or is_traced(model, inputs, targets)
    inputs = bucketed(inputs) if traced else inputs
    demand = Demand("score", traced, 0 if width > 1 else slots - 1, width, width > 1, inputs.batch > 1, pads_rows)
    shapes = choose_shapes(model, inputs, demand)
    return (_force_traced if traced else _force)(model, layers, inputs, targets.with_rows(shapes.rows), shapes=shapes)


def _force(
    model: Model, layers: Layers, inputs: Inputs, targets: Tokens, *, shapes: Shapes
) -> tuple[TargetStates, Prompts]:
    tokens, lengths, valid = targets.packed(model.vocab_size)
    _, width, slots = tokens.shape
    prompts, fed = padded_prompts(model, inputs, shapes)
    cache = prefill_prompts(model, inputs, shapes, prompts, fed, lengths.max(axis=1))
    fed = fed_after_prefill(prompts.lengths, fed)
    xp = numpy_for(fed)
    valid &= (prompts.valid & (prompts.lengths > fed))[:, None]
    if model.max_positions is not None:
        valid &= prompts.lengths[:, None] + lengths - 1 <= model.max_positions
    if shapes.forks:
        lazy = model.lazy_fork
        cache = fork(cache, width=width, slots=slots, reorders=False) if lazy is None else lazy(cache, width, slots)
    last = xp.broadcast_to(prompts.last_token[..., None], (*lengths.shape, 1))
    before, mask = xp.concatenate([last, tokens[..., :-1]], axis=-1), first(lengths, slots)
    if inputs.scored_images is not None:
        is_own = mask[:, 0] & ~first(own_start(inputs, prompts) - fed, slots)
        before = placed(model, inputs.scored_images, before[:, 0], is_own).mixed(before, 0 * fed)
    hidden, states, _ = layers.call_compiled(model, before, positions_from(model, fed, mask), mask, cache)
    return TargetStates(hidden, states, valid), prompts


_force_traced = Program(_force)
