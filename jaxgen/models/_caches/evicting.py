"""The cache of a layer under `with_eviction`."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.pytree import PyTree, static, where_rows
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.visit import NO_VISIT, Visit
from jaxgen.models._caches.attention import AttentionCache, storable
from jaxgen.models._kernels.segments import Pattern, Segment, Sight, exponentials, mix, normalized, scores_of

EMPTY = -1


class Held(PyTree):
    """What one layer's cache holds for one hypothesis, as the `importance` of `with_eviction` gets it.

    Each head's keys are in the order of their positions. Until the cache is full, empty slots follow them, whose
    position is -1 and whose importance counts for nothing.

    Attributes:
        layer: The block's index, from 0.
        positions: Of each key.
        keys: As they are stored, so after any rotation. Under latent attention, only their rotated part.
        values: Under latent attention, the latent vectors.
        attention: The weight that each key has received so far, summed over the queries and the heads that read it.
    """

    layer: Int[Array, ""]
    positions: Int[Array, "kv_heads keys"]
    keys: Float[Array, "kv_heads keys size"]
    values: Float[Array, "kv_heads keys value"]
    attention: Float[Array, "kv_heads keys"]


class _Slots(NamedTuple):
    """The slots during a pass. They refer to their keys, so a gradient need not keep those of each step."""

    sources: Int[Array, "kv_heads slots"]  # Indices into the keys that were held, followed by the new ones.
    positions: Int[Array, "kv_heads slots"]
    attention: Float[Array, "kv_heads slots"]


class EvictingCache(Cache):
    """Each head has its own keys. Tokens are fed one after another, so chunks have no effect on what is evicted."""

    _keys: Float[Array, "batch n kv_heads slots size"]
    _values: Float[Array, "batch n kv_heads slots value"]
    _positions: Int[Array, "batch n kv_heads slots"]
    _attention: Float[Array, "batch n kv_heads slots"]
    _every: int = static()
    _window: int | None = static()

    @classmethod
    def like(cls, cache: AttentionCache, slots: int, every: int) -> Self:
        shape = len(cache._keys), 1, cache._keys.shape[1], slots + every
        keys, values = (jnp.zeros((*shape, held.shape[-1]), held.dtype) for held in cache._held)
        return cls(keys, values, jnp.full(shape, EMPTY, jnp.int32), jnp.zeros(shape), every, cache._window(None))

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        raise TypeError("a draft or truncate does not work with with_eviction, which cannot bring an evicted key back")

    def attend(
        self,
        queries: Float[Array, "batch n new heads size"],
        keys: Float[Array, "batch n new kv_heads key"],
        values: Float[Array, "batch n new kv_heads value"],
        positions: Int[Array, "batch n new"],
        mask: Bool[Array, "batch n new"],
        *,
        scale: float | None = None,
        window: int | None = None,
        bias: Float[Array, "offsets heads"] | None = None,
        soft_cap: float | None = None,
        visit: Visit = NO_VISIT,
        sinks: Float[Array, " heads"] | None = None,
        latent: bool = False,
        sight: Sight | None = None,
    ) -> tuple[Float[Array, "batch n new heads value"], "EvictingCache"]:
        """As `FullCache.attend`."""
        if sight is not None and sight.last is not None:
            raise ValueError("with_eviction feeds one token at a time, so it cannot take images whose tokens see ahead")
        queries = queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
        pattern = Pattern(True, window or self._window, bias, soft_cap, sinks, latent).under(visit, queries.shape[3])
        new = jax.tree.map(lambda x: x.swapaxes(1, 2), storable(keys, values, self._keys))
        of_one = functools.partial(_feed, pattern, visit.keys_wanted("pattern"))
        cache, mixed, weights = jax.vmap(jax.vmap(of_one))(self, queries, new, positions, mask, sight)
        if weights is not None:
            visit("pattern", weights)
        return mixed[..., : values.shape[-1]].astype(queries.dtype), cache


def _feed(
    pattern: Pattern, wanted: int, cache: EvictingCache, queries: Array, new: tuple[Array, Array], *tokens: Any
) -> tuple[EvictingCache, Array, Array | None]:
    """One hypothesis's tokens, given by their positions, their mask and their sight."""
    keys, values = (jnp.concatenate(pair, axis=1) for pair in zip((cache._keys, cache._values), new, strict=True))
    (heads, size), at = cache._positions.shape, jnp.arange(cache._positions.shape[1])
    importance = next((rule.importance for rule in pattern.rules if rule.importance is not None), None)
    if importance is None:
        raise TypeError("with_eviction needs a model that passes its block's visit to each call of attend")

    def held_in(slots: _Slots) -> Held:
        own = (jnp.take_along_axis(x, slots.sources[..., None], axis=1, mode="clip") for x in (keys, values))
        return Held(pattern.layer, slots.positions, *own, slots.attention)  # type: ignore[arg-type, call-arg]

    @jax.checkpoint
    def step(old: _Slots, token: tuple[Any, ...]) -> tuple[_Slots, tuple[Array, Array | None]]:
        source, query, position, is_real, sight = token
        is_new = at == (old.positions[0] != EMPTY).sum()
        slots = _Slots(
            jnp.where(is_new, source, old.sources), jnp.where(is_new, position, old.positions), old.attention
        )
        held = held_in(slots)
        own = pattern.replace(sight=jax.tree.map(lambda x: x[None, None, None], sight))
        mixed, weights = _attend(query.reshape(heads, -1, query.shape[-1]), position, held, own)
        held = held.replace(attention=held.attention + jax.lax.stop_gradient(weights.sum(axis=1)))
        slots = slots._replace(attention=held.attention)
        kept = _evicted(slots, _checked(importance(jax.lax.stop_gradient(held)), (heads, size)), cache._every)
        slots = where_rows(is_real, where_rows((position + 1) % cache._every == 0, kept, slots), old)
        by_position = None
        if wanted:
            by_position = (weights @ (held.positions[..., None] == jnp.arange(wanted))).reshape(len(query), wanted)
        return slots, (mixed.reshape(len(query), -1), by_position)

    start = _Slots(jnp.broadcast_to(at, (heads, size)), cache._positions, cache._attention)
    slots, (mixed, weights) = jax.lax.scan(step, start, (size + jnp.arange(len(queries)), queries, *tokens))
    held = held_in(slots)
    fields = {"_keys": held.keys, "_values": held.values, "_positions": held.positions, "_attention": held.attention}
    return cache.replace(**fields), mixed, weights


