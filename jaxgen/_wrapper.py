"""The base of models that are made from another model."""

from typing import Any

from jaxtyping import Array

from jaxgen._cache import Cache
from jaxgen._model import Model
from jaxgen._pytree import PyTree
from jaxgen._types import Tree


def _of_model(name: str) -> Any:
    return property(lambda self: getattr(self.model, name))


class Wrapper(PyTree, Model):
    """Has the settings, the cache and the head of `model`. A subclass defines `__call__`."""

    model: Model

    vocab_size = _of_model("vocab_size")
    eos_token_id = _of_model("eos_token_id")
    pad_token_id = _of_model("pad_token_id")
    max_positions = _of_model("max_positions")
    trained_positions = _of_model("trained_positions")
    decoder_start_token_id = _of_model("decoder_start_token_id")
    source_vocab_size = _of_model("source_vocab_size")
    generation_config = _of_model("generation_config")
    _pays_for_slots = _of_model("_pays_for_slots")
    _rotation_limit = _of_model("_rotation_limit")
    _rotation_drifts = _of_model("_rotation_drifts")
    _origin_of_cache = _of_model("_origin_of_cache")

    def encode(self, source: Tree, mask: Array | None) -> Tree:
        return self.model.encode(source, mask)

    def _read_source(self, source: Tree, mask: Array | None) -> Tree:
        return self.model._read_source(source, mask)

    def init_cache(self, batch: int, slots: int, encoded: Tree = None) -> Cache:
        return self.model.init_cache(batch, slots, encoded)

    def logits(self, hidden: Tree) -> Array:
        return self.model.logits(hidden)
