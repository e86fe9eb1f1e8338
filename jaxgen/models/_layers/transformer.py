"""The transformer that every architecture is an arrangement of."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxgen._core.mesh import mesh_of, on_mesh
from jaxgen._core.programs import Program
from jaxgen._core.types import Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.images import Fed, ImageVectors
from jaxgen._protocols.model import Model
from jaxgen._protocols.variants import Change
from jaxgen._protocols.visit import SiteShapes, Visit
from jaxgen.models._caches import Caches, SourceCache
from jaxgen.models._caches.attention import in_int8
from jaxgen.models._caches.shift import PositionShift
from jaxgen.models._caches.trees import LazyFork
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.attention import CrossAttention
from jaxgen.models._layers.basic import Classifier, Embedding, Linear, parameter
from jaxgen.models._layers.convolutions import SpectrogramEmbedding
from jaxgen.models._layers.rotary import DynamicRotary, LongRotary
from jaxgen.models._layers.stack import Stack
from jaxgen.models._layers.vision.encoder import ImageEncoder

TEXT_PREFIX = "model.language_model."
"""Where most of transformers' multimodal classes have their text model. Its text-only classes have it in "model."."""


@dataclasses.dataclass(frozen=True)
class Source:
    """A checkpoint's Hub name or folder, and its revision."""

    name: str
    revision: str | None


@dataclasses.dataclass(frozen=True)
class Origin:
    """What it takes to write a model's checkpoint again. The configs are JSON text, so that they can be hashed."""

    config: str
    generation_config: str
    optional_tensors: frozenset[str]
    # Not compared, so that checkpoints of one config share their programs.
    source: Source | None = dataclasses.field(default=None, compare=False)
    is_multimodal: bool = dataclasses.field(default=False, compare=False)  # Whether the source has more than text.
    adapts: Source | None = None  # With LoRA factors: the source again, compared, so that `jit` returns no other.
    with_vision: str | None = None  # The whole checkpoint's config, if its image encoder is loaded.
    text_prefix: str = TEXT_PREFIX
    adapts_multimodal: bool = False  # With LoRA factors: whether they are saved under the multimodal model's names.


