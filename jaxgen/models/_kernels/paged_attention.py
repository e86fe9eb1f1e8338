"""Attention over a pool of pages. No key is gathered: each page gets its row's query, and the results are merged."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen.models._kernels.segments import Pattern, Segment, grouped, normalized, ungrouped, weigh


def attend_to_pages(
    queries: Float[Array, "batch 1 1 heads size"],
    positions: Int[Array, "batch 1 1"],
    pages: Segment,
    owners: Int[Array, " pages"],
    pattern: Pattern,
) -> Float[Array, "batch 1 1 heads size"]:
    """One softmax for each row over the pages that it owns, for scaled queries. A free page has the owner -1."""
    rows = grouped(queries, pages)
    query, position = (jnp.take(x, owners, axis=0, mode="clip") for x in (rows, positions))
    top, total, mixed = (x.reshape(len(owners), -1, x.shape[-1]) for x in weigh(query, position, [pages], pattern))

    owns, lowest = owners == jnp.arange(len(rows))[:, None], jnp.finfo(jnp.float32).min
    # A page that has met a NaN gives its row the top score of infinity, and adds nothing to the products below, where
    # 0 * NaN would reach every other row.
    top = jnp.where(jnp.isfinite(total), top, jnp.inf)
    row_top = jnp.where(owns[..., None, None], top, lowest).max(axis=1)
    share = jnp.exp(jnp.minimum(top - jnp.take(row_top, owners, axis=0, mode="clip"), 0))

    def by_row(parts: Array) -> Array:
        # A product with 0 and 1 adds in a fixed order, where a scatter would use a GPU's atomics.
        parts = jnp.where(jnp.isfinite(parts := share * parts), parts, 0)
        return jnp.einsum("rp,phd->rhd", owns.astype(jnp.float32), parts, precision=jax.lax.Precision.HIGHEST)

    merged = row_top, jnp.maximum(by_row(total), 1), by_row(mixed)  # Only a row with no page has a total under 1.
    top, total, mixed = (x.reshape(*rows.shape[:-1], -1) for x in merged)
    return ungrouped(jnp.where(jnp.isposinf(top), jnp.nan, normalized(top, total, mixed, pattern)))
