"""Gives each prompt a random key that does not depend on how prompts are batched."""

import secrets
from collections.abc import Iterable
from typing import Any

import jax

from jaxgen._arguments import whole_number

_LIMIT = 2**63


class Seeds:
    def __init__(self, seed: Any) -> None:
        if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
            raise TypeError("seed must be an int, or one per prompt; got a random key")
        seed = seed.tolist() if hasattr(seed, "tolist") else seed
        self._each: list[int] | None = None
        if isinstance(seed, Iterable) and not isinstance(seed, str):
            self._each = [_checked(one) for one in seed]
        else:
            self._shared = secrets.randbits(32) if seed is None else _checked(seed)

    def require_count(self, prompts: int) -> None:
        if self._each is not None and len(self._each) != prompts:
            raise ValueError(f"seed has {len(self._each)} values for {prompts} prompts: pass one, or one each")

    def require_index(self, index: int) -> None:
        if self._each is not None and index >= len(self._each):
            raise ValueError(f"seed has only {len(self._each)} values: pass one, or one for each prompt")

    def key(self, index: int) -> jax.Array:
        if self._each is not None:
            return jax.random.key(self._each[index])
        return jax.random.fold_in(jax.random.key(self._shared), index)


def _checked(seed: Any) -> int:
    if (seed := whole_number("seed", seed, -_LIMIT)) >= _LIMIT:
        raise ValueError(f"seed must fit in 64 bits, got {seed}")
    return seed
