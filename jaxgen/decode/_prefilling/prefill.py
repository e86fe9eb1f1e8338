"""`prefill`, and the prefix that a run's results make."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.programs import Program, is_tracing
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.results import Generation
from jaxgen.decode._prefilling.embeddings import at_positions, checked_embeddings
from jaxgen.decode._prefilling.feed import fed_when_read, opened, padded_prompts, read, read_prompts, take_rows
from jaxgen.decode._request.inputs import (
    Inputs,
    check_capacity,
    check_positions,
    check_rotation,
    checked_capacity,
    checked_model,
    read_inputs,
)
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.shapes import ROOMY, Sizes, bucketed, sizes_from_python, traced_sizes
from jaxgen.decode._request.tokens import appended
from jaxgen.strategies._prompts import VECTOR


def prefill(
    model: Model,
    input_ids: Any = None,
    *,
    attention_mask: Any = None,
    prefix: Prefix | None = None,
    capacity: int | None = None,
    embeddings: ArrayLike | None = None,
) -> Prefix:
    """Reads the start of some prompts once, for any number of later calls. It is traceable and differentiable.

    Args:
        model: A decoder.
        input_ids: As for `generate`. Rows may be empty.
        attention_mask: 1 on the real tokens of `input_ids`, or the real vectors of `embeddings`.
        prefix: What comes before them: one row, or one for each.
        capacity: The most tokens that a row will ever hold, which later calls inherit. It fixes the prefix's shapes.
        embeddings: In place of `input_ids`, `[batch, length, width]` vectors to read as if they were token embeddings.
            They take positions, and are no tokens to a transform. The call that follows must bring a token.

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
    if embeddings is not None:
        if input_ids is not None:
            raise ValueError("pass input_ids or embeddings; to read one after the other, pass the first as prefix")
        embeddings = checked_embeddings(model, embeddings)
        input_ids = np.zeros(embeddings.shape[:2], np.int32)
    inputs = read_inputs(model, input_ids, attention_mask=attention_mask, prefix=prefix, may_be_empty=True)
    capacity, lengths = checked_capacity(capacity, inputs.prefix), inputs.known_lengths
    check_positions(model, lengths, "the prefix")
    check_rotation(model, inputs.prefix, lengths)
    if lengths is None or is_tracing() or is_traced(model, inputs, embeddings):
        inputs = bucketed(inputs)
        sizes = traced_sizes(inputs, inputs.batch, 0, shares=False, capacity=capacity)
        return _traced(model, inputs, embeddings, sizes=sizes, capacity=capacity)
    check_capacity(capacity, lengths, "the prefix")
    sizes = sizes_from_python(model, inputs, inputs.batch, int(lengths.max()), ROOMY, shares=False, capacity=capacity)
    return _prefill(model, inputs, embeddings, sizes=sizes, capacity=capacity)


def _prefill(model: Model, inputs: Inputs, embeddings: Array | None, *, sizes: Sizes, capacity: int | None) -> Prefix:
    prompts, fed = padded_prompts(model, inputs, sizes)
    prompts = prompts.replace(valid=prompts.valid & (prompts.lengths <= (capacity or sizes.slots)))
    if embeddings is None:
        cache, fed = read_prompts(model, inputs, sizes, prompts, fed), fed_when_read(prompts.lengths, fed)
        return _on_device(Prefix._of(model, prompts, fed, cache, capacity))

    xp, cache = numpy_for(prompts), opened(model, inputs, sizes, prompts, prompts.lengths)
    start = prompts.lengths - inputs.prompt.mask.sum(axis=1, dtype=np.int32)
    # No token can be held back before a vector, nor can a vector be, since a prefix does not keep them.
    end = xp.where(start < prompts.lengths, prompts.lengths, fed_when_read(prompts.lengths, fed))
    if inputs.prefix is not None:
        cache = read(model, cache, prompts.tokens, fed, xp.minimum(start, end), inputs.prefix._most_unfed)
    vectors, is_vector = at_positions(embeddings, inputs.prompt.mask, start, sizes.slots)
    cache = read(model, cache, vectors, start, prompts.lengths, embeddings.shape[1])
    prompts = prompts.replace(tokens=xp.where(is_vector, VECTOR, prompts.tokens), has_vectors=True)
    return _on_device(Prefix._of(model, prompts, end, cache, capacity))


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


def fully_fed(model: Model, prefix: Prefix) -> Prefix:
    """A copy whose cache holds the last tokens too."""
    tokens, lengths, fed = map(numpy_for(model, prefix).asarray, (prefix.tokens, prefix.lengths, prefix._fed))
    cache = take_rows(prefix._cache, np.arange(len(lengths), dtype=np.int32))
    return prefix.replace(_fed=prefix.lengths, _cache=read(model, cache, tokens, fed, lengths, prefix._most_unfed))


def _on_device(prefix: Prefix) -> Prefix:
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, prefix)
