"""Gives each prompt a random key that does not depend on how prompts are batched."""

import dataclasses
import functools
import secrets
from collections.abc import Iterable

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, UInt32

from jaxgen._core.arguments import whole_number
from jaxgen._core.mesh import spans_hosts
from jaxgen._protocols.model import Model

_LIMIT, _WORD = 2**63, 2**32


@dataclasses.dataclass(frozen=True)
class NthSeed:
    """The seed of a prompt that is to draw as the one at this index would, in a call with `seed`."""

    seed: int
    index: int


class Seeds:
    """One seed for all prompts, one for each, or none. With none, all of the model's hosts draw from the first's."""

    def __init__(self, seed: object, model: Model) -> None:
        if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
            raise TypeError("seed must be an int, or one per prompt; got a random key")
        seed, self._first = (seed.seed, seed.index) if isinstance(seed, NthSeed) else (seed, 0)
        seed = seed.tolist() if hasattr(seed, "tolist") else seed
        self._each: list[int] | None = None
        if isinstance(seed, Iterable) and not isinstance(seed, str):
            self._each = [_checked(one) for one in seed]
        else:
            self._shared = _fresh(model) if seed is None else _checked(seed)

    def require_count(self, prompts: int) -> None:
        if self._each is not None and len(self._each) != prompts:
            raise ValueError(f"seed has {len(self._each)} values for {prompts} prompts: pass one, or one each")

    def require_index(self, index: int) -> None:
        if self._each is not None and index >= len(self._each):
            raise ValueError(f"seed has only {len(self._each)} values: pass one, or one for each prompt")

    def key(self, index: int) -> UInt32[np.ndarray, " words"]:
        """The data of a prompt's key. On the host, keys are stacked with no compilation for each number of them."""
        seed = self._shared if self._each is None else self._each[index]
        high = 0 if -_WORD // 2 <= seed < _WORD else (seed // _WORD) % _WORD
        return np.asarray(
            _key_data(np.array([high, seed % _WORD, self._first + index], np.uint32), folds=self._each is None)
        )


@functools.partial(jax.jit, static_argnames="folds")
def _key_data(words: UInt32[Array, "3"], folds: bool) -> UInt32[Array, " words"]:
    """`jax.random.key` drops a seed's upper half unless JAX is in 64-bit mode. This puts it where that mode does."""
    high, low, index = words
    key = jax.random.wrap_key_data(jax.random.key_data(jax.random.key(low)).at[0].add(high))
    return jax.random.key_data(jax.random.fold_in(key, index) if folds else key)


def _fresh(model: Model) -> int:
    seed = secrets.randbits(32)
    return int(multihost_utils.broadcast_one_to_all(np.uint32(seed))) if spans_hosts(model) else seed


def _checked(seed: object) -> int:
    if (seed := whole_number("seed", seed, -_LIMIT)) >= _LIMIT:
        raise ValueError(f"seed must fit in 64 bits, got {seed}")
    return seed
