"""What the loop asks of a model's cache."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxgen._core.pytree import PyTree, place_rows, take_hypotheses
from jaxgen._core.types import Tree


class PageTable(PyTree):
    """Where each row of an engine's pass has its keys and values.

    Position p of a row is in slot `p % size` of the page `pages[row, p // size]`. On a mesh, each shard of `"data"` has
    its own rows, pages and tiles, and numbers them from 0.

    Attributes:
        pages: Each row's pages in turn. Entries past its last token are valid indices, and mean nothing.
        targets: The page that each new token is written to; -1 if it is padding, or is in its page already. All are
            written before any is read, since one row may hold the tokens that come before another row's.
        tiles: Rows whose first pages are the same, so that those need be read only once; -1 where there is no row.
        shared: How many first pages a row has in common with its tile; 0 if it is in none.
    """

    pages: Int[Array, "rows width"]
    targets: Int[Array, "rows new"] | None = None
    tiles: Int[Array, "tiles members"] | None = None
    shared: Int[Array, " rows"] | None = None


class Cache(PyTree):
    """What a model remembers between calls. A subclass is a frozen dataclass and a pytree.

    Every array has the prompts on its first axis. The methods here suit arrays shaped `[batch, n, ...]`, such as a
    recurrent state, and hand the work on to any cache among the fields, also in tuples, lists and dicts. So a subclass
    that holds only those needs nothing but its fields.

    Attributes:
        is_pageable: Whether the class defines `to_pages`.
        is_constant: Whether no pass changes it, as with an encoder's keys. Beams then never need to exchange it.

    Example:
        ```python
        class Hybrid(decode.Cache):
            attention: models.FullCache
            state: jax.Array  # [batch, n, width]
        ```
    """

    is_pageable: ClassVar[bool] = False
    is_constant: ClassVar[bool] = False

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
        """Gets the length of each prompt before the prefill, for a model whose position encoding depends on it."""
        return _each(lambda part: part.expect(lengths), lambda x: x, self)

    def share_prefix(self, empty: Self, slots: int) -> Self:
        """Makes this cache of one row the start of every row of `empty`, a new cache with `slots` more slots.

        By default each row gets a copy. A cache that overrides this can hold the start once.
        """

        def repeated(part: Tree, like: Tree) -> Any:
            return jax.tree.map(lambda x: jnp.repeat(x, len(jax.tree.leaves(like)[0]), axis=0), part)

        if not any(isinstance(part, Cache) for part in _parts(self)):
            return empty.place(0, repeated(self, empty))
        return _each(
            lambda part, like: part.share_prefix(like, slots),
            lambda x, like: place_rows(like, 0, repeated(x, like)),
            self,
            empty,
        )

    def with_rewind_room(self, tokens: int) -> Self:
        """Makes a cache that forgets old tokens keep enough of them to `rewind` by so many. Others stay as they are."""
        return _each(lambda part: part.with_rewind_room(tokens), lambda x: x, self)

    def rewind_limit(self) -> Int[Array, " #batch"]:
        """The shortest length above 0 that `rewind` can go back to; 0 for a cache that forgets nothing."""
        limits = [part.rewind_limit() for part in _parts(self) if isinstance(part, Cache)]
        return jnp.stack(jnp.broadcast_arrays(jnp.zeros(1, jnp.int32), *limits)).max(axis=0)

    def with_more_slots(self, slots: int) -> Self:
        """Gives each hypothesis room for so many more tokens. It is called only if `Model.resizable_cache` is set.

        By default, arrays are taken to have a fixed size, as a recurrent state has.
        """
        return _each(lambda part: part.with_more_slots(slots), lambda x: x, self)

    def to_pages(self, size: int) -> Any:
        """If `is_pageable`: the slots of each row in turn, cut into pages of `size`, for the engine.

        The result is a cache with a page on each index of every array's first axis, which the engine copies and pads
        with zeros. It has two more methods. `with_table(table)` returns the cache that the model uses for a pass with
        that `PageTable`, and `with_table(None)` the pages alone. `to_row(length)` joins the pages into one row again.
        """
        raise NotImplementedError(f"{type(self).__name__} sets is_pageable, so it must define to_pages")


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


def widened(cache: Cache, *others: Cache) -> Cache:
    """`cache`, with as many slots as any of the others has, so that their rows can be placed in it."""

    def room(leaf: Array, *alike: Array) -> Array:
        shape = (len(leaf), *map(max, zip(*(x.shape[1:] for x in (leaf, *alike)), strict=True)))
        return leaf if shape == leaf.shape else jnp.zeros(shape, leaf.dtype)

    larger = jax.tree.map(room, cache, *others)
    is_same = all(a is b for a, b in zip(jax.tree.leaves(larger), jax.tree.leaves(cache), strict=True))
    return cache if is_same else larger.place(0, cache)
