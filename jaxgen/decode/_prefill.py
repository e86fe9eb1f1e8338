"""`prefill`, and the prefix that a run's results make."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxgen._arguments import is_traced, numpy_for
from jaxgen._cache import Cache
from jaxgen._model import Model
from jaxgen._programs import Program, is_tracing
from jaxgen.decode._inputs import Inputs, check_capacity, check_positions, checked_capacity, checked_model, read_inputs
from jaxgen.decode._prefix import Maker, Prefix
from jaxgen.decode._reader import fed_when_read, padded_prompts, read, read_prompts
from jaxgen.decode._results import Generation
from jaxgen.decode._sizes import ROOMY, Sizes, bucketed, sizes_from_python, traced_sizes
from jaxgen.decode._tokens import appended


def prefill(
    model: Model,
    input_ids: Any,
    *,
    attention_mask: Any = None,
    prefix: Prefix | None = None,
    capacity: int | None = None,
) -> Prefix:
    """Reads the start of some prompts once, for any number of later calls. It is traceable and differentiable.

    Args:
        model: A decoder.
        input_ids: As for `generate`. Rows may be empty.
        attention_mask: 1 on the real tokens of `input_ids`.
        prefix: What comes before them: one row, or one for each.
        capacity: The most tokens that a row will ever hold, which later calls inherit. It fixes the prefix's shapes.

    Raises:
        ValueError: An argument has a bad value, or a row passes `capacity` or the model's position table.

    Example:
        ```python
        shots = decode.prefill(model, [[464, 3139, 286]])
        answers = decode.generate(model, [[4881, 318], [8031, 318]], prefix=shots, max_new_tokens=4)
        ```
    """
    model = checked_model(model)
    if model.is_encoder_decoder:
        raise ValueError("prefill is for decoders; an encoder-decoder takes a forced start in decoder_input_ids")
    inputs = read_inputs(model, input_ids, attention_mask=attention_mask, prefix=prefix, may_be_empty=True)
    capacity, lengths = checked_capacity(capacity, inputs.prefix), inputs.known_lengths
    check_positions(model, lengths, "the prefix")
    if lengths is None or is_tracing() or is_traced(model, inputs):
        inputs = bucketed(inputs)
        sizes = traced_sizes(inputs, inputs.batch, 0, shares=False, capacity=capacity)
        return _traced(model, inputs, sizes=sizes, capacity=capacity)
    check_capacity(capacity, lengths, "the prefix")
    sizes = sizes_from_python(model, inputs, inputs.batch, int(lengths.max()), ROOMY, shares=False, capacity=capacity)
    return _prefill(model, inputs, sizes=sizes, capacity=capacity)


def _prefill(model: Model, inputs: Inputs, *, sizes: Sizes, capacity: int | None) -> Prefix:
    prompts, fed = padded_prompts(model, inputs, sizes)
    cache, fed = read_prompts(model, inputs, sizes, prompts, fed), fed_when_read(prompts.lengths, fed)
    valid = prompts.valid & (prompts.lengths <= (capacity or sizes.slots))
    return _on_device(Prefix(prompts.tokens, prompts.lengths, fed, valid, cache, Maker.of(model), capacity))


_traced = Program(_prefill)


def with_results(prompts: Prefix, results: Generation, cache: Cache, fed: Array, most_unfed: int) -> Prefix:
    """Each prompt followed by each of its results. `cache` and `fed` have a row for each result."""
    before = prompts.tokens, prompts.lengths, prompts._valid
    xp = numpy_for(before, results.tokens, fed)
    rows, steps = results.lengths.size, results.tokens.shape[2]
    tokens, lengths, valid = (xp.repeat(xp.asarray(field), results.lengths.shape[1], axis=0) for field in before)
    new, count = xp.asarray(results.tokens).reshape(rows, steps), xp.asarray(results.lengths).reshape(rows)
    joined = appended(tokens, lengths, new, count, tokens.shape[1])
    fields = {"_fed": xp.asarray(fed).reshape(rows), "_valid": valid, "_cache": cache, "_most_unfed": most_unfed}
    return _on_device(prompts.replace(tokens=joined, lengths=lengths + count, **fields))


def caught_up(model: Model, prefix: Prefix) -> Prefix:
    """Feeds all but the last token of each row. It uses up the prefix."""
    if prefix._most_unfed == 1:
        return prefix
    xp = numpy_for(prefix)
    tokens, lengths, fed = map(xp.asarray, (prefix.tokens, prefix.lengths, prefix._fed))
    end = fed_when_read(lengths, fed)
    cache = read(model, prefix._cache, tokens, fed, end, prefix._most_unfed - 1)
    return _on_device(prefix.replace(_fed=end, _cache=cache, _most_unfed=1))


def _on_device(prefix: Prefix) -> Prefix:
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, prefix)
