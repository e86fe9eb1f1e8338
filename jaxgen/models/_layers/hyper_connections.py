"""Blocks with several residual streams, side by side in one vector (hyper-connections, Zhu et al. 2024)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxgen._core.types import Tree
from jaxgen._protocols.visit import NO_VISIT, Visit
from jaxgen.models._layers.basic import Linear, Norm
from jaxgen.models._layers.block import Block, Mixer
from jaxgen.models._layers.extras import Extras
from jaxgen.models._layers.ngrams import NgramEmbedding
from jaxgen.models._layers.stack import Stack


@dataclasses.dataclass(frozen=True)
class Repeated:
    """Starts each stream from the token's embedding. Like a `Linear`, it has its width in `sizes`."""

    sizes: tuple[int]

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows streams_and_width"]:
        return jnp.tile(x, self.sizes[0] // x.shape[-1])


class Connection(nnx.Module):
    """Reads a gated mean of the streams for a layer, and gives each stream its share of the layer's result.

    Args:
        norm: Of each stream.
        down: With `up`, gives the gates.
        share: Gives the shares. The connection that ends the stack has none.
    """

    def __init__(self, streams: int, norm: Norm, down: Linear, up: Linear, share: Linear | None) -> None:
        self.streams, self.norm, self.down, self.up, self.share = streams, norm, down, up, share

    def __call__(self, x: Float[Array, "*rows streams_and_width"]) -> Float[Array, "*rows width"]:
        normed = self._normed(x)
        gates = jax.nn.sigmoid(self.up(jax.nn.silu(self.down(normed) / self.streams)))
        return (gates * normed).reshape(*x.shape[:-1], self.streams, -1).mean(axis=-2)

    def spread(self, x: Array, update: Float[Array, "*rows width"]) -> Float[Array, "*rows streams_and_width"]:
        """What a layer adds to the streams `x`."""
        assert self.share is not None
        shares = 2 * jax.nn.sigmoid(self.share(self._normed(x)) / self.streams)
        return (shares[..., None] * update[..., None, :]).reshape(x.shape)

    def _normed(self, x: Array) -> Array:
        return self.norm.in_groups(x.reshape(*x.shape[:-1], self.streams, -1))


class HyperBlock(Block):
    """A block whose layers have a `Connection` in place of a norm. It may begin by adding n-gram embeddings."""

    def __init__(
        self, attention: tuple[Connection, Mixer], feed_forward: tuple[Connection, Any], ngrams: NgramEmbedding | None
    ) -> None:
        super().__init__((None, attention[1]), (None, feed_forward[1]))
        self.attention_connection, self.feed_forward_connection, self.ngrams = attention[0], feed_forward[0], ngrams

    def init_cache(self, batch: int, slots: int, source: None) -> tuple[Any, Any]:  # type: ignore[override]
        return self.attention.init_cache(batch, slots), None if self.ngrams is None else self.ngrams.init_cache(batch)

    def __call__(
        self, x: Array, positions: Array, mask: Array, cache: Tree, extras: Extras, visit: Visit = NO_VISIT
    ) -> tuple[Array, Tree]:
        own, recent = cache
        if self.ngrams is not None and extras.tokens is not None:
            update, recent = self.ngrams(x, extras.tokens, mask, recent)
            x += update
        update, own = self.attention(self.attention_connection(x), positions, mask, own, extras, visit)
        x += visit("attention", self.attention_connection.spread(x, update))
        update = self.feed_forward(self.feed_forward_connection(x), visit)
        return x + visit("feed_forward", self.feed_forward_connection.spread(x, update)), (own, recent)


class HyperStack(Stack):
    """Hands the tokens to the blocks that have n-gram embeddings."""

    @property
    def takes_embeddings(self) -> bool:
        return all(block.ngrams is None for block in self.blocks)  # type: ignore[attr-defined]

    def block_inputs(self, tokens: Array, first: Array, extras: Extras) -> Callable[[int, Array], tuple[int, Extras]]:
        blocks: Any = self.blocks
        return lambda index, x: (index, extras if blocks[index].ngrams is None else extras.replace(tokens=tokens))
