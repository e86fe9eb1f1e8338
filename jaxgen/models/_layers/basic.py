"""The layers that hold weights. Activations between them are float32, whatever the weights' dtype."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen._protocols.visit import NO_VISIT, SiteShapes, Visit
from jaxgen.models._formats.quantized import Quantized, as_floats, look_up, project
from jaxgen.models._formats.stored import Stored

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_fast": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def activation_named(name: str) -> Callable[[Array], Array]:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def maybe(layer: Callable[[Array], Array] | None, x: Array) -> Array:
    return x if layer is None else layer(x)


def parameter(stored: Stored | None) -> Any:
    return None if stored is None else nnx.Param(stored)


def _with_stored(param: Any, **changes: Any) -> Any:
    return None if param is None else parameter(dataclasses.replace(param.get_value(), **changes))


class Linear(nnx.Module):
    """A linear layer, or several with the same input fused into one product, such as the queries, keys and values.

    Args:
        parts: Each fused layer's name in the checkpoint, and its number of outputs.
        inputs: The number of inputs.
        bias: Whether the layers have a bias: one flag for all, or one for each.
        groups: As in `Stored`.
        transposed: Whether the checkpoint holds `[inputs, outputs]`.
        interleaved: Whether the checkpoint has all the layers in one tensor, with their groups interleaved already.
        kernel: As in `Stored`.
    """

    def __init__(
        self,
        parts: Sequence[tuple[str, int]],
        inputs: int,
        *,
        bias: bool | Sequence[bool],
        groups: int = 1,
        transposed: bool = False,
        interleaved: bool = False,
        kernel: tuple[int, ...] | None = None,
    ) -> None:
        self.groups, self.sizes = groups, tuple(outputs // groups for _, outputs in parts)
        self.biased = (bias,) * len(parts) if isinstance(bias, bool) else tuple(bias)
        if interleaved:
            parts, groups = [(parts[0][0], groups * sum(self.sizes))], 1
        weights = tuple((f"{name}.weight", outputs) for name, outputs in parts)
        biases = tuple((f"{name}.bias", outputs) for name, outputs in itertools.compress(parts, self.biased))
        self.weight = parameter(Stored(weights, inputs, groups, transposed, is_projection=True, kernel=kernel))
        self.bias = parameter(Stored(biases, None, groups) if biases else None)

    def split_outputs(self, pieces: int) -> Self:
        """In a blueprint: lets a mesh shard the outputs, in whole pieces of `outputs / pieces` rows."""
        self.weight, self.bias = (_with_stored(x, split=(0, pieces)) for x in (self.weight, self.bias))
        return self

    def split_inputs(self) -> Self:
        """In a blueprint: lets a mesh shard the inputs. The devices then add up their partial results."""
        self.weight = _with_stored(self.weight, split=(1, self.weight.get_value().shape[1]))
        return self

    @property
    def dtype(self) -> Any:
        """The weight's float dtype, in which a cache stores this layer's outputs."""
        return self.weight.get_value().dtype

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.weight.get_value(), Quantized)

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        y = project(x, self.weight.get_value())
        return y if self.bias is None else y + self._whole_bias()

    def matrix(self) -> Float[Array, "outputs inputs"]:
        """The weight as floats, for a layer that needs more of it than its product."""
        return as_floats(self.weight.get_value())

    def per_head(self, x: Float[Array, "*rows heads size"], heads: int, *, backwards: bool = False) -> Array:
        """Multiplies each head's vector by that head's rows of the weight or, `backwards`, by their transpose."""
        # Tied to x, or XLA would decode a quantised matrix once for both directions, into memory.
        x, layer = jax.lax.optimization_barrier((x, self)) if self.is_quantized else (x, self)
        matrix = layer.matrix()
        equation = "...ho,hoi->...hi" if backwards else "...hi,hoi->...ho"
        matrices = matrix.reshape(heads, -1, matrix.shape[1])
        return jnp.einsum(equation, x.astype(matrix.dtype), matrices, preferred_element_type=jnp.float32)

    def _whole_bias(self) -> Float[Array, " outputs"]:
        """The fused bias, with zeros for the layers that have none."""
        bias = self.bias.get_value()
        if all(self.biased):
            return bias
        held = iter(jax.lax.split(bias.reshape(self.groups, -1), list(itertools.compress(self.sizes, self.biased)), 1))
        pairs = zip(self.sizes, self.biased, strict=True)
        return jnp.hstack([next(held) if has else jnp.zeros((self.groups, size)) for size, has in pairs]).ravel()

    def parts(self, x: Float[Array, "*rows inputs"]) -> list[Array]:
        """The output of each fused layer."""
        y = self(x)
        grouped = y.reshape(*y.shape[:-1], self.groups, sum(self.sizes))
        return [part.reshape(*y.shape[:-1], -1) for part in jax.lax.split(grouped, self.sizes, axis=y.ndim)]


class Embedding(nnx.Module):
    """A table of vectors, which can also serve as the output projection."""

    def __init__(self, name: str, rows: int, width: int, *, is_precise: bool = False) -> None:
        self.weight = parameter(Stored.tensor(f"{name}.weight", rows, width, is_precise=is_precise))

    def __call__(self, ids: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
        return look_up(self.weight.get_value(), ids)

    def as_vocabulary(self) -> Self:
        """In a blueprint: marks this as a table of tokens, which may be sharded and quantised."""
        self.weight = _with_stored(self.weight, split=(0, self.weight.get_value().shape[0]), is_projection=True)
        return self

    def attend(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        return project(x, self.weight.get_value())


class Classifier(nnx.Module):
    """A classification head, as of a reward or a value model. It is small, and float32 in a model of any dtype.

    Args:
        name: Its module in the checkpoint.
        labels: The name of each output.
        width: That of the hidden states.
        bias: Whether it has one.
    """

    def __init__(self, name: str, labels: tuple[str, ...], width: int, *, bias: bool) -> None:
        self.name, self.labels = name, labels
        self.weight = parameter(Stored.tensor(f"{name}.weight", len(labels), width, is_precise=True))
        self.bias = parameter(Stored.tensor(f"{name}.bias", len(labels), is_precise=True) if bias else None)

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows labels"]:
        y = project(x, self.weight.get_value())
        return y if self.bias is None else y + self.bias.get_value()

    def blueprint(self) -> "Classifier":
        return Classifier(self.name, self.labels, self.weight.get_value().shape[1], bias=self.bias is not None)


class Norm(nnx.Module):
    """Layer normalisation or, with `rms`, its variant with no mean and no bias. `from_one` scales by `1 + weight`."""

    def __init__(
        self, name: str, width: int, epsilon: float, *, rms: bool = False, affine: bool = True, from_one: bool = False
    ) -> None:
        self.weight = parameter(Stored.tensor(f"{name}.weight", width) if affine else None)
        self.bias = parameter(Stored.tensor(f"{name}.bias", width) if affine and not rms else None)
        self.width, self.epsilon, self.rms, self.from_one = width, epsilon, rms, from_one

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        return self._affine(self._normalized(x))

    def in_groups(self, x: Float[Array, "*rows groups size"]) -> Float[Array, "*rows width"]:
        """Normalises each group by itself, and joins them."""
        return self._affine(self._normalized(x).reshape(*x.shape[:-2], -1))

    def _normalized(self, x: Array) -> Array:
        if not self.rms:
            x = x - x.mean(axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)

    def _affine(self, x: Array) -> Array:
        if self.weight is not None:
            scale = self.weight.get_value().astype(jnp.float32)
            x = x * (1 + scale if self.from_one else scale)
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
        outputs: int | None = None,
    ) -> None:
        groups = math.gcd(inner, 16) if len(up) > 1 else 1
        self.up = Linear([(name, inner) for name in up], width, bias=bias, groups=groups, transposed=transposed)
        self.down = Linear([(down, outputs or width)], inner, bias=bias, transposed=transposed)
        self.activation = activation_named(activation)
        self.up.split_outputs(groups if len(up) > 1 else inner)
        self.down.split_inputs()

    @property
    def site_shapes(self) -> SiteShapes:
        return {"neurons": (self.up.groups * self.up.sizes[0],)}

    def __call__(self, x: Float[Array, "*rows width"], visit: Visit = NO_VISIT) -> Float[Array, "*rows width"]:
        return self.down(visit("neurons", self.neurons(x)))

    def neurons(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows inner"]:
        gate, *up = self.up.parts(x)
        # The `where` keeps the activation out of the CPU's matrix kernel, which takes each constant as a whole array.
        # Without it, `test_scoring_long_rows_holds_no_array_for_each_layer` fails.
        activated = jnp.where(jnp.isneginf(gate), 0.0, self.activation(gate))
        return functools.reduce(jnp.multiply, up, activated)


class ClampedFeedForward(FeedForward):
    """A gated layer whose gates and values alternate in one projection, and are clamped to `limit`.

    A neuron is `gate * sigmoid(sharpness * gate) * (value + 1)`. The checkpoint holds `[inputs, outputs]`.
    """

    def __init__(self, up: str, down: str, width: int, inner: int, *, limit: float, sharpness: float) -> None:
        self.up = Linear([(up, 2 * inner)], width, bias=True, transposed=True).split_outputs(inner)
        self.down = Linear([(down, width)], inner, bias=True, transposed=True).split_inputs()
        self.limit, self.sharpness = limit, sharpness

    def neurons(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows inner"]:
        pairs = jnp.minimum(self.up(x), self.limit).reshape(*x.shape[:-1], -1, 2)
        gate, value = pairs[..., 0], jnp.maximum(pairs[..., 1], -self.limit)
        return gate * jax.nn.sigmoid(self.sharpness * gate) * (value + 1)
