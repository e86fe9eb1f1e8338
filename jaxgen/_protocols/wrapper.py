"""The base of models that are made from another model."""

from typing import Any

from jaxtyping import Array

from jaxgen._core.pytree import PyTree
from jaxgen._core.types import Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model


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
    computes_empty_slots = _of_model("computes_empty_slots")
    rope_switch_length = _of_model("rope_switch_length")
    rope_is_dynamic = _of_model("rope_is_dynamic")
    cache_owner = _of_model("cache_owner")

    def encode(self, source: Tree, mask: Array | None) -> Tree:
        return self.model.encode(source, mask)

    def encode_compiled(self, source: Tree, mask: Array | None) -> Tree:
        return self.model.encode_compiled(source, mask)

    def init_cache(self, batch: int, slots: int, encoded: Tree = None) -> Cache:
        return self.model.init_cache(batch, slots, encoded)

    def logits(self, hidden: Tree) -> Array:
        return self.model.logits(hidden)

    def lens(self, hidden: Array) -> Array:
        return self.model.lens(hidden)
