"""Classification heads, as transformers and TRL keep them in a checkpoint."""

from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from jaxgen.models._architectures.architecture import Config
from jaxgen.models._layers.basic import Classifier
from jaxgen.models._layers.transformer import Transformer

SCORE, VALUE_HEAD = "score", "v_head.summary"
HEADS = (SCORE, "classifier", VALUE_HEAD)


def head_for(model: Transformer, name: str, labels: int | Sequence[str], *, bias: bool) -> Classifier:
    """The blueprint of a head. Labels with no names get those that transformers gives them."""
    names = tuple(f"LABEL_{index}" for index in range(labels)) if isinstance(labels, int) else tuple(labels)
    return Classifier(name, names, model.hidden_state_widths[-1], bias=bias)


def head_among(model: Transformer, shape_of: Callable[[str], tuple[int, ...]], config: Config) -> Classifier | None:
    """The blueprint of the head that a decoder's tensors hold. `shape_of` gives `()` for one that is not there."""
    name = next((name for name in HEADS if len(shape_of(f"{name}.weight")) == 2), None)
    if name is None or model.is_encoder_decoder:
        return None
    count, named = shape_of(f"{name}.weight")[0], config.get("id2label")
    labels = [named.get(str(index)) for index in range(len(named))] if isinstance(named, dict) else []
    are_named = len(labels) == count and None not in labels
    return head_for(model, name, list(map(str, labels)) if are_named else count, bias=bool(shape_of(f"{name}.bias")))


def set_head(model: Transformer, head: Classifier | None, *, predicts_tokens: bool) -> Transformer:
    """Changes the model itself. Without `predicts_tokens`, the head takes the place of the output projection."""
    if head is not None:
        model.classifier = nnx.data(head)
    if not predicts_tokens:
        model.head, model.predicts_tokens = None, False
    return model


def config_fields(head: Classifier | None) -> dict[str, Any]:
    """What transformers needs in `config.json` to open a checkpoint with this head."""
    if head is None or head.name == VALUE_HEAD:
        return {}
    labels = dict(enumerate(head.labels))
    return {"id2label": labels, "label2id": {name: index for index, name in labels.items()}}
