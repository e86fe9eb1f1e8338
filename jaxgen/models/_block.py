"""One layer of a transformer."""

from typing import Any

from flax import nnx
from jaxtyping import Array

from jaxgen.models._attention import CrossAttention, SelfAttention
from jaxgen.models._caches import SourceCache
from jaxgen.models._layers import FeedForward, Norm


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

    def init_cache(self, batch: int, slots: int, source: SourceCache | None) -> Any:
        """The cache of the attention layer; with a source, a pair of that and the source's."""
        own = self.attention.init_cache(batch, slots)
        return own if self.cross_attention is None else (own, source)

    def __call__(self, x: Array, positions: Array, mask: Array, cache: Any, bias: Array | None) -> tuple[Array, Any]:
        def before(norm: Any, x: Array) -> Array:
            return norm(x) if self.norm_first else x

        def after(norm: Any, x: Array) -> Array:
            return x if self.norm_first else norm(x)

        own, source = (cache, None) if self.cross_attention is None else cache
        update, own = self.attention(before(self.attention_norm, x), positions, mask, own, bias)
        x = after(self.attention_norm, x + update)
        if self.cross_attention is not None:
            update = self.cross_attention(before(self.cross_attention_norm, x), source)
            x = after(self.cross_attention_norm, x + update)
        update = self.feed_forward(before(self.feed_forward_norm, x))
        return after(self.feed_forward_norm, x + update), own if source is None else (own, source)
