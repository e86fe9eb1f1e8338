"""`Prefix`: prefilled tokens, with the cache that holds them."""

import dataclasses
import math
import zlib
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from numpy.typing import ArrayLike

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.flat import flattened
from jaxgen._core.memory import size_of
from jaxgen._core.programs import Program
from jaxgen._core.pytree import PyTree, first, static
from jaxgen._protocols.cache import Cache, widened
from jaxgen._protocols.model import Model
from jaxgen.decode._request.footprint import empty_cache_shapes
from jaxgen.strategies._prompts import VECTOR, Prompts


@dataclasses.dataclass(frozen=True)
class Maker:
    """The shapes and dtypes of the model that made a prefix. They catch a prefix that is used with another model."""

    vocab_size: int
    weights: int
    dtypes: str
    shapes: int = dataclasses.field(repr=False)  # A checksum.
    cache_dtype: str | None
    image_token_id: int | None

    @classmethod
    def of(cls, model: Model) -> Self:
        arrays = [leaf for leaf in flattened(model.cache_owner).leaves if getattr(leaf, "shape", ())]
        held = {array.dtype for array in arrays}
        dtypes = sorted({str(jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)) for dtype in held})
        shapes = [tuple(array.shape) for array in arrays]
        weights, checksum = sum(map(math.prod, shapes)), zlib.crc32(b"%a" % shapes)
        return cls(model.vocab_size, weights, " and ".join(dtypes), checksum, model.cache_dtype, model.image_token_id)

    def __str__(self) -> str:
        cache = f", a cache in {self.cache_dtype}" if self.cache_dtype else ""
        return (
            f"{self.weights:,} weights of dtype {self.dtypes or 'none'}{cache} and a vocabulary of {self.vocab_size:,}"
        )


class Prefix(PyTree):
    """The start of some prompts, prefilled once so that later calls need not feed it again.

    `decode.prefill` and `return_prefix=True` make one, and `prefix=` goes on from it. It is an immutable pytree, so
    using it leaves it usable. It belongs to the weights that made it: other weights of the same shapes are not noticed,
    and give wrong results.

    Attributes:
        tokens: Each row's tokens, from index 0 with no gap; then 0. An embedding is -1.
        lengths: How many of them are real, embeddings included.
    """

    tokens: Int[Array, "rows slots"]
    lengths: Int[Array, " rows"]
    # The tokens that the cache holds. As a rule that leaves out the last, which the next call feeds for its logits.
    _fed: Int[Array, " rows"]
    _valid: Bool[Array, " rows"]  # False for input that would have raised, had its values been known on the host.
    _cache: Cache  # It has as many slots as `tokens`.
    _maker: Maker = static()
    _capacity: int | None = static()
    _most_unfed: int = static(default=1)
    _has_vectors: bool = static(default=False)  # Whether it holds embeddings or images, which its tokens do not give.

    def __repr__(self) -> str:
        if not hasattr(self.tokens, "shape"):  # JAX may put any objects in a pytree's place.
            return "<Prefix>"
        (rows, slots), size = self.tokens.shape, size_of(self._cache) / 1e6
        is_known = isinstance(self.lengths, jax.Array | np.ndarray) and not is_traced(self.lengths)
        lengths = f" of {np.array2string(np.asarray(self.lengths), threshold=8)} tokens" if is_known else ""
        return f"<Prefix: {rows} row{'s' * (rows != 1)}{lengths}, in {slots:,} slots and {size:,.1f} MB>"

    @classmethod
    def _of(cls, model: Model, prompts: Prompts, fed: Array, cache: Cache, capacity: int | None) -> Self:
        fields = prompts.tokens, prompts.lengths, fed, prompts.valid, cache, Maker.of(model), capacity
        return cls(*fields, _has_vectors=prompts.has_vectors)

    @classmethod
    def join(cls, prefixes: Iterable["Prefix"]) -> "Prefix":
        """One prefix with the rows of several from one model, in order, whatever their sizes.

        It has the largest of their capacities, or none if one of them has none.
        """
        parts = [] if isinstance(prefixes, Prefix) else list(prefixes)
        if not parts or not all(isinstance(part, Prefix) for part in parts):
            raise TypeError("Prefix.join takes a list of one or more prefixes")
        if len(makers := {part._maker for part in parts}) > 1 or len({_layout(p._cache)[0] for p in parts}) > 1:
            raise ValueError(f"the prefixes come from different models, with {' and with '.join(map(str, makers))}")
        capacities = [part._capacity or 0 for part in parts]
        agreed = {
            "_capacity": max(capacities) if all(capacities) else None,
            "_most_unfed": max(part._most_unfed for part in parts),
            "_has_vectors": any(part._has_vectors for part in parts),
        }
        return parts[0] if len(parts) == 1 else _join([part.replace(**agreed) for part in parts])

    def take(self, rows: ArrayLike) -> "Prefix":
        """Picks or repeats rows, by a list or an array of their indices."""
        xp, count = numpy_for(rows), len(self.lengths)
        rows = xp.atleast_1d(xp.asarray(rows))
        if rows.ndim != 1 or not len(rows) or not np.issubdtype(rows.dtype, np.integer):
            raise ValueError(f"rows must be one or more integer indices, got {rows.dtype} of shape {rows.shape}")
        exists = (rows >= -count) & (rows < count)
        if not is_traced(rows) and not exists.all():
            raise ValueError(f"rows holds {rows[~exists][0]}, and the prefix has {count} rows")
        return _take(self, (rows % count).astype(np.int32), exists)

    def truncate(self, lengths: ArrayLike) -> "Prefix":
        """Forgets all but the first `lengths` tokens: one number, or one for each row.

        Raises:
            ValueError: A row is shorter than that, or the cache cannot go back so far, as with a recurrent state or a
                sliding window that has wrapped. Under `jit` such a window makes its row end with `ERROR` instead.
        """
        xp = numpy_for(lengths)
        lengths = xp.asarray(lengths)
        if lengths.shape not in ((), self.lengths.shape) or not np.issubdtype(lengths.dtype, np.integer):
            raise ValueError(
                f"lengths must be an int, or one for each of the prefix's {len(self.lengths)} rows; "
                f"got {lengths.dtype} of shape {lengths.shape}"
            )
        lengths = xp.broadcast_to(lengths, self.lengths.shape).astype(np.int32)
        if is_known := not is_traced(self, lengths):
            held = np.asarray(self.lengths)
            if (wrong := (lengths < 0) | (lengths > held)).any():
                row = wrong.argmax()
                raise ValueError(f"row {row} has {held[row]} tokens, so it cannot be truncated to {lengths[row]}")
            if (lengths == held).all():
                return self
        try:
            cut = _truncate(self, lengths)
        except TypeError as error:
            raise ValueError(f"this prefix cannot be truncated: {error}") from error
        if is_known and not is_traced(cut) and (lost := np.asarray(self._valid) & ~np.asarray(cut._valid)).any():
            raise ValueError(
                f"row {lost.argmax()} cannot be truncated to {lengths[lost.argmax()]} tokens: the ring of a sliding "
                "window has wrapped and lost what came before, or the cut would undo an image; pass the shorter prompt "
                "to decode.prefill"
            )
        return cut


