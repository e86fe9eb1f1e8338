"""LoRA factors that differ from row to row, for an engine's requests (Chen et al. 2023)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxgen._core.platforms import by_platform
from jaxgen._core.programs import Program
from jaxgen._protocols.variants import ByRow, Change
from jaxgen.models._layers.basic import Linear
from jaxgen.models._layers.transformer import Transformer

_RANKS_AT_ONCE = 8
"""Ranks are padded to a multiple of this, so that nearby ones share their programs."""


class AdaptedByRow(Linear):
    """A `Linear`, and for each row two factors: `[ranks, inputs]` and `[ranks, outputs]`."""

    def __init__(self, base: Linear, factors: ByRow) -> None:
        self.base, self.groups, self.sizes, self.factors = base, base.groups, base.sizes, nnx.data(factors)

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        y, index = self.base(x), self.factors.index
        if index is None:
            return y + gathered(x, self.factors).reshape(y.shape)
        return y + by_platform(x, self.factors, cpu=row_by_row, default=gathered).reshape(y.shape)

    def per_head(self, x: Array, heads: int, *, backwards: bool = False) -> Array:
        (a, b), y = self.factors.of_rows(), self.base.per_head(x, heads, backwards=backwards)
        tokens, b = x.reshape(len(a), -1, *x.shape[-2:]), b.reshape(*b.shape[:2], heads, -1)
        equation = "rtho,rkho,rki->rthi" if backwards else "rthi,rkho,rki->rtho"
        return y + jnp.einsum(equation, tokens, b, a).reshape(y.shape)


def gathered(x: Float[Array, "*rows inputs"], factors: ByRow) -> Float[Array, "prompts tokens outputs"]:
    a, b = factors.of_rows()
    return x.reshape(len(a), -1, x.shape[-1]) @ a.mT @ b


def row_by_row(x: Float[Array, "*rows inputs"], factors: ByRow) -> Float[Array, "prompts tokens outputs"]:
    """The same. On a CPU, gathering all rows' factors takes several times as long as their products do."""
    assert factors.index is not None
    (a, b), tokens = factors.values, x.reshape(len(factors.index), -1, x.shape[-1])
    return jax.lax.map(lambda row: row[0] @ a[row[1]].T @ b[row[1]], (tokens, factors.index))


def factors_as_change(model: Transformer) -> Change:
    arrays = {}

    def taken_apart(path: Any, node: Any) -> Any:
        if not hasattr(node, "fused"):
            return node
        name = jax.tree_util.keystr(path)
        arrays[name, 0], arrays[name, 1] = _padded_factors(node.without_base())
        return node.base

    base = jax.tree.map_with_path(taken_apart, model, is_leaf=_is_layer)
    base.origin = dataclasses.replace(model.origin, adapts=None, adapts_multimodal=False)
    return Change(base, "LoRA", arrays, _with_factors_by_row, zero_is_nothing=True)


def _with_factors_by_row(model: Transformer, factors: ByRow) -> Transformer:
    def adapted(path: Any, node: Any) -> Any:
        if ((name := jax.tree_util.keystr(path)), 0) not in factors.values:
            return node
        return AdaptedByRow(node, factors.replace(values=(factors.values[name, 0], factors.values[name, 1])))

    return jax.tree.map_with_path(adapted, model, is_leaf=_is_layer)


@Program
def _padded_factors(layer: Any) -> tuple[Array, Array]:
    a, b = layer.fused()
    padding = (0, -len(a) % _RANKS_AT_ONCE), (0, 0)
    return jnp.pad(a, padding), jnp.pad(b.T, padding)


def _is_layer(node: object) -> bool:
    return isinstance(node, Linear)
