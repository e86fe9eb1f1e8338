"""What the loop asks of a model's cache."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxgen._core.pytree import PyTree, place_rows, take_hypotheses
from jaxgen._core.types import Tree


class Cache(PyTree):
    """What a model remembers between calls. A subclass is a frozen dataclass and a pytree.

    Every array has the prompts on its first axis. The methods here suit arrays shaped `[batch, n, ...]`, such as a
    recurrent state, and hand the work on to any cache among the fields, also in tuples, lists and dicts. So a subclass
    that holds only those needs nothing but its fields.

    Example:
        ```python
        class Hybrid(decode.Cache):
            attention: models.FullCache
            state: jax.Array  # [batch, n, width]
        ```
    """

    def fork(self, width: int, slots: int, reorders: bool) -> "Cache":
        """Turns the cache of the prompts (`n` = 1) into that of `width` hypotheses per prompt.

        Args:
            width: The number of hypotheses per prompt.
            slots: How many more tokens each one may be fed.
            reorders: Whether `follow` will be called.
        """
        return _each(lambda part: part.fork(width, slots, reorders), lambda x: jnp.repeat(x, width, axis=1), self)

    def follow(self, parents: Int[Array, "batch n"]) -> Self:
        """Gives each hypothesis the memory of its parent, a hypothesis of the same prompt."""
        return _each(lambda part: part.follow(parents), lambda x: take_hypotheses(x, parents), self)

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        """Forgets all but the first `lengths` tokens of each prompt's hypotheses, for a draft or `Prefix.truncate`."""

        def refuse(array: Array) -> Array:
            raise TypeError(
                f"a draft or truncate needs a cache that can drop its last tokens, and {type(self).__name__} has no "
                "rewind"
            )

        return _each(lambda part: part.rewind(lengths), refuse, self)

    def take(self, rows: Int[Array, " rows"]) -> Self:
        """Picks or repeats prompts."""
        return _each(lambda part: part.take(rows), lambda x: jnp.take(x, rows, axis=0, mode="clip"), self)

    def place(self, row: Int[Array, ""] | int, other: Self) -> Self:
        """Overwrites the rows from `row` on with `other`, whose slots may be fewer."""
        return _each(lambda part, new: part.place(row, new), lambda x, new: place_rows(x, row, new), self, other)

    def expect(self, lengths: Int[Array, " batch"]) -> Self:
        """Is told how long each prompt is before any of it is fed, for a model whose positions depend on that."""
        return _each(lambda part: part.expect(lengths), lambda x: x, self)

    def share_prefix(self, roomy: Self, slots: int) -> Self:
        """Makes this cache of one row the start of every row of `roomy`, an empty cache with `slots` more slots."""

        def repeated(part: Tree, empty: Tree) -> Any:
            return jax.tree.map(lambda x: jnp.repeat(x, len(jax.tree.leaves(empty)[0]), axis=0), part)

        if not any(isinstance(part, Cache) for part in _parts(self)):
            return roomy.place(0, repeated(self, roomy))
        return _each(
            lambda part, empty: part.share_prefix(empty, slots),
            lambda x, empty: place_rows(empty, 0, repeated(x, empty)),
            self,
            roomy,
        )

    def with_rewind_room(self, tokens: int) -> Self:
        """Has a cache that forgets old tokens keep enough of them to `rewind` by so many."""
        return _each(lambda part: part.with_rewind_room(tokens), lambda x: x, self)

    def rewind_limit(self) -> Int[Array, " #batch"]:
        """The least length that `rewind` can go back to."""
        limits = [part.rewind_limit() for part in _parts(self) if isinstance(part, Cache)]
        return jnp.stack(jnp.broadcast_arrays(jnp.zeros(1, jnp.int32), *limits)).max(axis=0)


def _parts(cache: Cache) -> list[Any]:
    """The arrays and the caches among the fields."""
    return jax.tree.leaves(cache, is_leaf=lambda part: isinstance(part, Cache) and part is not cache)


def _each(of_cache: Callable[..., Any], of_array: Callable[..., Any], cache: Cache, *others: object) -> Any:
    return jax.tree.map(
        lambda part, *rest: (of_cache if isinstance(part, Cache) else of_array)(part, *rest),
        cache,
        *others,
        is_leaf=lambda part: isinstance(part, Cache) and part is not cache,
    )
