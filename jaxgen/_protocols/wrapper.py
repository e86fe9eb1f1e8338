"""The base of models that are made from another model."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxtyping import Array

from jaxgen._core.pytree import PyTree
from jaxgen._core.types import OwnCache, Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.images import Fed, ImageVectors
from jaxgen._protocols.model import Model
from jaxgen._protocols.visit import Edit, Visit


def _of_model(name: str) -> Any:
    return property(lambda self: getattr(self.model, name))


class ModelWrapper(PyTree, Model):
    """A model that behaves as `model` does, but for what a subclass overrides. It is a frozen dataclass and a pytree.

    A subclass that overrides `__call__` offers no hidden states, sites, embeddings or images, and has no
    `resizable_cache`, until it declares those itself: the inner model's would bypass its change.

    Example:
        ```python
        class Cooler(decode.ModelWrapper):
            factor: float

            def logits(self, hidden):
                return self.model.logits(hidden) * self.factor


        out = decode.generate(Cooler(model, 2.0), [[464, 3139, 286]], max_new_tokens=8)
        ```
    """

    model: Model

    vocab_size = _of_model("vocab_size")
    eos_token_id = _of_model("eos_token_id")
    pad_token_id = _of_model("pad_token_id")
    max_positions = _of_model("max_positions")
    trained_positions = _of_model("trained_positions")
    decoder_start_token_id = _of_model("decoder_start_token_id")
    source_vocab_size = _of_model("source_vocab_size")
    image_token_id = _of_model("image_token_id")
    generation_config = _of_model("generation_config")
    label_names = _of_model("label_names")
    label_pad_token_id = _of_model("label_pad_token_id")
    predicts_tokens = _of_model("predicts_tokens")
    hidden_state_widths = _of_model("hidden_state_widths")
    site_shapes = _of_model("site_shapes")
    encoder_site_shapes = _of_model("encoder_site_shapes")
    prompt_count = _of_model("prompt_count")
    computes_empty_slots = _of_model("computes_empty_slots")
    resizable_cache = _of_model("resizable_cache")
    cache_dtype = _of_model("cache_dtype")
    rope_switch_length = _of_model("rope_switch_length")
    rope_is_dynamic = _of_model("rope_is_dynamic")
    own_prefixes = _of_model("own_prefixes")
    cache_owner = _of_model("cache_owner")
    lazy_fork = _of_model("lazy_fork")

    def __repr__(self) -> str:
        return f"<{self._kind} of {self.model!r}>"

    def __init_subclass__(cls) -> None:
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # Or the dataclass would print every array.
        super().__init_subclass__()
        for changed, bypassing in _BYPASSED_BY.items():
            if changed in vars(cls):
                for name in bypassing:
                    if getattr(cls, name) is getattr(ModelWrapper, name):
                        setattr(cls, name, vars(Model)[name])

    def encode(self, source: Tree, mask: Array | None) -> Tree:
        return self.model.encode(source, mask)

    def encode_compiled(self, source: Tree, mask: Array | None) -> Tree:
        return self.model.encode_compiled(source, mask)

    def init_cache(self, batch: int, slots: int, encoded: Tree = None) -> Cache:
        return self.model.init_cache(batch, slots, encoded)

    def __call__(self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache) -> tuple[Tree, Cache]:
        return self.model(tokens, positions, mask, cache)

    def call_compiled(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, *, hidden: bool
    ) -> tuple[Tree, Cache]:
        return self.model.call_compiled(tokens, positions, mask, cache, hidden=hidden)

    def call_layers(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, edit: Edit
    ) -> tuple[Sequence[Array], Cache]:
        return self.model.call_layers(tokens, positions, mask, cache, edit)

    def call_sites(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, visits: Sequence[Visit]
    ) -> tuple[Tree, Cache]:
        return self.model.call_sites(tokens, positions, mask, cache, visits)

    def call_sites_compiled(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, visits: Sequence[Visit]
    ) -> tuple[Tree, Cache]:
        return self.model.call_sites_compiled(tokens, positions, mask, cache, visits)

    def encode_sites(self, source: Tree, mask: Array | None, visits: Sequence[Visit]) -> Tree:
        return self.model.encode_sites(source, mask, visits)

    def encode_images(self, images: Mapping[str, Any]) -> ImageVectors:
        return self.model.encode_images(images)

    def split_images(self, images: Mapping[str, Any]) -> list[tuple[Mapping[str, Any], int]]:
        return self.model.split_images(images)

    def embeddings_for(self, tokens: Array) -> Array:
        return self.model.embeddings_for(tokens)

    def logits(self, hidden: Tree) -> Array:
        return self.model.logits(hidden)

    def label_logits(self, hidden: Tree) -> Array:
        return self.model.label_logits(hidden)

    def lens(self, hidden: Array) -> Array:
        return self.model.lens(hidden)


_BYPASSED_BY = {
    "__call__": (
        "call_compiled",
        "call_layers",
        "call_sites",
        "call_sites_compiled",
        "embeddings_for",
        "hidden_state_widths",
        "image_token_id",
        "lazy_fork",
        "resizable_cache",
        "site_shapes",
    ),
    "call_layers": ("call_sites", "call_sites_compiled", "lazy_fork", "site_shapes"),
    "call_sites": ("call_layers", "call_sites_compiled", "lazy_fork"),
    "logits": ("lens", "predicts_tokens"),
    "encode": ("encode_compiled", "encode_sites", "encoder_site_shapes"),
    "init_cache": ("lazy_fork", "resizable_cache"),
}
"""If a subclass overrides a method, the members that would skip it go back to the defaults of `Model`."""
