"""The formula of attention, over a KV cache in several segments, such as a shared prompt and each beam's own tokens."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.platforms import by_platform
from jaxgen._core.pytree import PyTree, static
from jaxgen._protocols.visit import AttentionRule, Visit
from jaxgen.models._kernels.int8_vectors import LEVELS, Int8Vectors, Vectors

_FEW_QUERIES, _MANY_MATRICES = 8, 32
"""A CPU puts the keys on the left only between these bounds. Fewer matrices gain little, and the usual order of the
sums rounds as PyTorch's does, which shows in the third digit of Pythia's scores.
"""
LOWEST = float(jnp.finfo(jnp.float32).min)
"""The score of a masked key."""


class Segment(PyTree):
    """A part of the KV cache.

    The first axis has size 1 if the whole batch shares it, and the third if all of a prompt's hypotheses do.
    """

    keys: Vectors  # [#batch, heads, #n, slots, size], and so are the values.
    values: Vectors
    positions: Int[Array, "#batch slots"]
    visible: Bool[Array, "#batch #n slots"]
    filled: Int[Array, " #batch"] | None = None  # No query needs the slots from here on, so they may be skipped.
    # Whether to write the products as sums. A GPU fuses a gather of pages into a sum, but copies them for a product.
    by_sums: bool = static(default=False)

    @property
    def slots(self) -> int:
        return self.keys.shape[3]

    def part(self, start: int, end: int) -> "Segment":
        keys, values = jax.tree.map(lambda x: x[:, :, :, start:end], (self.keys, self.values))
        return Segment(keys, values, self.positions[:, start:end], self.visible[..., start:end])

    def block(self, row: Int[Array, ""], start: Int[Array, ""], size: int) -> "Segment":
        """`size` slots of one row, from `start` on. If that passes the end, only the slots from `start` are visible."""

        def cut(array: Array, axis: int) -> Array:
            starts = [row, *[0 * row] * (array.ndim - 1)]
            starts[axis], sizes = start, [1, *array.shape[1:axis], size, *array.shape[axis + 1 :]]
            return jax.lax.dynamic_slice(array, starts, sizes)

        visible = cut(self.visible, 2)
        if self.slots % size:  # The last block is moved back to fit.
            visible &= cut(jnp.arange(self.slots)[None], 1) >= start
        keys, values = jax.tree.map(lambda x: cut(x, 3), (self.keys, self.values))
        return Segment(keys, values, cut(self.positions, 1), visible)


class Sight(PyTree):
    """Which keys each query sees, where that differs from query to query.

    Attributes:
        last: The last position that it sees, in place of its own. That token must be in the same pass, or before it.
        first: The first position that it sees.
        groups: It sees only these groups of `group_size` positions, and the group that is not yet complete. They are
            in rising order, with -1 for none.
    """

    last: Int[Array, "batch n new"] | None = None
    first: Int[Array, "batch n new"] | None = None
    groups: Int[Array, "batch n new chosen"] | None = None
    group_size: int = static(default=1)


class Pattern(PyTree):
    """Which keys a query sees, and what is done to their scores.

    Attributes:
        causal: Whether keys after the query are masked.
        window: Keys this far behind the query, or further, are masked.
        bias: One number per head for each offset from query to key, centred on 0 and clipped at the ends.
        soft_cap: Scores become `soft_cap * tanh(scores / soft_cap)`, before the bias.
        sinks: One more score for each head, which takes its share of the softmax and has no value.
        latent: Whether a token's value is the start of its key too, so that `keys` holds only the rest. The result is
            padded with zeros to the width of the queries.
        sight: What each query sees of its own. Whatever cuts the queries into parts must cut this too.
        rules: The user's own masks and scores.
        layer: With those, the block's index.
        heads: With those, the index of each head.
    """

    causal: bool = static()
    window: int | None = static(default=None)
    bias: Float[Array, "offsets heads"] | None = None
    soft_cap: float | None = static(default=None)
    sinks: Float[Array, " heads"] | None = None
    latent: bool = static(default=False)
    sight: Sight | None = None
    rules: tuple[AttentionRule, ...] = ()
    layer: Int[Array, ""] | None = None
    heads: Int[Array, " heads"] | None = None

    def under(self, visit: Visit, heads: int) -> "Pattern":
        """With the rules that a block's visit brings."""
        if not visit.attention_rules:
            return self
        return self.replace(rules=visit.attention_rules, layer=jnp.asarray(visit._layer), heads=jnp.arange(heads))

    @property
    def per_head(self) -> dict[str, Array]:
        """The fields that have the heads on their last axis."""
        return {name: getattr(self, name) for name in ("bias", "sinks", "heads") if getattr(self, name) is not None}

    @property
    def is_usual(self) -> bool:
        """Whether it has none of what the kernels lack."""
        return self.bias is None and self.sight is None and not self.latent and not self.rules


