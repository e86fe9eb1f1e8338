"""A projection with low-rank factors beside its weight (LoRA; Hu et al. 2021)."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from jaxgen._protocols.variants import Change
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Linear
from jaxgen.models._lora.by_row import factors_as_change


class Factors(nnx.Module):
    """`alpha / rank * b @ a`, which is added to the weight of one of the checkpoint's modules."""

    def __init__(self, a: Float[Array, "rank inputs"], b: Float[Array, "outputs rank"], alpha: float) -> None:
        self.a, self.b, self.alpha = nnx.LoRAParam(a), nnx.LoRAParam(b), alpha

    @property
    def rank(self) -> int:
        return self.a.get_value().shape[0]


class Adapted(Linear):
    """A `Linear`, and factors for some of the modules that it fuses. Each has its own, as it would in PEFT.

    Args:
        base: The layer.
        stored: Where its weight is in the checkpoint.
        factors: The factors, by their module's name in the checkpoint.
    """

    def __init__(self, base: Linear, stored: Stored, factors: Mapping[str, Factors]) -> None:
        self.base, self.groups, self.sizes = base, base.groups, base.sizes
        # Only the last word of a name is kept, so that the blocks have one pytree structure and share their programs.
        self.factors = nnx.Dict({last_word(name): _beside(base, pair) for name, pair in factors.items()})
        self.stored_parts = tuple((last_word(name), rows) for name, rows in stored.parts)
        self.stored_groups = stored.groups

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        a, b = self.fused()
        return self.base(x) + x @ a.T @ b.T

    @property
    def is_quantized(self) -> bool:
        return self.base.is_quantized

    def matrix(self) -> Float[Array, "outputs inputs"]:
        a, b = self.fused()
        return self.base.matrix() + jnp.matmul(b, a, precision="highest")

    @staticmethod
    def all_as_change(model: Any) -> Change:
        """`Model.as_change`, for a model that has such layers."""
        return factors_as_change(model)

    def merged(self) -> Linear:
        """The base layer, with the factors' product in its weight."""
        layer = nnx.clone(self.base)
        layer.weight = nnx.Param(self.matrix().astype(self.dtype))
        return layer

    def without_base(self) -> "Adapted":
        factors = copy.copy(self)
        vars(factors)["base"] = None
        return factors

    def fused(self) -> tuple[Float[Array, "ranks inputs"], Float[Array, "outputs ranks"]]:
        """One pair of factors for the whole weight. `b` is block-sparse: each module's ranks reach only its outputs."""
        columns = []
        for module, pair in self.factors.items():
            b, start, parts = pair.b.get_value() * (pair.alpha / pair.rank), 0, []
            for name, rows in self.stored_parts:
                part = b[start : start + rows] if name == module else jnp.zeros((rows, pair.rank), b.dtype)
                start += rows * (name == module)
                parts.append(part.reshape(self.stored_groups, -1, pair.rank))
            columns.append(jnp.concatenate(parts, axis=1).reshape(-1, pair.rank))
        return jnp.vstack([pair.a.get_value() for pair in self.factors.values()]), jnp.hstack(columns)


def last_word(name: str) -> str:
    """`q_proj`, for `model.layers.0.self_attn.q_proj` or for its weight."""
    return name.removesuffix(".weight").rpartition(".")[2]


def _beside(layer: Linear, factors: Factors) -> Factors:
    """Puts the factors on the layer's device, or replicates them on its mesh."""
    if isinstance(weight := jax.tree.leaves(layer)[0], jax.core.Tracer) or not getattr(weight, "committed", False):
        return jax.device_put(factors)
    where = weight.sharding
    return jax.device_put(factors, NamedSharding(where.mesh, jax.P()) if isinstance(where, NamedSharding) else where)
