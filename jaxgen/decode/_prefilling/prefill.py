"""`prefill`, and feeding what a prefix's cache still lacks."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.programs import Program, is_tracing
from jaxgen._protocols.model import Model
from jaxgen.decode._prefilling.embeddings import at_positions, given_vectors
from jaxgen.decode._prefilling.feed import (
    fed_after_prefill,
    feed,
    new_cache,
    own_start,
    padded_prompts,
    prefill_prompts,
    take_rows,
)
from jaxgen.decode._request.inputs import (
    Inputs,
    PromptArguments,
    check_capacity,
    check_positions,
    check_rotation,
    checked_capacity,
    checked_inputs,
    checked_model,
)
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.shapes import Demand, Shapes, bucketed, choose_shapes
from jaxgen.strategies._prompts import VECTOR


def prefill(
    model: Model,
    input_ids: Any = None,
    *,
    attention_mask: Any = None,
    prefix: Prefix | None = None,
    capacity: int | None = None,
    embeddings: ArrayLike | None = None,
    images: Any = None,
) -> Prefix:
    """Feeds the start of some prompts to the model once, for many later calls. It is traceable and differentiable.

    Args:
        model: A decoder.
        input_ids: As for `generate`. Rows may be empty.
        attention_mask: 1 on the real tokens of `input_ids`, or the real vectors of `embeddings`.
        prefix: What comes before them: one row, or one for each.
        capacity: The most tokens that a row will ever hold, which later calls inherit. It fixes the prefix's shapes.
        embeddings: In place of `input_ids`, `[batch, length, width]` vectors to feed as if they were token embeddings.
            They take positions, and are no tokens to a transform. The call that follows must bring a token.
        images: As for `generate`. Later calls on the prefix do not need them again.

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
    input_ids, embeddings = given_vectors(model, input_ids, embeddings)
    inputs = checked_inputs(model, PromptArguments(input_ids, attention_mask, prefix, images=images), may_be_empty=True)
    capacity, lengths = checked_capacity(capacity, inputs.prefix), inputs.known_lengths
    check_positions(model, lengths, "the prefix")
    check_rotation(model, inputs.prefix, lengths)
    traced = lengths is None or is_tracing() or is_traced(model, inputs, embeddings)
    inputs = bucketed(inputs) if traced else inputs
    shapes = choose_shapes(model, inputs, Demand("prefill", traced, is_kept=True, capacity=capacity))
    if lengths is None or traced:
        return _prefill_traced(model, inputs, embeddings, shapes=shapes, capacity=capacity)
    check_capacity(capacity, lengths, "the prefix")
    return _prefill(model, inputs, embeddings, shapes, capacity)


def _prefill(model: Model, inputs: Inputs, embeddings: Array | None, shapes: Shapes, capacity: int | None) -> Prefix:
    prompts, fed = padded_prompts(model, inputs, shapes)
    prompts = prompts.replace(valid=prompts.valid & (prompts.lengths <= (capacity or shapes.slots)))
    if embeddings is None:
        cache = prefill_prompts(model, inputs, shapes, prompts, fed)
        prompts = prompts.replace(has_vectors=prompts.has_vectors or inputs.images is not None)
        return on_device(Prefix._of(model, prompts, fed_after_prefill(prompts.lengths, fed), cache, capacity))

    xp, cache = numpy_for(prompts), new_cache(model, inputs, shapes, prompts, prompts.lengths)
    start = own_start(inputs, prompts)
    # A prefix usually leaves its last token for the next call to feed. It does not keep vectors, so a row that ends
    # with some is fed to its very end.
    end = xp.where(start < prompts.lengths, prompts.lengths, fed_after_prefill(prompts.lengths, fed))
    if inputs.prefix is not None:
        cache = feed(model, cache, prompts.tokens, fed, xp.minimum(start, end), inputs.prefix._most_unfed)
    vectors, is_vector = at_positions(embeddings, inputs.prompt.mask, start, shapes.slots)
    cache = feed(model, cache, vectors, start, prompts.lengths, embeddings.shape[1])
    prompts = prompts.replace(tokens=xp.where(is_vector, VECTOR, prompts.tokens), has_vectors=True)
    return on_device(Prefix._of(model, prompts, end, cache, capacity))


@Program
def _prefill_traced(
    model: Model, inputs: Inputs, embeddings: Array | None, *, shapes: Shapes, capacity: int | None
) -> Prefix:
    return _prefill(model, inputs, embeddings, shapes, capacity)


def caught_up(model: Model, prefix: Prefix) -> Prefix:
    """Feeds all but the last token of each row. It uses up the prefix."""
    if prefix._most_unfed == 1:
        return prefix
    xp = numpy_for(prefix)
    tokens, lengths, fed = map(xp.asarray, (prefix.tokens, prefix.lengths, prefix._fed))
    end = fed_after_prefill(lengths, fed)
    cache = feed(model, prefix._cache, tokens, fed, end, prefix._most_unfed - 1)
    return on_device(prefix.replace(_fed=end, _cache=cache, _most_unfed=1))


def fully_fed(model: Model, prefix: Prefix) -> Prefix:
    """A copy whose cache holds the last tokens too."""
    tokens, lengths, fed = map(numpy_for(model, prefix).asarray, (prefix.tokens, prefix.lengths, prefix._fed))
    cache = take_rows(prefix._cache, np.arange(len(lengths), dtype=np.int32))
    cache = feed(model, cache, tokens, fed, lengths, prefix._most_unfed)
    return prefix.replace(_fed=prefix.lengths, _cache=cache)


def on_device(prefix: Prefix) -> Prefix:
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, prefix)
