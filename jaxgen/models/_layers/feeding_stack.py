"""A stack that gives each block more than the residual stream: an embedding of its own, and an earlier block's keys."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen._core.programs import Program
from jaxgen._core.types import Tree
from jaxgen._protocols.visit import NO_VISIT, Visit
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Embedding, Linear, Norm, activation_named, parameter
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.extras import Extras, NewKeys
from jaxgen.models._layers.shared_keys import KeyProjection
from jaxgen.models._layers.stack import Stack


class LayerEmbeddings(nnx.Module):
    """A short vector for each token and block: the sum of one from a table, and a projection of the first input."""

    def __init__(self, table: Embedding, projection: Linear, norm: Norm) -> None:
        self.table, self.projection, self.norm = table.as_vocabulary(), projection, norm

    def __call__(self, tokens: Int[Array, "*rows"], x: Float[Array, "*rows width"]) -> list[Array]:
        shape = *tokens.shape, -1, self.norm.width
        projected = self.norm(self.projection(x).reshape(shape) * x.shape[-1] ** -0.5)
        vectors = (projected + self.table(tokens).reshape(shape) * self.norm.width**0.5) * 2**-0.5
        return list(jnp.unstack(vectors, axis=-2))


class EmbeddingGate(nnx.Module):
    """What a block's embedding adds to the residual stream: `norm(up(activation(gate(x)) * vector))`."""

    def __init__(self, gate: Linear, activation: str, up: Linear, norm: Norm) -> None:
        self.gate, self.activation, self.up, self.norm = gate, activation_named(activation), up, norm

    def __call__(self, x: Float[Array, "*rows width"], vector: Float[Array, "*rows size"]) -> Array:
        return self.norm(self.up(self.activation(self.gate(x)) * vector))


class FedBlock(Block):
    """A block of a `FeedingStack`. It ends by adding its embedding through `gate`, and multiplying by `scale`."""

    def __init__(self, *layers: Any, gate: EmbeddingGate | None, scale: Stored, **options: Any) -> None:
        super().__init__(*layers, **options)
        self.gate, self.scale = gate, parameter(scale)

    def __call__(
        self, x: Array, positions: Array, mask: Array, cache: Tree, extras: Extras, visit: Visit = NO_VISIT
    ) -> tuple[Array, Tree]:
        x, cache = super().__call__(x, positions, mask, cache, extras, visit)
        if self.gate is not None and extras.embedding is not None:
            x += self.gate(x, extras.embedding)
        return x * self.scale.get_value(), cache


class FeedingStack(Stack):
    """`owners` has, for each block, the index of the block whose keys and cache it uses."""

    def __init__(
        self, blocks: Sequence[Block], owners: Sequence[int], embeddings: LayerEmbeddings | None, **options: Any
    ) -> None:
        super().__init__(blocks, **options)
        self.owners, self.layer_embeddings = tuple(owners), embeddings

    @property
    def takes_embeddings(self) -> bool:
        return self.layer_embeddings is None

    def block_inputs(self, tokens: Array, first: Array, extras: Extras) -> Callable[[int, Array], tuple[int, Extras]]:
        vectors = [None] * len(self.blocks) if self.takes_embeddings else _vectors(self.layer_embeddings, tokens, first)
        shared: dict[int, NewKeys] = {}

        def inputs(index: int, x: Array) -> tuple[int, Extras]:
            block, owner = self.blocks[index], self.owners[index]
            if owner == index and not block.attention.is_last:
                shared[owner] = _keys(block.attention_norm, block.attention.keys, x)
            return owner, extras.replace(keys=shared.get(owner), embedding=vectors[index])

        return inputs


@Program
def _vectors(embeddings: LayerEmbeddings, tokens: Array, first: Array) -> list[Array]:
    return embeddings(tokens, first)


@Program
def _keys(norm: Norm, projection: KeyProjection, x: Array) -> NewKeys:
    return projection(norm(x))
