"""The cache of a cross-attention layer."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxgen._protocols.cache import Cache
from jaxgen._protocols.visit import NO_VISIT, Visit
from jaxgen.models._kernels.attention import attend
from jaxgen.models._kernels.segments import Pattern, Segment, Sight, weights_by_position


class SourceCache(Cache):
    """The keys and values of an encoded source. They never change, and all of a prompt's hypotheses share them."""

    _segment: Segment

    is_constant: ClassVar[bool] = True

    @classmethod
    def of(
        cls,
        keys: Float[Array, "batch length heads size"],
        values: Float[Array, "batch length heads size"],
        mask: Bool[Array, "batch length"] | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Keeps the keys and values of the positions that `mask` marks, by default all, in their dtype or this one."""
        real = jnp.ones(keys.shape[:2], bool) if mask is None else mask
        keys, values = (
            jnp.where(real[..., None, None], x, 0).swapaxes(1, 2)[:, :, None].astype(dtype or x.dtype)
            for x in (keys, values)
        )
        return cls(Segment(keys, values, jnp.broadcast_to(jnp.arange(real.shape[1]), real.shape), real[:, None]))

    def attend(
        self,
        queries: Float[Array, "batch n new heads size"],
        positions: Int[Array, "#batch #n new"] | None = None,
        *,
        scale: float | None = None,
        bias: Float[Array, "offsets heads"] | None = None,
        soft_cap: float | None = None,
        visit: Visit = NO_VISIT,
        site: str = "cross_pattern",
        sight: Sight | None = None,
    ) -> Float[Array, "batch n new heads size"]:
        """Attention over the whole source. The options are those of `FullCache.attend`; a bias needs `positions`.

        `visit` is offered the attention weights under the name `site`.
        """
        if positions is None:
            if bias is not None:
                raise ValueError("a bias depends on where the queries are: pass their positions")
            positions = jnp.zeros((1, 1, queries.shape[2]), jnp.int32)
        queries = queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
        pattern = Pattern(False, None, bias, soft_cap, sight=sight)
        if wanted := visit.keys_wanted(site):
            visit(site, weights_by_position(queries, positions, [self._segment], pattern, wanted))
        return attend(queries, positions, [self._segment], pattern).astype(queries.dtype)

    def fork(self, width: int, slots: int, reorders: bool) -> Self:
        return self

    def follow(self, parents: Int[Array, "batch n"]) -> Self:
        return self

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        return self
