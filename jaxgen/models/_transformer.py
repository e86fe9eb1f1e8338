"""The transformer that every architecture is an arrangement of."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxgen._mesh import DATA, mesh_of, pad_rows, place, rows_for
from jaxgen._model import Model
from jaxgen.models._attend import Segment
from jaxgen.models._attention import CrossAttention, SelfAttention
from jaxgen.models._kv_cache import KVCache
from jaxgen.models._layers import Embedding, FeedForward, Linear, Norm, parameter
from jaxgen.models._positions import RelativeBias
from jaxgen.models._stored import Stored


class Block(nnx.Module):
    """Attention, cross-attention if there is a source, and a feed-forward layer, each with its norm and residual."""

    def __init__(
        self,
        attention: tuple[Norm, SelfAttention],
        feed_forward: tuple[Norm, FeedForward],
        cross_attention: tuple[Norm, CrossAttention] | None = None,
        *,
        norm_first: bool = True,
    ) -> None:
        self.attention_norm, self.attention = attention
        self.feed_forward_norm, self.feed_forward = feed_forward
        self.cross_attention_norm: Any = cross_attention and cross_attention[0]
        self.cross_attention: Any = cross_attention and cross_attention[1]
        self.norm_first = norm_first

    def __call__(self, x: Array, positions: Array, mask: Array, cache: Any, bias: Array | None) -> tuple[Array, Any]:
        def before(norm: Any, x: Array) -> Array:
            return norm(x) if self.norm_first else x

        def after(norm: Any, x: Array) -> Array:
            return x if self.norm_first else norm(x)

        update, cache = self.attention(before(self.attention_norm, x), positions, mask, cache, bias)
        x = after(self.attention_norm, x + update)
        if self.cross_attention is not None:
            update = self.cross_attention(before(self.cross_attention_norm, x), positions, cache._layers[0].source)
            x = after(self.cross_attention_norm, x + update)
        update = self.feed_forward(before(self.feed_forward_norm, x))
        return after(self.feed_forward_norm, x + update), cache


# Blocks have the same structure, so under jit the first is traced and the others reuse its trace.
_run_block = jax.jit(Block.__call__)


class Stack(nnx.Module):
    """An encoder or a decoder, from token vectors to hidden states. The optional layers apply in the order given."""

    def __init__(
        self,
        blocks: Sequence[Block],
        *,
        embedding: Embedding | None = None,
        input_scale: float = 1.0,
        project_in: Linear | None = None,
        positions: Callable[[Array], Array] | None = None,
        input_norm: Norm | None = None,
        relative_bias: RelativeBias | None = None,
        output_norm: Norm | None = None,
        project_out: Linear | None = None,
    ) -> None:
        self.blocks = nnx.List(blocks)
        self.embedding, self.input_scale, self.project_in = embedding, input_scale, project_in
        self.positions, self.input_norm, self.relative_bias = positions, input_norm, relative_bias
        self.output_norm, self.project_out = output_norm, project_out

    def __call__(
        self, shared: Embedding, tokens: Array, positions: Array, mask: Array, cache: KVCache | None
    ) -> tuple[Array, Any]:
        x = _maybe(self.project_in, (shared if self.embedding is None else self.embedding)(tokens) * self.input_scale)
        x = _maybe(self.input_norm, x if self.positions is None else x + self.positions(positions))
        bias = None if self.relative_bias is None else self.relative_bias()
        for index, block in enumerate(self.blocks):
            x, view = _run_block(
                block,
                place(mesh_of(shared), x, DATA),
                positions,
                mask,
                None if cache is None else cache._only(index),
                bias,
            )
            cache = None if cache is None else cache._with(index, view)
        return _maybe(self.project_out, _maybe(self.output_norm, x)), cache


def _maybe(layer: Callable[[Array], Array] | None, x: Array) -> Array:
    return x if layer is None else layer(x)


@dataclasses.dataclass(frozen=True)
class Origin:
    """What it takes to write a model's checkpoint again. The configs are JSON text, so that they can be hashed."""

    config: str
    generation_config: str
    optional_tensors: frozenset[str]


class Transformer(nnx.Module, Model):
    """A decoder, or an encoder and a decoder. With no `head`, the embedding is the output projection too."""

    origin: Origin

    def __init__(
        self,
        embedding: Embedding,
        decoder: Stack,
        *,
        head: Embedding | None,
        encoder: Stack | None = None,
        output_scale: float = 1.0,
        output_bias: Stored | None = None,
        max_positions: int | None = None,
        trained_positions: int | None = None,
    ) -> None:
        self.embedding, self.decoder, self.encoder, self.head = embedding, decoder, encoder, head
        self.output_scale, self.output_bias = output_scale, parameter(output_bias)
        self.max_positions, self.trained_positions = max_positions, trained_positions
        for table in (embedding, head, decoder.embedding, None if encoder is None else encoder.embedding):
            if table is not None:
                table.as_vocabulary()
        self.vocab_size = embedding.weight.get_value().shape[0]
        if encoder is not None and encoder.embedding is not None:
            self.source_vocab_size = encoder.embedding.weight.get_value().shape[0]

    @property
    def generation_config(self) -> dict[str, Any]:  # type: ignore[override]
        """The checkpoint's own generation settings, as a new dict."""
        return json.loads(self.origin.generation_config)

    @property
    def _mesh(self) -> Any:
        return mesh_of(self.embedding)

    def encode(self, source: Int[Array, "batch length"], mask: Bool[Array, "batch length"]) -> list[Segment]:
        if self.encoder is None:
            raise TypeError("this model is a decoder, and has no encoder")
        positions = jnp.arange(source.shape[1])[None, None]
        source, mask = pad_rows((source, mask), rows_for(self._mesh, len(source)))
        encoded, _ = self.encoder(self.embedding, source[:, None], positions, mask[:, None], None)
        return [block.cross_attention.remember(encoded, mask[:, None]) for block in self.decoder.blocks]

    def init_cache(self, batch: int, slots: int, encoded: Any = None) -> KVCache:
        attention = self.decoder.blocks[0].attention
        cache = KVCache.empty(
            layers=len(self.decoder.blocks),
            batch=rows_for(self._mesh, batch),
            slots=slots,
            heads=attention.kv_heads,
            head_size=attention.head_size,
            dtype=attention.qkv.dtype,
        )
        return (cache if encoded is None else cache._with_sources(encoded))._placed(self._mesh)

    def __call__(self, tokens: Array, positions: Array, mask: Array, cache: KVCache) -> tuple[Array, KVCache]:
        # On a mesh, the cache may have more rows than there are prompts.
        hidden, cache = self.decoder(self.embedding, *pad_rows((tokens, positions, mask), len(cache._length)), cache)
        return hidden[: len(tokens)], cache._placed(self._mesh)

    def logits(self, hidden: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab"]:
        logits = (self.embedding if self.head is None else self.head).attend(hidden * self.output_scale)
        return logits if self.output_bias is None else logits + self.output_bias.get_value()[0]