def plain(queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> Array:
    """One softmax over every slot of the segments."""
    top, total, mixed = weigh(grouped(queries, segments[0].keys), positions, segments, pattern)
    return ungrouped(normalized(top, total, mixed, pattern))


def normalized(top: Array, total: Array, mixed: Array, pattern: Pattern) -> Array:
    """Finishes the softmax that `weigh` began."""
    if pattern.rules:  # They may leave a query no key.
        total = jnp.where(total == 0, 1, total)
    if pattern.sinks is None:
        return mixed / total
    sinks = pattern.sinks.astype(jnp.float32).reshape(mixed.shape[1], 1, -1, 1, 1)
    return mixed / total * jax.nn.sigmoid(top + jnp.log(total) - sinks)


def grouped(queries: Array, keys: Vectors) -> Float[Array, "batch kv_heads n group new size"]:
    """Query heads that share a key head become more queries of it, so keys are read once and never repeated."""
    split = queries.reshape(*queries.shape[:3], keys.shape[1], -1, queries.shape[-1])
    return split.transpose(0, 3, 1, 4, 2, 5).astype(keys.dtype)


def ungrouped(mixed: Float[Array, "batch kv_heads n group new size"]) -> Float[Array, "batch n new heads size"]:
    mixed = mixed.transpose(0, 2, 4, 1, 3, 5)
    return mixed.reshape(*mixed.shape[:3], -1, mixed.shape[-1])


def weigh(queries: Array, positions: Array, segments: list[Segment], pattern: Pattern) -> tuple[Array, Array, Array]:
    """An unnormalised softmax: the top score, the sum of `exp(score - top)`, and the values weighted by those."""
    scores = [scores_of(queries, positions, segment, pattern) for segment in segments]
    top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, [part.max(axis=-1, keepdims=True) for part in scores]))
    weights = [exponentials(part, top, pattern) for part in scores]
    totals = [part.sum(axis=-1, keepdims=True) for part in weights]
    mixed = [mix(part, segment, pattern) for part, segment in zip(weights, segments, strict=True)]
    return top, functools.reduce(jnp.add, totals), functools.reduce(jnp.add, mixed)


def exponentials(scores: Array, top: Array, pattern: Pattern) -> Array:
    """The weights before they are normalised. Under a user's rules even the top score may be that of a masked key."""
    return jnp.where(scores == LOWEST, 0, jnp.exp(scores - top)) if pattern.rules else jnp.exp(scores - top)


def weights_by_position(
    queries: Array, positions: Array, segments: list[Segment], pattern: Pattern, keys: int
) -> Float[Array, "batch n new heads keys"]:
    """The weights of `plain`'s softmax, for the positions from 0 to `keys`, whichever slots hold them."""
    segments = [segment for segment in segments if segment.slots]
    rows = grouped(queries, segments[0].keys)
    top, total, _ = weigh(rows, positions, segments, pattern)
    add = jax.vmap(lambda sums, at, part: sums.at[..., at].add(part, mode="drop", wrap_negative_indices=False))
    weights = jnp.zeros((*rows.shape[:-1], keys))
    for segment in segments:
        held = jnp.broadcast_to(segment.positions, (len(rows), segment.slots))
        weights = add(weights, held, exponentials(scores_of(rows, positions, segment, pattern), top, pattern))
    return ungrouped(normalized(top, total, weights, pattern))


