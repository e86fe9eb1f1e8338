"""The layers that hold weights. Activations between them are float32, whatever the weights' dtype."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen.models._matmul import look_up, project
from jaxgen.models._stored import Stored

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_fast": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def parameter(stored: Stored | None) -> Any:
    return None if stored is None else nnx.Param(stored)


def _restated(param: Any, **changes: Any) -> Any:
    return None if param is None else parameter(dataclasses.replace(param.get_value(), **changes))


class Linear(nnx.Module):
    """An affine map, or several of one input fused into one product.

    Args:
        parts: The name and the number of outputs of each map.
        inputs: The number of inputs.
        bias: Whether there is one.
        groups: As in `Stored`.
        transposed: Whether the checkpoint holds `[inputs, outputs]`.
    """

    def __init__(
        self, parts: Sequence[tuple[str, int]], inputs: int, *, bias: bool, groups: int = 1, transposed: bool = False
    ) -> None:
        weights = tuple((f"{name}.weight", outputs) for name, outputs in parts)
        self.weight = parameter(Stored(weights, inputs, groups, transposed, is_projection=True))
        self.bias = parameter(Stored(tuple((f"{name}.bias", n) for name, n in parts), None, groups) if bias else None)
        self.sizes = tuple(outputs // groups for _, outputs in parts)

    def split_outputs(self, pieces: int) -> Self:
        """In a blueprint: lets a mesh split the outputs, between so many equal pieces."""
        self.weight, self.bias = (_restated(x, split=(0, pieces)) for x in (self.weight, self.bias))
        return self

    def split_inputs(self) -> Self:
        """In a blueprint: lets a mesh split the inputs, so that devices sum their parts of the result."""
        self.weight = _restated(self.weight, split=(1, self.weight.get_value().shape[1]))
        return self

    @property
    def dtype(self) -> Any:
        """The dtype in which what this layer computes is worth keeping."""
        return self.weight.get_value().dtype

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        y = project(x, self.weight.get_value())
        return y if self.bias is None else y + self.bias.get_value()

    def parts(self, x: Float[Array, "*rows inputs"]) -> list[Array]:
        """The output of each fused map."""
        y = self(x)
        grouped = y.reshape(*y.shape[:-1], y.shape[-1] // sum(self.sizes), sum(self.sizes))
        return [part.reshape(*y.shape[:-1], -1) for part in jax.lax.split(grouped, self.sizes, axis=y.ndim)]


class Embedding(nnx.Module):
    """A table of vectors, which can also serve as the output projection."""

    def __init__(self, name: str, rows: int, width: int) -> None:
        self.weight = parameter(Stored.tensor(f"{name}.weight", rows, width))

    def __call__(self, ids: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
        return look_up(self.weight.get_value(), ids)

    def as_vocabulary(self) -> Self:
        """In a blueprint: marks the table as one of tokens, which a mesh may split and which is worth quantising."""
        self.weight = _restated(self.weight, split=(0, self.weight.get_value().shape[0]), is_projection=True)
        return self

    def attend(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        return project(x, self.weight.get_value())


class Norm(nnx.Module):
    """Layer normalisation or, with `rms`, its variant with no mean and no bias."""

    def __init__(self, name: str, width: int, epsilon: float, *, rms: bool = False, affine: bool = True) -> None:
        self.weight = parameter(Stored.tensor(f"{name}.weight", width) if affine else None)
        self.bias = parameter(Stored.tensor(f"{name}.bias", width) if affine and not rms else None)
        self.epsilon, self.rms = epsilon, rms

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        if not self.rms:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        x = x if self.weight is None else x * self.weight.get_value()
        return x if self.bias is None else x + self.bias.get_value()


class FeedForward(nnx.Module):
    """`down(activation(up(x)))` or, given two names for `up`, `down(activation(gate(x)) * up(x))`."""

    def __init__(
        self,
        up: Sequence[str],
        down: str,
        width: int,
        inner: int,
        activation: str,
        *,
        bias: bool,
        transposed: bool = False,
    ) -> None:
        if activation not in _ACTIVATIONS:
            raise ValueError(f"the activation {activation!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
        groups = math.gcd(inner, 16) if len(up) > 1 else 1
        self.up = Linear([(name, inner) for name in up], width, bias=bias, groups=groups, transposed=transposed)
        self.down = Linear([(down, width)], inner, bias=bias, transposed=transposed)
        self.activation = activation
        self.up.split_outputs(groups if len(up) > 1 else inner)
        self.down.split_inputs()

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        gate, *up = self.up.parts(x)
        # The `where` keeps the activation out of the CPU's matrix kernel, which takes each constant as a whole array.
        activated = jnp.where(jnp.isneginf(gate), 0.0, _ACTIVATIONS[self.activation](gate))
        return self.down(functools.reduce(jnp.multiply, up, activated))
