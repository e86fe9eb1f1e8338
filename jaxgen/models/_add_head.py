"""Gives a language model a new classification head."""

import json
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from jaxgen._core.arguments import whole_number
from jaxgen._protocols.model import Model
from jaxgen.models._checkpoints.blueprint import architecture_of
from jaxgen.models._checkpoints.heads import SCORE, VALUE_HEAD, head_for, set_head
from jaxgen.models._layers.transformer import Transformer


def add_head(model: Model, labels: int | Sequence[str] = 1, *, kind: str = "sequence") -> Model:
    """Returns a decoder with a new head for `decode.classify`, to train as a reward or a value model.

    It shares the arrays of `model`, and still generates. The head is float32 and starts at 0. Its variables are those
    under `classifier`, which `nnx.PathContains("classifier")` selects. It replaces any head that the model had.

    Args:
        model: From `load_model`, with LoRA factors or not.
        labels: The number of outputs, or their names.
        kind: The layout in which it is saved: `"sequence"` or `"token"` for those classification models of
            transformers, or `"value"` for TRL's value head, which has one output. Only the first has no bias.

    Raises:
        TypeError: The model did not come from `load_model`.
        ValueError: It is an encoder-decoder, or an argument has a bad value.

    Example:
        ```python
        judge = models.add_head(model, ["wrong", "right"], kind="token")
        assert judge.label_names == ("wrong", "right")
        ```
    """
    if not isinstance(model, Transformer):
        raise TypeError(f"add_head needs a model from load_model without bridge=True, got {type(model).__name__}")
    if model.is_encoder_decoder:
        raise ValueError("add_head is for decoders, and this model is an encoder-decoder")
    architecture = architecture_of(json.loads(model.origin.config))[0]
    names = {"sequence": SCORE, "token": architecture.token_head, "value": VALUE_HEAD}
    if not isinstance(kind, str) or kind not in names:
        raise ValueError(f"kind must be 'sequence', 'token' or 'value', got {kind!r}")
    if not isinstance(labels, list | tuple):
        labels = whole_number("labels", labels, 1)
    elif not labels or not all(isinstance(label, str) for label in labels) or len(set(labels)) < len(labels):
        raise ValueError(f"labels must be a number, or a list of different names; got {labels!r:.60}")
    if kind == "value" and labels != 1:
        raise ValueError(f"a value head has one output with no name, got labels={labels!r:.60}")
    head = head_for(model, names[kind], labels, bias=kind != "sequence")
    head = jax.tree.map(lambda stored: jax.device_put(np.zeros(stored.shape, np.float32)), head)
    return set_head(nnx.clone(model), head, predicts_tokens=model.predicts_tokens)