def scores_of(queries: Array, positions: Array, segment: Segment, pattern: Pattern) -> Array:
    """The score of each slot, or the lowest float32 where it is masked."""

    def product(rows: Array, keys: Vectors) -> Array:
        if not isinstance(keys, Int8Vectors):
            return _summed(rows, keys, -1) if segment.by_sums else _product(_scores, rows, keys)
        return product(rows, keys.codes.astype(keys.dtype)) * (_per_slot(keys) / LEVELS)

    if not pattern.latent:
        return _masked(product(queries, segment.keys), positions, segment, pattern)
    start, rest = jnp.split(queries, [segment.values.shape[-1]], axis=-1)
    return _masked(product(start, segment.values) + product(rest, segment.keys), positions, segment, pattern)


def mix(weights: Float[Array, "batch kv_heads n group new slots"], segment: Segment, pattern: Pattern) -> Array:
    """The sum of the values under these weights."""
    product, values = functools.partial(_product, _times), segment.values
    if segment.by_sums:
        product = functools.partial(_summed, axis=-2)
    if isinstance(values, Int8Vectors):
        mixed = product((weights * _per_slot(values)).astype(values.dtype), values.codes.astype(values.dtype)) / LEVELS
    else:
        mixed = product(weights.astype(values.dtype), values)
    return jnp.pad(mixed, [(0, 0)] * 5 + [(0, segment.keys.shape[-1])]) if pattern.latent else mixed


def _per_slot(vectors: Int8Vectors) -> Float[Array, "#batch kv_heads #n 1 1 slots"]:
    """The scales go on the scores and the weights, so that a product can convert the codes as it reads them."""
    return vectors.scales[:, :, :, None, None, :, 0]


def _product(multiply: Callable[[Array, Array], Array], rows: Array, other: Array) -> Array:
    """All the rows that share `other` form one matrix, so that `other` is read once."""
    if len(other) < len(rows):
        return _product(multiply, rows.swapaxes(0, 1)[None], other)[0].swapaxes(0, 1)
    return multiply(rows.reshape(*other.shape[:3], -1, rows.shape[-1]), other).reshape(*rows.shape[:-1], -1)


def _times(left: Array, right: Array) -> Array:
    return jnp.einsum("bhnik,bhnkj->bhnij", left, right, preferred_element_type=jnp.float32)


def _scores(queries: Array, keys: Array) -> Array:
    def usual(queries: Array, keys: Array) -> Array:
        return jnp.einsum("bhnqd,bhnsd->bhnqs", queries, keys, preferred_element_type=jnp.float32)

    def keys_on_the_left(queries: Array, keys: Array) -> Array:
        """A CPU repacks a product's right operand. That takes longer than multiplying a few queries by it."""
        barrier = jax.lax.optimization_barrier
        return barrier(_times(keys, barrier(queries.mT))).mT

    is_few_on_many = 1 < queries.shape[-2] <= _FEW_QUERIES and math.prod(keys.shape[:3]) >= _MANY_MATRICES
    if is_few_on_many and keys.dtype == jnp.float32:
        return by_platform(queries, keys, cpu=keys_on_the_left, default=usual)
    return usual(queries, keys)


def _summed(rows: Array, other: Array, axis: int) -> Array:
    """The product over one of the last two axes of `other`.

    Without the barriers XLA fuses it with the softmax, and then copies the pages after all: see `make check-gpu`.
    """
    rows = rows[..., None, :] if axis == -1 else jax.lax.optimization_barrier(rows)[..., None]
    rows = rows.astype(jnp.float32)
    return jax.lax.optimization_barrier((rows * other[:, :, :, None, None].astype(jnp.float32)).sum(axis=axis))


