"""The model that `score` compares another with."""

from typing import Self

import jax
import numpy as np
from jaxtyping import Array

from jaxgen._core.arguments import is_traced
from jaxgen._core.pytree import PyTree, first, take_rows
from jaxgen._protocols.model import Model
from jaxgen._protocols.sites import check_prompt_count
from jaxgen.decode._prefilling.prefill import prefill
from jaxgen.decode._request.inputs import Inputs, checked_model
from jaxgen.decode._request.outputs import Layers
from jaxgen.decode._request.tokens import Tokens
from jaxgen.decode._scoring.teacher_forcing import TargetStates, teacher_force


class Reference(PyTree):
    """A model that has been fed the same tokens as the scored one, and that no gradient reaches."""

    model: Model
    forced: TargetStates

    @classmethod
    def of(cls, model: Model, inputs: Inputs, targets: Tokens, rows: int) -> Self:
        check_prompt_count(model, inputs.batch)
        prefix = inputs.prefix
        model, inputs = jax.tree.map(_constant, (model, inputs.replace(prefix=None)))
        if prefix is not None:
            if prefix._has_vectors:
                raise ValueError(
                    "a reference must prefill the prefix again, which it cannot where that holds embeddings or images"
                )
            # The cache of a prefix belongs to the scored model's weights, so only its tokens are of use.
            real = first(prefix.lengths, prefix.tokens.shape[1])
            inputs = inputs.replace(prefix=prefill(model, prefix.tokens, attention_mask=real, images={}))
        forced = teacher_force(model, Layers(), inputs, targets, pads_rows=rows > inputs.batch)[0]
        if len(forced.valid) != rows:  # The two models are on different meshes, or only one is traced.
            forced = take_rows(forced, np.arange(rows, dtype=np.int32))
        return cls(model, forced)


def _constant(leaf: Array) -> Array:
    return jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf


def checked_reference(reference: Model, model: Model) -> Model:
    if not isinstance(reference, Model):
        raise TypeError(f"reference must be a decode.Model, got {type(reference).__name__}")
    for name in ("is_encoder_decoder", "vocab_size", "source_vocab_size"):
        if (theirs := getattr(reference, name)) != (ours := getattr(model, name)):
            raise ValueError(f"the reference must take the model's tokens, but its {name} is {theirs}, and not {ours}")
    return checked_model(reference)
