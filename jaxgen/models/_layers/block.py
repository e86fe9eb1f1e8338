"""One layer of a transformer."""

from typing import Any, TypeAlias

from flax import nnx
from jaxtyping import Array

from jaxgen._core.flat import Part
from jaxgen._core.types import Tree
from jaxgen._protocols.visit import NO_VISIT, SiteShapes, Visit
from jaxgen.models._caches import SourceCache
from jaxgen.models._layers.attention import CrossAttention, IndexedAttention, SelfAttention
from jaxgen.models._layers.basic import FeedForward, Norm, maybe
from jaxgen.models._layers.delta_net import GatedDeltaNet
from jaxgen.models._layers.experts import DenseAndRouted, Experts
from jaxgen.models._layers.extras import Extras
from jaxgen.models._layers.latent_attention import LatentAttention
from jaxgen.models._layers.mamba import Mamba2
from jaxgen.models._layers.shared_keys import SharedKeyAttention

Mixer: TypeAlias = SelfAttention | IndexedAttention | LatentAttention | SharedKeyAttention | GatedDeltaNet | Mamba2
"""The layer that mixes information across positions: attention, or a recurrent layer. It makes its own cache."""


class Block(nnx.Module, Part):
    """Attention, cross-attention if there is a source, and a feed-forward layer, each added to the residual stream.

    Args:
        attention: Its norm, if it has one, and the layer; or `None` for a block without it.
        feed_forward: Likewise.
        cross_attention: Likewise.
        norm_first: Whether those norms apply to each layer's input (pre-norm), or after its residual (post-norm).
        update_norms: Applied to the results of attention and of the feed-forward layer, before they are added.
        parallel: Whether the feed-forward layer reads the block's input, without what attention adds.
        update_scale: Multiplies what each of the two adds.
    """

    def __init__(
        self,
        attention: tuple[Norm | None, Mixer] | None,
        feed_forward: tuple[Norm | None, FeedForward | Experts | DenseAndRouted] | None,
        cross_attention: tuple[Norm, CrossAttention] | None = None,
        *,
        norm_first: bool = True,
        update_norms: tuple[Norm, Norm] | None = None,
        parallel: bool = False,
        update_scale: float = 1.0,
    ) -> None:
        self.attention_norm: Any = attention and attention[0]
        self.attention: Any = attention and attention[1]
        self.feed_forward_norm: Any = feed_forward and feed_forward[0]
        self.feed_forward: Any = feed_forward and feed_forward[1]
        self.cross_attention_norm: Any = cross_attention and cross_attention[0]
        self.cross_attention: Any = cross_attention and cross_attention[1]
        self.attention_update_norm: Norm | None = update_norms[0] if update_norms else None
        self.feed_forward_update_norm: Norm | None = update_norms[1] if update_norms else None
        self.norm_first, self.parallel, self.update_scale = norm_first, parallel, update_scale

    def init_cache(self, batch: int, slots: int, source: SourceCache | None) -> Any:
        """The cache of the attention layer; with a source, a pair of that and the source's."""
        own = None if self.attention is None else self.attention.init_cache(batch, slots)
        return own if self.cross_attention is None else (own, source)

    def site_shapes(self, width: int) -> SiteShapes:
        """What each layer adds to the residual stream, and the sites that it declares inside itself."""
        shapes: dict[str, tuple[int | None, ...]] = {}
        for name in ("attention", "cross_attention", "feed_forward"):
            if (layer := getattr(self, name)) is not None:
                shapes |= {name: (width,), **layer.site_shapes}
        return shapes

    def __call__(
        self, x: Array, positions: Array, mask: Array, cache: Tree, extras: Extras, visit: Visit = NO_VISIT
    ) -> tuple[Array, Tree]:
        def before(norm: Norm | None, x: Array) -> Array:
            return maybe(norm, x) if self.norm_first else x

        def after(norm: Norm | None, x: Array) -> Array:
            return x if self.norm_first else maybe(norm, x)

        def added(norm: Norm | None, update: Array) -> Array:
            return maybe(norm, update) if self.update_scale == 1 else maybe(norm, update) * self.update_scale

        y = x
        own, source = (cache, None) if self.cross_attention is None else cache
        if self.attention is not None:
            update, own = self.attention(before(self.attention_norm, x), positions, mask, own, extras, visit)
            y = after(self.attention_norm, x + visit("attention", added(self.attention_update_norm, update)))
        if self.cross_attention is not None:
            update = self.cross_attention(before(self.cross_attention_norm, y), source, visit)
            y = after(self.cross_attention_norm, y + visit("cross_attention", update))
        if self.feed_forward is not None:
            update = self.feed_forward(before(self.feed_forward_norm, x if self.parallel else y), visit)
            y = after(self.feed_forward_norm, y + visit("feed_forward", added(self.feed_forward_update_norm, update)))
        return y, own if source is None else (own, source)