def _masked(
    scores: Float[Array, "batch kv_heads n group new slots"], positions: Array, segment: Segment, pattern: Pattern
) -> Array:
    if pattern.soft_cap is not None:
        scores = pattern.soft_cap * jnp.tanh(scores / pattern.soft_cap)
    if pattern.bias is not None:
        offsets = _offsets(positions, segment)
        bias = jnp.take(pattern.bias.T, offsets + len(pattern.bias) // 2, axis=1, mode="clip")
        scores += bias.reshape(scores.shape[1], -1, *offsets.shape).transpose(2, 0, 3, 1, 4, 5)
    is_seen = seen(positions, segment, pattern)[:, None, :, None]
    if pattern.rules:
        scores, is_seen = _under_rules(scores, is_seen, positions, segment, pattern)
    return jnp.where(is_seen, scores, LOWEST)


def _under_rules(
    scores: Array, is_seen: Array, positions: Array, segment: Segment, pattern: Pattern
) -> tuple[Array, Array]:
    assert pattern.heads is not None
    query = positions[:, None, :, None, :, None]
    # A slot that is not seen gets the query's own position, so that a rule's formula makes no NaN in a gradient.
    key = jnp.where(is_seen, segment.positions[:, None, None, None, None], query)
    indices = pattern.layer, pattern.heads.reshape(1, scores.shape[1], 1, -1, 1, 1), query, key
    for rule in pattern.rules:
        if rule.score is not None:
            scores = jnp.maximum(_like("score", rule.score(scores, *indices), scores).astype(jnp.float32), LOWEST)
        if rule.mask is not None:
            if (kept := _like("mask", rule.mask(*indices), scores)).dtype != bool:
                raise TypeError(
                    f"with_attention's mask must return booleans, got {kept.dtype}; to add numbers, pass score"
                )
            is_seen &= kept
    return scores, is_seen


def _like(name: str, result: Array, scores: Array) -> Array:
    try:
        return jnp.broadcast_to(result, scores.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(f"with_attention's {name} must return an array that broadcasts as its arguments do") from error


def _offsets(positions: Array, segment: Segment) -> Int[Array, "batch #n new slots"]:
    return segment.positions[:, None, None] - positions[..., None]


def seen(positions: Array, segment: Segment, pattern: Pattern) -> Bool[Array, "#batch #n #new slots"]:
    visible, offsets = segment.visible[:, :, None], _offsets(positions, segment)
    sight, keys = pattern.sight or Sight(), segment.positions[:, None, None]
    if sight.last is not None:
        visible = visible & (keys <= sight.last[..., None])
    elif pattern.causal:
        visible = visible & (offsets <= 0)
    if sight.first is not None:
        visible = visible & (keys >= sight.first[..., None])
    if sight.groups is not None:
        is_incomplete = keys // sight.group_size == (positions[..., None] + 1) // sight.group_size
        visible = visible & (is_incomplete | _is_among(keys // sight.group_size, sight.groups))
    return visible if pattern.window is None else visible & (offsets > -pattern.window)


def _is_among(values: Int[Array, "#batch 1 1 slots"], ordered: Int[Array, "batch n new count"]) -> Array:
    """A bisection, since comparing every pair would take memory for all of them."""
    count = ordered.shape[-1]
    index = jnp.zeros((*ordered.shape[:-1], values.shape[-1]), jnp.int32)
    for power in reversed(range((count - 1).bit_length())):
        further = jnp.minimum(index + 2**power, count - 1)
        index = jnp.where(jnp.take_along_axis(ordered, further, axis=-1, mode="clip") <= values, further, index)
    return jnp.take_along_axis(ordered, index, axis=-1, mode="clip") == values
