"""Ancestral sampling."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen._core.arguments import at_least_one
from jaxgen._core.logits import logprob_of
from jaxgen._core.pytree import static
from jaxgen._core.types import Tree
from jaxgen.strategies._base import Strategy
from jaxgen.strategies._frontier import Frontier
from jaxgen.strategies._hypotheses import Hypotheses


class Sample(Strategy):
    """Draws each token from the transformed distribution.

    Attributes:
        num_return_sequences: Independent samples per prompt. They share one pass over the prompt and its cache.

    Example:
        ```python
        out = decode.generate(model, [[464]], max_new_tokens=8, strategy=decode.Sample(4), key=jax.random.key(0))
        ```
    """

    num_return_sequences: int = static(default=1, convert=at_least_one)

    reorders: ClassVar[bool] = False
    takes_padding = True

    @property
    def width(self) -> int:
        return self.num_return_sequences

    @property
    def samples(self) -> bool:
        return True

    def step(self, state: Tree, frontier: Frontier) -> tuple[Tree, Hypotheses]:
        tokens = jax.vmap(jax.vmap(draw))(frontier.keys, frontier.logits)
        return state, frontier.extend(tokens, logprob_of(frontier.logits, tokens))


def draw(key: Array, logits: Float[Array, " vocab"]) -> Int[Array, ""]:
    """Draws a block of the vocabulary and then a token in it, which takes about 2 sqrt(V) random numbers.

    `jax.random.categorical` takes V: 20 ms against 1 ms for 16 x 50257 on a CPU.
    """
    size = 1 << math.ceil(math.log2(len(logits)) / 2)
    blocks = jnp.pad(logits, (0, -len(logits) % size), constant_values=-jnp.inf).reshape(-1, size)
    noise = jax.random.gumbel(key, (len(blocks) + size,), jnp.float32)
    masses = jnp.exp(blocks - jnp.maximum(logits.max(), jnp.finfo(logits.dtype).min)).sum(axis=-1)
    block = jnp.argmax(jnp.log(masses) + noise[size:])
    return block * size + jnp.argmax(blocks[block] - blocks[block].max() + noise[:size])
