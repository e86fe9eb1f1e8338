"""`with_attention` and `with_eviction`: models whose decoder attends in another way."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array

from jaxgen._core.arguments import whole_number
from jaxgen._core.pytree import static
from jaxgen._core.types import Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen._protocols.visit import AttentionRule, Visit
from jaxgen.decode._request.inputs import checked_model
from jaxgen.models._caches.attention import AttentionCache, IndexCache
from jaxgen.models._caches.evicting import EvictingCache, Held
from jaxgen.models._layers.shared_keys import Borrowed
from jaxgen.models._visiting import Visiting
from jaxgen.transforms._base import traceable


def with_attention(
    model: Model, *, mask: Callable[..., Array] | None = None, score: Callable[..., Array] | None = None
) -> Model:
    """A model whose decoder's self-attention has a mask or scores of your own, as in FlexAttention (Dong et al. 2024).

    It shares the weights of `model`. The functions get integer arrays that broadcast together: the block's index, the
    query's head, and the positions of the query and of the key. They are compiled by identity; arrays in a
    `jax.tree_util.Partial` are traced and differentiable.

    Args:
        model: From `jaxgen.load_model`, or any model that passes its visits to `attend`.
        mask: `mask(layer, head, query, key)` says which of the keys that a query would see it keeps. A query that keeps
            none gets zeros.
        score: `score(score, layer, head, query, key)` replaces the scaled scores, after any soft cap or bias.

    Example:
        ```python
        local = models.with_attention(model, mask=lambda layer, head, query, key: (key < 4) | (query - key < 64))
        out = decode.generate(local, [[464, 3139, 286]], max_new_tokens=8)
        ```
    """
    if mask is None and score is None:
        raise ValueError("with_attention needs a mask, a score, or both")
    rule = AttentionRule(
        mask=None if mask is None else traceable("mask", mask),
        score=None if score is None else traceable("score", score),
    )
    return _WithRule(_with_patterns("with_attention", model), rule)


def with_eviction(model: Model, slots: int, importance: Callable[[Held], Array], every: int = 1) -> Model:
    """A model whose KV cache keeps only the most important keys. It shares the weights of `model`.

    After each `every` tokens of a row, each key-value head keeps the `slots` keys with the highest importance, and of
    equal ones the later. Keys keep their positions. The cache holds `slots + every` tokens, however long the text is.

    Args:
        model: As for `with_attention`, without an 8-bit cache.
        slots: How many keys a head keeps.
        importance: From a `Held` to `[kv_heads, keys]` numbers. It is compiled as `with_attention`'s functions are.
        every: How many tokens come between two evictions.

    Example:
        ```python
        heavy_hitters = models.with_eviction(model, 32, lambda held: held.attention)
        out = decode.generate(heavy_hitters, [[464, 3139, 286]], max_new_tokens=8)
        ```
    """
    model = _with_patterns("with_eviction", model)
    if model.cache_dtype is not None:
        raise ValueError(f"with_eviction does not work with cache_dtype={model.cache_dtype!r}")
    if any(isinstance(part, _Evicting) for part in jax.tree.leaves(model, lambda part: isinstance(part, _Evicting))):
        raise ValueError("with_eviction does not work on a model that evicts already: combine the two importances")
    rule = AttentionRule(importance=traceable("importance", importance))
    return _Evicting(model, rule, whole_number("slots", slots, 1), whole_number("every", every, 1))


def _with_patterns(name: str, model: Model) -> Model:
    model = checked_model(model)
    if not any("pattern" in sites for sites in model.site_shapes or ()):
        raise TypeError(
            f"{name} needs a model that passes its visits to its attention, and {type(model).__name__} offers no site "
            "'pattern'. Bridged and combined models do not; change each member of a combined one"
        )
    return model


class _WithRule(Visiting):
    rule: AttentionRule

    def added_to(self, visits: Sequence[Visit], positions: Array) -> Sequence[Visit]:
        return [visit.replace(attention_rules=(self.rule, *visit.attention_rules)) for visit in visits]


class _Evicting(_WithRule):
    slots: int = static()
    every: int = static()

    def init_cache(self, batch: int, slots: int, encoded: Tree = None) -> Cache:
        def is_whole(part: object) -> bool:
            return isinstance(part, AttentionCache | Borrowed | IndexCache)

        def evicting(part: Any) -> Any:
            if not isinstance(part, AttentionCache | Borrowed):
                return part
            own = part.own(batch) if isinstance(part, Borrowed) else part
            return EvictingCache.like(own, self.slots, self.every)

        return jax.tree.map(evicting, self.model.init_cache(batch, slots, encoded), is_leaf=is_whole)