@Program
def _join(parts: list[Prefix]) -> Prefix:
    slots, counts = max(part.tokens.shape[1] for part in parts), [len(part.lengths) for part in parts]
    cache = widened(*(part._cache for part in parts)).take(jnp.arange(sum(counts)) % counts[0])
    for row, part in zip(np.cumsum(counts).tolist(), parts[1:], strict=False):
        cache = cache.place(row, part._cache)
    rest = [
        part.replace(tokens=jnp.pad(part.tokens, ((0, 0), (0, slots - part.tokens.shape[1]))), _cache=None)
        for part in parts
    ]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *rest).replace(_cache=cache)


@Program
def _take(prefix: Prefix, rows: Array, exists: Array) -> Prefix:
    taken = jax.tree.map(lambda leaf: leaf[rows], prefix.replace(_cache=None))
    return taken.replace(_valid=taken._valid & exists, _cache=prefix._cache.take(rows))


@Program
def _truncate(prefix: Prefix, lengths: Array) -> Prefix:
    last = prefix.tokens[np.arange(len(lengths)), lengths - 1]
    fed = (lengths - (last != VECTOR)).clip(0, prefix._fed)
    is_possible = (lengths >= 0) & (lengths <= prefix.lengths) & ((fed == 0) | (fed >= prefix._cache.rewind_limit()))
    if prefix._maker.image_token_id is not None:  # The next call would feed that token without its vector.
        is_possible &= (last != prefix._maker.image_token_id) | (lengths == 0) | (lengths == prefix.lengths)
    return prefix.replace(
        tokens=prefix.tokens * first(lengths, prefix.tokens.shape[1]),
        lengths=lengths,
        _fed=fed,
        _valid=prefix._valid & is_possible,
        _cache=prefix._cache.rewind(fed),
    )


def checked_prefix(model: Model, prefix: object) -> Prefix:
    if not isinstance(prefix, Prefix):
        raise TypeError(f"prefix must be a decode.Prefix, as from decode.prefill; got {type(prefix).__name__}")
    if prefix._maker != (maker := Maker.of(model)):
        shapes = " in other shapes" * (str(maker) == str(prefix._maker))
        raise ValueError(
            f"the prefix comes from a model of another shape or dtype, with {prefix._maker}; this one has "
            f"{maker}{shapes}"
        )
    empty = empty_cache_shapes(model, *prefix.tokens.shape)
    if (held := _layout(prefix._cache)) != (own := _layout(empty)):
        raise ValueError(
            f"the prefix comes from a model of another shape or dtype: its cache is {held[1]:.200}, "
            f"and this model's is {own[1]:.200}"
        )
    return prefix


def _layout(cache: Cache) -> tuple[Any, str]:
    leaves, structure = jax.tree.flatten(cache)
    return structure, ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves)
