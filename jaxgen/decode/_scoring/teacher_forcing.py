"""Has a model read prompts and their given continuations, for the hidden states that predict each token."""

import dataclasses

from jaxtyping import Array, Bool, Shaped

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.programs import Program, is_tracing
from jaxgen._core.pytree import PyTree, first
from jaxgen._protocols.model import Model
from jaxgen.decode._prefilling.feed import fed_when_read, fork, padded_prompts, positions_from, read_prompts
from jaxgen.decode._request import shapes as _sizes
from jaxgen.decode._request.inputs import Inputs
from jaxgen.decode._request.outputs import Layers, States
from jaxgen.decode._request.tokens import Tokens
from jaxgen.strategies._prompts import Prompts


class Reading(PyTree):
    """What a model made of the targets, with their padding moved to the right.

    Attributes:
        hidden: The state from which each token is predicted.
        states: Those of the layers that were asked for.
        valid: False for input that would have raised, had its values been known on the host.
    """

    hidden: Shaped[Array, "rows n slots hidden"]
    states: States
    valid: Bool[Array, "rows n"]


def teacher_force(model: Model, layers: Layers, inputs: Inputs, targets: Tokens) -> tuple[Reading, Prompts]:
    """Reads `[rows, n, slots]` targets after their prompts. Rows past those of `inputs` are filler."""
    rows, width, slots = targets.ids.shape
    ahead, shares = 0 if width > 1 else slots - 1, inputs.batch > 1
    if (lengths := inputs.known_lengths) is None or is_tracing() or is_traced(model, inputs, targets):
        inputs = _sizes.bucketed(inputs)
        sizes = _sizes.traced_sizes(inputs, rows, ahead, shares=shares)
        return _read_traced(model, layers, inputs, targets, sizes=dataclasses.replace(sizes, forks=width > 1))
    needed = int(lengths.max()) + ahead
    sizes = _sizes.sizes_from_python(model, inputs, rows, needed, _sizes.LEAST_SLOTS * 2, shares=shares)
    sizes = dataclasses.replace(sizes, forks=width > 1)
    if lengths.max() == 1 and inputs.prefix is None:
        # Nothing is read before the targets, so a late fork can have all the slots.
        is_late = model.lazy_fork is not None
        sizes = dataclasses.replace(sizes, slots=1 if is_late else needed, forks=sizes.forks or is_late)
    return _read(model, layers, inputs, targets, sizes=sizes)


def _read(
    model: Model, layers: Layers, inputs: Inputs, targets: Tokens, *, sizes: _sizes.Sizes
) -> tuple[Reading, Prompts]:
    tokens, lengths, valid = targets.packed(model.vocab_size)
    _, width, slots = tokens.shape
    prompts, fed = padded_prompts(model, inputs, sizes)
    cache = read_prompts(model, inputs, sizes, prompts, fed, lengths.max(axis=1))
    fed = fed_when_read(prompts.lengths, fed)
    xp = numpy_for(fed)
    valid &= (prompts.valid & (prompts.lengths > fed))[:, None]
    if model.max_positions is not None:
        valid &= prompts.lengths[:, None] + lengths - 1 <= model.max_positions
    if sizes.forks:
        late = model.lazy_fork
        cache = fork(cache, width=width, slots=slots, reorders=False) if late is None else late(cache, width, slots)
    last = xp.broadcast_to(prompts.last_token[..., None], (*lengths.shape, 1))
    before, mask = xp.concatenate([last, tokens[..., :-1]], axis=-1), first(lengths, slots)
    hidden, states, _ = layers.read(model, before, positions_from(model, fed, mask), mask, cache)
    return Reading(hidden, states, valid), prompts


_read_traced = Program(_read)