class Transformer(nnx.Module, Model):
    """A decoder, or an encoder and a decoder. With no `head`, the embedding is the output projection too."""

    origin: Origin
    classifier: Classifier | None = None
    vision: ImageEncoder | None = None
    prompt_count = None
    cache_dtype: str | None = None

    @property
    def resizable_cache(self) -> bool:  # type: ignore[override]
        """A subclass that changes the pass or the cache has to declare it again."""
        return type(self).__call__ is Transformer.__call__ and type(self).init_cache is Transformer.init_cache

    def __init__(
        self,
        embedding: Embedding,
        decoder: Stack,
        *,
        head: Embedding | None,
        encoder: Stack | None = None,
        output_scale: float = 1.0,
        output_bias: Stored | None = None,
        soft_cap: float | None = None,
        max_positions: int | None = None,
        trained_positions: int | None = None,
    ) -> None:
        self.embedding, self.decoder, self.encoder, self.head = embedding, decoder, encoder, head
        self.output_scale, self.output_bias, self.soft_cap = output_scale, parameter(output_bias), soft_cap
        rotaries = {rotary for block in decoder.blocks if (rotary := getattr(block.attention, "rotary", None))}
        self.max_positions = max_positions
        self.trained_positions = trained_positions and max([trained_positions, *(each.reach for each in rotaries)])
        limits = [each.limit for each in rotaries if isinstance(each, LongRotary | DynamicRotary)]
        self.rope_switch_length = min(limits, default=None)
        self.rope_is_dynamic = any(isinstance(each, DynamicRotary) for each in rotaries)
        for table in (embedding, head, decoder.embedding, None if encoder is None else encoder.embedding):
            if isinstance(table, Embedding):
                table.as_vocabulary()
        self.vocab_size = embedding.weight.get_value().shape[0]
        if encoder is not None and isinstance(encoder.embedding, Embedding):
            self.source_vocab_size = encoder.embedding.weight.get_value().shape[0]

    __repr__ = __str__ = Model.__repr__  # NNX's own would print every weight.

    @property
    def _kind(self) -> str:
        kind = json.loads(self.origin.with_vision or self.origin.config)["model_type"]
        source = "" if self.origin.source is None else f" from {self.origin.source.name}"
        return f"{kind} with {len(self.decoder.blocks)} blocks{' and vision' * (self.vision is not None)}{source}"

    @property
    def generation_config(self) -> dict[str, Any]:  # type: ignore[override]
        """The checkpoint's own generation settings, as a new dict."""
        return json.loads(self.origin.generation_config)

    def encode(self, source: Tree, mask: Any) -> list[SourceCache]:
        return self.encode_sites(source, mask, ())

    def encode_sites(self, source: Tree, mask: Any, visits: Sequence[Visit]) -> list[SourceCache]:
        if self.encoder is None:
            raise TypeError("this model is a decoder, and has no encoder")
        if isinstance(ear := self.encoder.embedding, SpectrogramEmbedding):
            if mask is not None:
                raise ValueError("this encoder reads no tokens: pass its input_features to decode.generate as source")
            ear.check(source)
            mask = np.ones((len(source), ear.positions), bool)
        elif mask is None:
            raise ValueError("this model's encoder reads tokens: pass them as input_ids, not as source")
        positions: Any = np.arange(mask.shape[1], dtype=np.int32)[None, None]
        x, _ = self.encoder(self.embedding, source[:, None], positions, mask[:, None], None, visits=visits)
        encoded = self.encoder.hidden_states(x)
        return [_remember(block.cross_attention, encoded, mask) for block in self.decoder.blocks]

    @property
    def image_token_id(self) -> int | None:  # type: ignore[override]
        return None if self.vision is None else self.vision.token_id

    def encode_images(self, images: Mapping[str, Any]) -> ImageVectors:
        return self._image_encoder(images)

    def split_images(self, images: Mapping[str, Any]) -> list[tuple[Mapping[str, Any], int]]:
        return self._image_encoder.split(self._image_encoder.checked(images))

    @property
    def _image_encoder(self) -> ImageEncoder:
        if self.vision is None:
            raise ValueError("this model has no image encoder: load it with vision=True")
        return self.vision

    def init_cache(self, batch: int, slots: int, encoded: Tree = None) -> Caches:
        pairs = zip(self.decoder.blocks, encoded or [None] * len(self.decoder.blocks), strict=True)
        members = [block.init_cache(batch, slots, source) for block, source in pairs]
        if self.decoder.shifts_positions:
            members.append(PositionShift.empty(batch))
        caches = Caches(tuple(members))
        return on_mesh(mesh_of(self.embedding), in_int8(caches) if checked_cache_dtype(self.cache_dtype) else caches)

    def __call__(self, tokens: Fed, positions: Array, mask: Array, cache: Caches) -> tuple[Array, Caches]:
        x, members = self.decoder(self.embedding, tokens, positions, mask, cache.members)
        return self.decoder.hidden_states(x), Caches(members)

    def call_compiled(
        self, tokens: Fed, positions: Array, mask: Array, cache: Caches, *, hidden: bool
    ) -> tuple[Tree, Cache]:
        if type(self).__call__ is not Transformer.__call__:
            return super().call_compiled(tokens, positions, mask, cache, hidden=hidden)
        x, members = self.decoder(self.embedding, tokens, positions, mask, cache.members, in_place=True)
        return self.decoder.hidden_states(x) if hidden else None, Caches(members)

    @property
    def _output_table(self) -> Embedding:
        """The table that gives the logits."""
        return self.embedding if self.head is None else self.head

    @property
    def lazy_fork(self) -> Callable[[Caches, int, int], Cache] | None:
        return LazyFork.of_each if type(self).__call__ is Transformer.__call__ else None

    @property
    def hidden_state_widths(self) -> tuple[int, ...]:  # type: ignore[override]
        outer, project = self.embedding.weight.get_value().shape[1], self.decoder.project_in
        return (outer if project is None else project.sizes[0],) * len(self.decoder.blocks) + (outer,)

    def embeddings_for(self, tokens: Array) -> Array:
        if not self.decoder.takes_embeddings:
            raise TypeError("this model takes no embeddings: each of its blocks looks up the tokens again")
        return self.decoder.embed(self.embedding, jnp.asarray(tokens))

    @property
    def site_shapes(self) -> list[SiteShapes]:  # type: ignore[override]
        return self._site_shapes_of(self.decoder)

    @property
    def encoder_site_shapes(self) -> list[SiteShapes] | None:  # type: ignore[override]
        return None if self.encoder is None else self._site_shapes_of(self.encoder)

    def _site_shapes_of(self, stack: Stack) -> list[SiteShapes]:
        ear = None if self.encoder is None else self.encoder.embedding
        fixed = ear.positions if isinstance(ear, SpectrogramEmbedding) else None
        return stack.site_shapes(self.hidden_state_widths[0], fixed)

    def call_sites(
        self, tokens: Fed, positions: Array, mask: Array, cache: Caches, visits: Sequence[Visit]
    ) -> tuple[Array, Caches]:
        x, members = self.decoder(self.embedding, tokens, positions, mask, cache.members, visits=visits)
        return self.decoder.hidden_states(x), Caches(members)

    def call_sites_compiled(
        self, tokens: Fed, positions: Array, mask: Array, cache: Caches, visits: Sequence[Visit]
    ) -> tuple[Array, Caches]:
        x, members = self.decoder(self.embedding, tokens, positions, mask, cache.members, in_place=True, visits=visits)
        return self.decoder.hidden_states(x), Caches(members)

    def encode_compiled(self, source: Tree, mask: Any) -> Tree:
        return self.encode(source, mask)

    def logits(self, hidden: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab"]:
        if not self.predicts_tokens:
            raise ValueError("this model has a classification head in place of a language model's, and so no logits")
        logits = self._output_table.attend(hidden * self.output_scale)
        logits = logits if self.output_bias is None else logits + self.output_bias.get_value()[0]
        return logits if self.soft_cap is None else self.soft_cap * jnp.tanh(logits / self.soft_cap)

    @property
    def label_names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return None if self.classifier is None else self.classifier.labels

    @property
    def label_pad_token_id(self) -> int | None:  # type: ignore[override]
        """transformers' heads for whole sequences go by the model's config, and not by its generation config."""
        is_for_sequences = self.classifier is not None and self.classifier.name == "score"
        return json.loads(self.origin.config).get("pad_token_id") if is_for_sequences else None

    def label_logits(self, hidden: Float[Array, "*rows hidden"]) -> Float[Array, "*rows labels"]:
        if self.classifier is None:
            raise ValueError("this model has no classification head")
        return self.classifier(hidden)

    def as_change(self) -> Change | None:
        """The model's LoRA factors, if it has any. The layers that hold them know how to take them off."""
        layers = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Linear))
        return next((layer.all_as_change(self) for layer in layers if hasattr(layer, "all_as_change")), None)

    def lens(self, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        return self.logits(self.decoder.leave(hidden))


def checked_cache_dtype(dtype: object) -> str | None:
    if dtype is not None and dtype not in ("int8", np.int8, jnp.int8):
        raise ValueError(f"cache_dtype must be 'int8', or None for the model's dtype; got {dtype!r}")
    return None if dtype is None else "int8"


@Program
def _remember(layer: CrossAttention, encoded: Float[Array, "batch 1 length width"], mask: Array) -> SourceCache:
    return layer.remember(encoded[:, 0], mask)
