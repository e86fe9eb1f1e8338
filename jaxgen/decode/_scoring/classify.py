"""`classify`: the outputs of a model's classification head, as for a reward or a value."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.buckets import bucket
from jaxgen._core.mesh import replicated
from jaxgen._core.programs import Program, is_tracing
from jaxgen._core.pytree import first
from jaxgen._core.types import Tree
from jaxgen._protocols.model import Model
from jaxgen.decode._prefilling.feed import new_cache, padded_prompts, positions_from
from jaxgen.decode._request.inputs import (
    Inputs,
    PromptArguments,
    check_positions,
    check_rotation,
    checked_inputs,
    checked_model,
)
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.shapes import Demand, Shapes, bucketed, choose_shapes


def classify(
    model: Model,
    input_ids: Any = None,
    *,
    attention_mask: Any = None,
    prefix: Prefix | None = None,
    per_token: bool = False,
) -> Float[Array, "batch *length labels"]:
    """Returns the outputs of a decoder's classification head, with no softmax. It is traceable and differentiable.

    Args:
        model: A reward or value model from `jaxgen.load_model` or `models.add_head`, or any model that has
            `label_names` and `label_logits`.
        input_ids: As for `generate`. After a prefix, rows may be empty, or it may be `None`.
        attention_mask: 1 on the real tokens of `input_ids`. Only this marks padding.
        prefix: What comes before them, made by the same model. It is not read again.
        per_token: Return the outputs at each token of `input_ids`, and not only at each row's last. As in
            transformers, that is the last one that is not the model's `label_pad_token_id`.

    Returns:
        Float32 `[batch, labels]` or, with `per_token`, `[batch, length, labels]`. Position i is the output after
        reading token i, and is 0 at padding.

    Raises:
        ValueError: The model has no such head, or an argument has a bad value. Under the caller's `jit`, a row with a
            bad value is NaN instead.

    Example:
        ```python
        critic = models.add_head(model, kind="value")
        values = decode.classify(critic, [[464, 3139, 286]], per_token=True)
        assert values.shape == (1, 3, 1)
        ```
    """
    model = checked_classifier(model)
    if not isinstance(per_token, bool):
        raise TypeError(f"per_token must be True or False, got {per_token!r}")
    inputs = checked_inputs(model, PromptArguments(input_ids, attention_mask, prefix))
    mask, lengths = inputs.prompt.mask, inputs.known_lengths
    if per_token and not mask.shape[1]:
        raise ValueError("per_token gives the outputs at the tokens of input_ids, and there are none")
    check_positions(model, lengths, "input_ids")
    check_rotation(model, inputs.prefix, lengths)

    traced = lengths is None or is_tracing() or is_traced(model, inputs)
    inputs = bucketed(inputs) if traced else inputs
    shapes = choose_shapes(model, inputs, Demand("prefill", traced))
    skipped = None if per_token else model.label_pad_token_id
    hidden, counts, valid = (_read_traced if traced else _read)(model, inputs, shapes=shapes, skipped=skipped)
    if not traced and not valid[: inputs.batch].all() and skipped is not None:
        raise ValueError(
            f"row {valid.argmin()} has only the pad id {skipped} after its prefix, and the head reads the token before "
            "that; pass that token here, and not in the prefix"
        )
    return _outputs(model, hidden, counts[: inputs.batch], valid[: inputs.batch], mask if per_token else None)


def checked_classifier(model: object) -> Model:
    model = checked_model(model)
    if model.is_encoder_decoder:
        raise ValueError("classify is for decoders, and this model is an encoder-decoder")
    if model.label_names is None:
        raise ValueError(
            "this model has no classification head: load a reward or value model, or give it one with models.add_head"
        )
    return model


def _read(
    model: Model, inputs: Inputs, *, shapes: Shapes, skipped: int | None
) -> tuple[Tree, Int[Array, " rows"], Bool[Array, " rows"]]:
    """The hidden states of the tokens that the prefix's cache lacks, how many those are, and which rows are valid.

    A run of the id `skipped` at a row's end does not count, unless it is the whole text. Then its first token does.
    """
    prompts, fed = padded_prompts(model, inputs, shapes)
    most = inputs.prompt.ids.shape[1] + (0 if inputs.prefix is None else inputs.prefix._most_unfed)
    width = min(bucket(most) if most > 1 else 1, shapes.slots)
    xp, counts = numpy_for(prompts, fed), prompts.lengths - fed
    tokens = xp.take_along_axis(prompts.tokens, xp.minimum(fed[:, None] + xp.arange(width), shapes.slots - 1), axis=1)
    cache, mask = new_cache(model, inputs, shapes, prompts, prompts.lengths), first(counts, width)[:, None]
    hidden, _ = model.call_compiled(tokens[:, None], positions_from(model, fed, mask), mask, cache, hidden=True)
    if skipped is not None:
        ends = xp.where(mask[:, 0] & (tokens != skipped), xp.arange(width) + 1, 0)
        counts = xp.maximum(ends.max(axis=1), (fed == 0) & (counts > 0))
    return hidden, counts, prompts.valid & (counts > 0)


_read_traced = Program(_read)


@Program
def _outputs(model: Model, hidden: Tree, counts: Array, valid: Array, mask: Array | None) -> Array:
    """Applies the head at each row's last token or, given the caller's mask, at each of those tokens."""
    real = jnp.ones((len(counts), 1), bool) if mask is None else mask
    index = jnp.maximum(counts[:, None] - real.sum(axis=1, keepdims=True) + real.cumsum(axis=1) - 1, 0)
    outputs = model.label_logits(jax.tree.map(lambda x: x[np.arange(len(counts))[:, None], 0, index], hidden))
    if outputs.shape != (expected := (*index.shape, len(model.label_names or ()))):
        raise ValueError(f"{type(model).__name__}.label_logits must return shape {expected}, got {outputs.shape}")
    outputs = jnp.where(real[..., None], jnp.where(valid[:, None, None], outputs.astype(jnp.float32), jnp.nan), 0)
    return replicated(outputs[:, 0] if mask is None else outputs)
