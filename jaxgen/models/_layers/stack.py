"""A stack of blocks, run as one small program for each kind of block, however many blocks there are."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxgen._core.flat import flattened
from jaxgen._core.mesh import DATA, mesh_of, shard
from jaxgen._core.programs import Program
from jaxgen._core.types import Tree
from jaxgen._protocols.images import ImageVectors, Mixed
from jaxgen._protocols.visit import NO_VISIT, SiteShapes, Visit, without_sites
from jaxgen.models._caches.evicting import EvictingCache
from jaxgen.models._caches.shift import PositionShift
from jaxgen.models._caches.trees import LazyFork
from jaxgen.models._kernels.rematerialised import rematerialised
from jaxgen.models._kernels.segments import Sight
from jaxgen.models._layers.basic import Embedding, Linear, Norm, maybe
from jaxgen.models._layers.block import Block
from jaxgen.models._layers.convolutions import SpectrogramEmbedding
from jaxgen.models._layers.extras import Extras
from jaxgen.models._layers.positions import RelativeBias

T = TypeVar("T")


class Stack(nnx.Module):
    """An encoder or a decoder, from token vectors to hidden states. The optional layers apply in the order given.

    `unplaced_token` gets no position vector, as fairseq's padding does not.

    Attributes:
        shifts_positions: Whether its caches end with a `PositionShift`, for images with positions on several axes.
        stand_ins: Pairs of a token and the token that is looked up in its place.
    """

    shifts_positions: bool = False
    stand_ins: tuple[tuple[int, int], ...] = ()

    def __init__(
        self,
        blocks: Sequence[Block],
        *,
        embedding: Embedding | SpectrogramEmbedding | None = None,
        input_scale: float = 1.0,
        project_in: Any = None,
        positions: Callable[[Array], Array] | None = None,
        unplaced_token: int | None = None,
        input_norm: Norm | None = None,
        relative_bias: RelativeBias | None = None,
        output_norm: Callable[[Array], Array] | None = None,
        project_out: Linear | None = None,
    ) -> None:
        self.blocks = nnx.List(blocks)
        self.embedding, self.input_scale, self.project_in = embedding, input_scale, project_in
        self.positions, self.input_norm, self.relative_bias = positions, input_norm, relative_bias
        self.unplaced_token, self.output_norm, self.project_out = unplaced_token, output_norm, project_out

    def __call__(
        self,
        shared: Embedding,
        tokens: Array | Mixed,
        positions: Array,
        mask: Array,
        caches: Sequence[Any] | None,
        *,
        in_place: bool = False,
        visits: Sequence[Visit] | None = None,
    ) -> tuple[Array, tuple[Tree, ...]]:
        """The last block's output, and each one's new cache. With `in_place`, the old caches are used up.

        Called from Python, blocks of one structure share a compiled program. Under `jit` they share a trace.
        """
        count = len(self.blocks)
        held = list(caches or [None] * count)
        x, ids, positions, mask, extras, held[count:] = _enter(
            without_blocks(self), shared, tokens, positions, mask, held[count:]
        )
        run, run_visited = (_block_in_place, _visited_in_place) if in_place else (run_block, _visited)
        inputs = self.block_inputs(ids, x, extras)
        placing = flattened(positions), flattened(mask)
        deeper = tokens.images.deeper if isinstance(tokens, Mixed) else None
        for index, (block, visit) in enumerate(zip(self.blocks, visits or [NO_VISIT] * count, strict=True)):
            # A block's two ends are visited outside its program, which then serves the plain model too.
            x = visit("input", x)
            owner, given = inputs(index, x)
            if isinstance(held[index], EvictingCache):  # Each layer evicts by its own attention.
                owner = index
            if (inner := without_sites(visit, "input", "block")) is None:
                held[owner], x = run(block, x, *placing, held[owner], given)
            else:
                held[owner], x, found = run_visited(block, x, *placing, held[owner], given, inner)
                visit.found.update(found)
            x = visit("block", x)
            if isinstance(tokens, Mixed) and deeper is not None and index < deeper.shape[-2]:
                x = _with_deeper(x, deeper[..., index, :], tokens.images.mask)
        return x, tuple(held)

    @property
    def takes_embeddings(self) -> bool:
        return True

    def block_inputs(self, tokens: Array, first: Array, extras: Extras) -> Callable[[int, Array], tuple[int, Extras]]:
        """For one pass: from a block's index and input, to whose cache it uses and to its extras."""
        return lambda index, x: (index, extras)

    def site_shapes(self, width: int, source_positions: int | None = None) -> list[SiteShapes]:
        """`source_positions` is the number of keys in a pattern over the encoder's positions, if that is fixed."""

        def of_block(block: Block) -> SiteShapes:
            shapes = {"input": (width,), **block.site_shapes(width), "block": (width,)}
            if source_positions is not None:
                site = "pattern" if block.cross_attention is None else "cross_pattern"
                shapes[site] = shapes[site][0], source_positions
            return shapes

        return list(map(of_block, self.blocks))

    def hidden_states(self, x: Array) -> Array:
        """`leave`, compiled."""
        return _leave(without_blocks(self), x)

    def embed(self, shared: Embedding, tokens: Array) -> Array:
        return (shared if self.embedding is None else self.embedding)(tokens) * self.input_scale

    def enter(self, shared: Embedding, tokens: Array, positions: Array, images: ImageVectors | None) -> Array:
        """The input of the first block, from tokens or from what `embed` makes of them."""
        is_embedded = tokens.ndim > positions.ndim and not isinstance(self.embedding, SpectrogramEmbedding)
        x = tokens if is_embedded else self.embed(shared, tokens)
        if images is not None and images.mask is not None:
            x = jnp.where(images.mask[..., None], images.vectors, x)
        x = maybe(self.project_in, x)
        if self.positions is not None:
            is_placed = is_embedded or self.unplaced_token is None or (tokens != self.unplaced_token)[..., None]
            x += self.positions(positions) * is_placed
        return maybe(self.input_norm, x)

    def leave(self, x: Array) -> Array:
        """The hidden states, from the output of the last block."""
        return maybe(self.project_out, maybe(self.output_norm, x))


