"""Convolutions along time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Linear, parameter


class CausalConvolution(nnx.Module):
    """A causal depthwise convolution. `parts` and `groups` are those of the `Linear` whose output it takes."""

    def __init__(
        self, parts: Sequence[tuple[str, int]], kernel: int, groups: int, *, bias: bool = False, dilation: int = 1
    ) -> None:
        weights = tuple((f"{name}.weight", channels) for name, channels in parts)
        self.weight = parameter(Stored(weights, kernel, groups, split=(0, groups), kernel=(kernel,)))
        biases = tuple((f"{name}.bias", channels) for name, channels in parts)
        self.bias = parameter(Stored(biases, None, groups, split=(0, groups)) if bias else None)
        self.kernel, self.dilation = kernel, dilation

    @property
    def earlier(self) -> int:
        """How many earlier inputs an output depends on."""
        return (self.kernel - 1) * self.dilation

    def __call__(
        self,
        x: Float[Array, "batch n groups new channels"],
        recent: Float[Array, "batch n groups earlier channels"],
        real: Int[Array, "batch n"],
    ) -> tuple[Float[Array, "batch n groups new channels"], Float[Array, "batch n groups earlier channels"]]:
        """The output, and the last `earlier` inputs as the next `recent`. After `real` tokens, `x` is padding."""
        groups, new, channels = x.shape[2:]
        taps = self.weight.get_value().astype(jnp.float32).reshape(groups, 1, channels, self.kernel)
        joined = jnp.concatenate([recent, x], axis=3)
        bias = jnp.zeros(()) if self.bias is None else self.bias.get_value().reshape(groups, 1, channels)
        starts = range(0, self.earlier + 1, self.dilation)
        y = sum((joined[..., at : at + new, :] * taps[..., tap] for tap, at in enumerate(starts)), bias)
        latest = real[..., None, None, None] + jnp.arange(self.earlier)[:, None]
        return y, jnp.take_along_axis(joined, latest, axis=3, mode="clip")


class SpectrogramEmbedding(nnx.Module):
    """Two convolutions of three frames, each with a GELU, which give one vector for every two frames."""

    def __init__(self, names: tuple[str, str], bands: int, width: int, positions: int) -> None:
        self.first = Linear([(names[0], width)], 3 * bands, bias=True, kernel=(3,))
        self.second = Linear([(names[1], width)], 3 * width, bias=True, kernel=(3,))
        self.bands, self.positions = bands, positions

    def check(self, source: object) -> None:
        shape, dtype = getattr(source, "shape", ()), getattr(source, "dtype", None)
        if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"source must be an array of floats, the input_features; got {dtype or type(source).__name__}"
            )
        if shape[1:] != (self.bands, 2 * self.positions):
            raise ValueError(
                f"source has shape {shape}, and this model reads [batch, {self.bands} bands, {2 * self.positions} "
                "frames]: pad a shorter sound, and split a longer one"
            )

    def __call__(self, spectrogram: Float[Array, "*rows bands frames"]) -> Float[Array, "*rows positions width"]:
        x = spectrogram.astype(jnp.float32).mT
        for linear, stride in ((self.first, 1), (self.second, 2)):
            # Written as a `Linear` over each frame and its neighbours, which gives it half precision and int8.
            frames, padded = x.shape[-2], jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(1, 1), (0, 0)])
            patches = jnp.stack([padded[..., tap : tap + frames : stride, :] for tap in range(3)], axis=-1)
            x = jax.nn.gelu(linear(patches.reshape(*patches.shape[:-2], -1)), approximate=False)
        return x
