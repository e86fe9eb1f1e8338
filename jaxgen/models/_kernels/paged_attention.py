"""Attention over a pool of pages. No key is gathered: each page gets its row's query, and the results are merged."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen.models._kernels.segments import Pattern, Segment, grouped, mix, normalized, scores_of, ungrouped


def attend_to_pages(
    queries: Float[Array, "batch 1 1 heads size"],
    positions: Int[Array, "batch 1 1"],
    pages: Segment,
    owners: Int[Array, " pages"],
    pattern: Pattern,
) -> Float[Array, "batch 1 1 heads size"]:
    """One softmax for each row over the pages that it owns, for scaled queries. A free page has the owner -1."""
    rows = grouped(queries, pages)
    owns = owners == jnp.arange(len(rows))[:, None]

    def by_page(of_rows: Array) -> Array:
        return jnp.take(of_rows, owners, axis=0, mode="clip")

    def by_row(of_pages: Array, elsewhere: float) -> Float[Array, "batch pages heads"]:
        return jnp.where(owns[..., None], of_pages.reshape(len(owners), -1), elsewhere)

    scores = scores_of(by_page(rows), by_page(positions), pages, pattern)
    top = by_row(scores.max(axis=-1), float(jnp.finfo(jnp.float32).min)).max(axis=1).reshape(*rows.shape[:-1], 1)
    weights = jnp.exp(scores - by_page(top))
    total = by_row(weights.sum(axis=-1), 0).sum(axis=1).reshape(top.shape)
    # A NaN stays in its row's total. It must not enter the product below, where 0 * NaN would reach every other row.
    parts = mix(jnp.where(weights <= 1, weights, 0), pages, pattern)
    # A product with 0 and 1 adds in a fixed order, where a scatter would use a GPU's atomics.
    mixed = jnp.einsum("rp,p...->r...", owns.astype(jnp.float32), parts, precision=jax.lax.Precision.HIGHEST)
    return ungrouped(normalized(top, jnp.where(total == 0, 1, total), mixed, pattern))  # A row may have no page.
