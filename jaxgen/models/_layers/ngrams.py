"""Embeddings of the latest few tokens, which Qwen4 finds by hashing and adds to some blocks' inputs."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxgen.models._caches import RecurrentCache
from jaxgen.models._layers.basic import Embedding, Linear, Norm
from jaxgen.models._layers.convolutions import CausalConvolution

LARGEST_HASHED = 2**27
"""Tokens and the sizes of tables must be below this, for the hash to fit in 32 bits."""


@dataclasses.dataclass(frozen=True)
class NgramHash:
    """An n-gram's hash is the XOR of its tokens, each times a multiplier. Each head takes that modulo its own size.

    Attributes:
        multipliers: For the newest token, the one before it, and so on. A product has up to 63 bits.
        sizes: The rows of each head in the table: first those for two tokens, then those for three, and so on.
        separator: The token that ends a text. No n-gram reaches back past it.
    """

    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    separator: int

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    def __call__(self, tokens: Int[Array, "*rows earlier_and_new"]) -> Int[Array, "*rows new heads"]:
        earlier = len(self.multipliers) - 1
        new = tokens.shape[-1] - earlier
        history = [tokens[..., earlier - back :][..., :new] for back in range(earlier + 1)]
        for back in range(2, earlier + 1):
            history[back] = jnp.where(history[back - 1] == self.separator, self.separator, history[back])
        products = list(map(_digits_of_product, history, self.multipliers))
        hashes = [functools.reduce(operator.xor, products[:length]) for length in range(2, earlier + 2)]
        sizes = np.array(self.sizes, np.uint32).reshape(earlier, -1)
        rows = jnp.zeros((*history[0].shape, *sizes.shape), jnp.uint32)
        for digit in jnp.stack(hashes, axis=-1)[::-1]:
            rows = (16 * rows + digit[..., None]) % sizes
        return rows.reshape(*history[0].shape, -1).astype(jnp.int32) + self.offsets.astype(np.int32)


def _digits_of_product(tokens: Int[Array, "*rows"], multiplier: int) -> UInt32[Array, "16 *rows"]:
    """In base 16, the lowest first, since JAX has no 64-bit integers by default."""
    digits, carry = [], jnp.zeros(tokens.shape, jnp.uint32)
    for place in range(16):
        carry += tokens.astype(jnp.uint32) * (multiplier >> 4 * place & 15)
        digits.append(carry & 15)
        carry >>= 4
    return jnp.stack(digits)


class NgramEmbedding(nnx.Module):
    """Gives each residual stream a vector from the table, as far as its key agrees with that stream.

    Args:
        key: From the heads' rows to a key for each stream.
        value: From those to the vector.
        norms: Of the keys, of the streams, and of the convolution's input.
    """

    def __init__(
        self,
        hashed: NgramHash,
        table: Embedding,
        key: Linear,
        value: Linear,
        norms: tuple[Norm, Norm, Norm],
        convolution: CausalConvolution,
    ) -> None:
        self.hashed, self.table, self.key, self.value = hashed, table.as_vocabulary(), key, value
        self.key_norm, self.stream_norm, self.convolution_norm = norms
        self.convolution = convolution

    def init_cache(self, batch: int) -> RecurrentCache:
        """The latest tokens, and the convolution's latest inputs."""
        tokens = jnp.full((batch, 1, len(self.hashed.multipliers) - 1), self.hashed.separator, jnp.int32)
        return RecurrentCache((tokens, jnp.zeros((batch, 1, self.convolution.earlier, self.key_norm.width))))

    def __call__(
        self,
        x: Float[Array, "batch n new width"],
        tokens: Int[Array, "batch n new"],
        mask: Bool[Array, "batch n new"],
        cache: RecurrentCache,
    ) -> tuple[Float[Array, "batch n new width"], RecurrentCache]:
        (earlier, recent), real = cache.state, mask.sum(axis=-1)
        tokens = jnp.concatenate([earlier, tokens], axis=-1)
        rows = self.table(self.hashed(tokens)).reshape(*mask.shape, -1)
        value = self.value(rows)[..., None, :]
        by_stream = *mask.shape, -1, value.shape[-1]
        keys = self.key_norm.in_groups(self.key(rows).reshape(by_stream))
        agreement = (keys * self.stream_norm.in_groups(x.reshape(by_stream))).reshape(by_stream).sum(axis=-1)
        agreement *= value.shape[-1] ** -0.5
        gated = jax.nn.sigmoid(jnp.sign(agreement) * jnp.sqrt(jnp.maximum(abs(agreement), 1e-6)))[..., None] * value
        mixed, recent = self.convolution(self.convolution_norm.in_groups(gated)[:, :, None], recent[:, :, None], real)
        earlier = jnp.take_along_axis(tokens, real[..., None] + jnp.arange(earlier.shape[-1]), axis=-1, mode="clip")
        return gated.reshape(x.shape) + jax.nn.silu(mixed[:, :, 0]), cache.replace(state=(earlier, recent[:, :, 0]))