def without_blocks(stack: T) -> T:
    """A stack's two ends, for a program that need not be given all the weights."""
    ends = copy.copy(stack)
    vars(ends)["blocks"] = None  # NNX refuses an assignment to a module that an outer trace has made.
    return ends


@Program
def _enter(
    stack: Stack, shared: Embedding, tokens: Array | Mixed, positions: Array, mask: Array, shifts: list[Any]
) -> tuple[Any, ...]:
    """The tokens, the positions and the mask pass through, so that they are uploaded once and not for each block."""
    ids, images = (tokens.ids, tokens.images) if isinstance(tokens, Mixed) else (tokens, None)
    if ids.ndim == positions.ndim:
        for token, other in stack.stand_ins:
            ids = jnp.where(ids == token, other, ids)
    x = shard(mesh_of(shared), stack.enter(shared, ids, positions, images), DATA)
    extras = Extras(bias=None if stack.relative_bias is None else stack.relative_bias())
    if images is not None and images.ahead is not None and images.mask is not None:
        extras = extras.replace(sight=Sight(last=positions + images.ahead * images.mask))
    if shifts:
        shift: PositionShift = shifts[0].forked() if (is_lazy := isinstance(shifts[0], LazyFork)) else shifts[0]
        coordinates, shift = shift.place_tokens(positions, mask, images)
        extras, shifts = extras.replace(coordinates=coordinates), shifts if is_lazy else [shift]
    return x, ids if ids.ndim == positions.ndim else None, positions, mask, extras, shifts


@Program
def _with_deeper(x: Array, vectors: Array, is_image: Array) -> Array:
    return x + jnp.where(is_image[..., None], vectors, 0)


def _run_block(
    block: Block, x: Array, positions: Array, mask: Array, cache: Tree, extras: Extras
) -> tuple[Tree, Array]:
    """The cache comes first, since XLA gives donated memory to the first result of its size."""
    return rematerialised(_call_block, (x, cache), (block, positions, mask, extras))[::-1]


def _call_block(given: tuple[Array, Any], rest: tuple[Block, Array, Array, Any], *visit: Visit) -> tuple[Array, Any]:
    (x, cache), (block, positions, mask, extras) = given, rest
    if isinstance(cache, LazyFork):
        x, _ = block(x, positions, mask, cache.forked(), extras, *visit)
    else:
        x, cache = block(x, positions, mask, cache, extras, *visit)
    return shard(mesh_of(block), x, DATA), cache


def _run_visited_block(
    block: Block, x: Array, positions: Array, mask: Array, cache: Tree, extras: Extras, visit: Visit
) -> tuple[Tree, Array, dict[str, Array]]:
    """Not `rematerialised`, whose custom derivative would lose the gradient of an array that an edit closes over."""

    @jax.checkpoint
    def call(given: tuple[Array, Any], rest: Any, visit: Visit) -> tuple[Tree, Array, dict[str, Array]]:
        x, cache = _call_block(given, rest, visit)
        return cache, x, visit.found

    return call((x, cache), (block, positions, mask, extras), visit)


run_block, _block_in_place = Program(_run_block), Program(_run_block, donate=4)
_visited, _visited_in_place = Program(_run_visited_block), Program(_run_visited_block, donate=4)


@Program
def _leave(stack: Stack, x: Array) -> Array:
    return stack.leave(x)
