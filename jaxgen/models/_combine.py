"""Several models that read the same tokens, as one model."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen._core.logits import log_softmax
from jaxgen._core.programs import Program
from jaxgen._core.types import OwnCache, Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model, one_prompt_count
from jaxgen._protocols.wrapper import ModelWrapper
from jaxgen.decode._prefilling.feed import logits_of
from jaxgen.decode._prefilling.prefill import fully_fed, prefill
from jaxgen.decode._request.inputs import checked_model
from jaxgen.decode._request.prefix import Prefix, checked_prefix
from jaxgen.transforms._base import traceable


def combine(fn: Callable[..., Array], *models: Model, prefixes: Sequence[Any] | None = None) -> Model:
    """A model whose logits are `fn(*logprobs)` of its members, which all read the same tokens.

    Each member keeps its own cache, so they may be of different architectures. The first gives the end ids and the
    other generation settings.

    Args:
        fn: Gets one `[..., vocab]` array of log-probabilities per member, and returns logits of that shape. It must
            treat each position on its own. Arrays in a `jax.tree_util.Partial` are traced and differentiable.
        *models: With one vocabulary; all decoders, or all encoder-decoders.
        prefixes: For each decoder, what it alone reads first: a `decode.Prefix`, token ids, or `None`. Each has one
            row, or one for each prompt. Transforms do not see them, and `max_length` does not count them.

    Example:
        ```python
        large, small = jaxgen.load_model("openai-community/gpt2"), jaxgen.load_model("distilbert/distilgpt2")
        contrast = models.combine(lambda expert, amateur: expert - 0.5 * amateur, large, small)
        out = decode.generate(contrast, [[464, 3139]], max_new_tokens=8, strategy=decode.Beam(4))
        ```
    """
    if isinstance(fn, Model) or not models:
        raise TypeError("combine takes a function and then one or more models")
    members = tuple(map(checked_model, models))
    if len(set(sizes := [member.vocab_size for member in members])) > 1:
        raise ValueError(f"the models must share a vocabulary, and their vocabularies have {sizes} tokens")
    if len({member.is_encoder_decoder for member in members}) > 1:
        raise ValueError("the models must all be decoders, or all encoder-decoders")
    if prefixes is not None:
        if not isinstance(prefixes, Sequence) or len(prefixes) != len(members):
            raise ValueError(f"prefixes must be a list with an entry for each of the {len(members)} models")
        members = tuple(map(_after, members, prefixes))
    return _Combined(members[0], members[1:], traceable("fn", fn))


class _Members(Cache):
    caches: tuple[Cache, ...]


class _Combined(ModelWrapper):
    """Several models as one. The hidden state is a tuple, so that logits are computed only where they are needed."""

    others: tuple[Model, ...]
    fn: Callable[..., Array]

    @property
    def _members(self) -> tuple[Model, ...]:
        return self.model, *self.others

    def _least(self, name: str) -> int | None:
        return min((limit for member in self._members if (limit := getattr(member, name)) is not None), default=None)

    label_names = None
    predicts_tokens = property(lambda self: all(member.predicts_tokens for member in self._members))
    max_positions = property(lambda self: self._least("max_positions"))
    trained_positions = property(lambda self: self._least("trained_positions"))
    rope_switch_length = property(lambda self: self._least("rope_switch_length"))
    cache_dtype = property(lambda self: next(filter(None, (member.cache_dtype for member in self._members)), None))
    computes_empty_slots = property(lambda self: any(member.computes_empty_slots for member in self._members))
    resizable_cache = property(lambda self: all(member.resizable_cache for member in self._members))
    rope_is_dynamic = property(lambda self: any(member.rope_is_dynamic for member in self._members))
    prompt_count = property(lambda self: one_prompt_count(member.prompt_count for member in self._members))
    cache_owner = property(lambda self: [member.cache_owner for member in self._members])

    @property
    def own_prefixes(self) -> list[tuple[Model, Array]]:
        return [each for member in self._members for each in member.own_prefixes]

    def encode(self, source: Tree, mask: Array | None) -> list[Tree]:
        return [member.encode(source, mask) for member in self._members]

    def encode_compiled(self, source: Tree, mask: Array | None) -> list[Tree]:
        return [member.encode_compiled(source, mask) for member in self._members]

    def init_cache(self, batch: int, slots: int, encoded: Tree = None) -> _Members:
        pairs = zip(self._members, encoded or [None] * len(self._members), strict=True)
        return _Members(tuple(member.init_cache(batch, slots, own) for member, own in pairs))

    def __call__(self, tokens: Array, positions: Array, mask: Array, cache: _Members) -> tuple[Tree, Cache]:
        return self._each(lambda member, own: member(tokens, positions, mask, own), cache)

    def call_compiled(
        self, tokens: Array, positions: Array, mask: Array, cache: OwnCache, *, hidden: bool
    ) -> tuple[Tree, Cache]:
        return self._each(lambda member, own: member.call_compiled(tokens, positions, mask, own, hidden=hidden), cache)

    def _each(self, call: Callable[[Model, Cache], tuple[Any, Cache]], cache: _Members) -> tuple[Tree, Cache]:
        hidden, caches = zip(*map(call, self._members, cache.caches), strict=True)
        return hidden, _Members(caches)

    def logits(self, hidden: Tree) -> Array:
        logprobs = list(map(log_softmax, map(logits_of, self._members, hidden)))
        result = self.fn(*logprobs)
        if (got := getattr(result, "shape", type(result).__name__)) != (shape := logprobs[0].shape):
            raise ValueError(f"the function given to combine must return logits of shape {shape}, got {got}")
        return result


def _after(model: Model, prefix: Any) -> Model:
    if prefix is None:
        return model
    prefix = checked_prefix(model, prefix) if isinstance(prefix, Prefix) else prefill(model, prefix)
    return _AfterPrefix(model, fully_fed(model, prefix))


class _Shifted(Cache):
    """A cache that holds `offset` tokens before position 0."""

    inner: Cache
    offset: Int[Array, "batch n"]
    valid: Bool[Array, "batch n"]

    def rewind(self, lengths: Int[Array, " batch"]) -> Self:
        lengths = lengths + self.offset[:, 0]
        is_kept = lengths >= self.inner.rewind_limit()  # A ring may have lost the prefix itself.
        return self.replace(inner=self.inner.rewind(lengths), valid=self.valid & is_kept[:, None])

    def expect(self, lengths: Int[Array, " batch"]) -> Self:
        return self.replace(inner=self.inner.expect(lengths + self.offset[:, 0]))

    def rewind_limit(self) -> Int[Array, " batch"]:
        return jnp.maximum(self.inner.rewind_limit() - self.offset[:, 0], 0)


class _AfterPrefix(ModelWrapper):
    prefix: Prefix

    @property
    def own_prefixes(self) -> list[tuple[Model, Array]]:
        return [(self.model, self.prefix.lengths)]

    def init_cache(self, batch: int, slots: int, encoded: Tree = None) -> _Shifted:
        start = self.prefix.take(jnp.arange(batch) % len(self.prefix.lengths))
        inner = self.model.init_cache(batch, start.tokens.shape[1] + slots, None).place(0, start._cache)
        return _Shifted(inner, start.lengths[:, None], start._valid[:, None])

    def __call__(self, tokens: Array, positions: Array, mask: Array, cache: _Shifted) -> tuple[Tree, Cache]:
        positions, valid = _shifted(positions, cache.offset, cache.valid, limit=self.max_positions)
        hidden, inner = self.model(tokens, positions, mask, cache.inner)
        return _or_nan(hidden, valid, mask), cache.replace(inner=inner)

    def call_compiled(
        self, tokens: Array, positions: Array, mask: Array, cache: OwnCache, *, hidden: bool
    ) -> tuple[Tree, Cache]:
        positions, valid = _shifted(positions, cache.offset, cache.valid, limit=self.max_positions)
        states, inner = self.model.call_compiled(tokens, positions, mask, cache.inner, hidden=hidden)
        return _or_nan(states, valid, mask) if hidden else None, cache.replace(inner=inner)


@Program
def _shifted(positions: Array, offset: Array, valid: Array, *, limit: int | None) -> tuple[Array, Array]:
    positions = positions + offset[..., None]
    inside = positions if limit is None else jnp.minimum(positions, limit - 1)
    return inside, valid[..., None] & (positions == inside)


@Program
def _or_nan(hidden: Tree, valid: Array, mask: Array) -> Tree:
    """Input that would have raised, had its values been known on the host, ends its row with `ERROR`."""
    return jax.tree.map(lambda states: jnp.where((valid | ~mask)[..., None], states, jnp.nan), hidden)
