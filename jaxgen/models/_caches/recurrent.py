"""The cache of a recurrent layer."""

from jaxtyping import Array, PyTree

from jaxgen._protocols.cache import Cache


class RecurrentCache(Cache):
    """A state of a fixed size, which each hypothesis owns. It cannot go back, so it takes no draft and no `truncate`.

    Attributes:
        state: Any pytree of arrays shaped `[batch, n, ...]`; `n` is 1 in an empty cache. A layer returns
            `cache.replace(state=...)`, and must leave the state as it is where its tokens are masked.
    """

    state: PyTree[Array]