def _attend(
    query: Float[Array, "kv_heads group size"], position: Array, held: Held, pattern: Pattern
) -> tuple[Array, Array]:
    """The result and the weights of one token's queries."""

    def of_head(
        query: Array, keys: Array, values: Array, positions: Array, per_head: dict[str, Array]
    ) -> tuple[Array, ...]:
        own = pattern.replace(**per_head)
        segment = Segment(
            keys[None, None, None], values[None, None, None], positions[None], (positions != EMPTY)[None, None]
        )
        scores = scores_of(query[None, None, None, :, None].astype(keys.dtype), position.reshape(1, 1, 1), segment, own)
        top = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
        weights = exponentials(scores, top, own)
        weights = normalized(top, weights.sum(axis=-1, keepdims=True), weights, own)
        return mix(weights, segment, own)[0, 0, 0, :, 0], weights[0, 0, 0, :, 0]

    per_head = {
        name: jnp.moveaxis(x.reshape(*x.shape[:-1], len(query), -1), -2, 0) for name, x in pattern.per_head.items()
    }
    return jax.vmap(of_head)(query, held.keys, held.values, held.positions, per_head)  # type: ignore[return-value]


def _checked(importance: Array, shape: tuple[int, int]) -> Array:
    if (got := getattr(importance, "shape", type(importance).__name__)) not in (shape, shape[1:]):
        raise ValueError(f"importance must return a number for each head and key, of shape {shape}; got {got}")
    return jnp.broadcast_to(importance, shape).astype(jnp.float32)


def _evicted(slots: _Slots, importance: Array, every: int) -> _Slots:
    """Without the least important keys, so that `every` slots are free at the end."""
    size, is_real = slots.positions.shape[1], slots.positions != EMPTY
    # Empty slots go first. Of equal keys `top_k` takes the earlier, and a NaN counts as the lowest importance.
    unimportance = jnp.where(is_real, jnp.nan_to_num(-importance, nan=jnp.finfo(jnp.float32).max), jnp.inf)
    dropped = jnp.sort(jax.lax.top_k(unimportance, every)[1], axis=1)
    # A kept key moves down by the number of dropped ones before it.
    index = jnp.arange(size) + (jnp.arange(size) >= (dropped - jnp.arange(every))[..., None]).sum(axis=1)
    fills = 0, EMPTY, 0
    return _Slots(
        *(jnp.take_along_axis(x, index, axis=1, mode="fill", fill_value=v) for x, v in zip(slots, fills, strict=True))
    )
