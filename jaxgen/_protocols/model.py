"""What the loop asks of a model."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.flat import Part
from jaxgen._core.programs import Program
from jaxgen._core.types import OwnCache, Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.images import Fed, ImageVectors
from jaxgen._protocols.variants import Change
from jaxgen._protocols.visit import Edit, SiteShapes, Visit, found_at, replacing, visit_block_output, visits_for

__all__ = ["Cache", "Model"]


class _OfInnerModels:
    """The default of an attribute that a model shares with the models among its fields, unless it sets its own."""

    def __init__(self, combine: Callable[[list[Any]], Any], default: Any) -> None:
        self._combine, self._default = combine, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: "Model | None", owner: type) -> Any:
        parts = jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, Model) and part is not model)
        values = [getattr(part, self._name) for part in parts if isinstance(part, Model) and part is not model]
        values = [value for value in values if value is not None]
        return self._combine(values) if values else self._default


def one_prompt_count(counts: Iterable[int | None]) -> int | None:
    """The `prompt_count` of a model whose parts have these counts."""
    if len(given := sorted({count for count in counts if count is not None})) > 1:
        raise ValueError(f"the parts of this model hold values for different numbers of prompts: {given}")
    return given[0] if given else None


class Model(Part):
    """The protocol of a model: a pytree whose leaves are its weights.

    Subclass it, set `vocab_size`, and write three methods: `init_cache`, `__call__` and `logits`. That gives every
    strategy, transform and engine. The other members are optional, and each group unlocks one thing:

    | For | Define |
    |---|---|
    | Defaults and limits | `eos_token_id`, `pad_token_id`, `generation_config`, `max_positions`, `trained_positions` |
    | An encoder | `decoder_start_token_id`, `encode`; perhaps `source_vocab_size` |
    | Images | `image_token_id`, `encode_images`; perhaps `split_images` |
    | Soft prompts | `embeddings_for` |
    | `classify` | `label_names`, `label_logits`; perhaps `label_pad_token_id`, `predicts_tokens` |
    | Hidden states | `hidden_state_widths`, `call_layers`; perhaps `lens` |
    | Values inside blocks | `site_shapes`, `call_sites`; for an encoder `encoder_site_shapes`, `encode_sites` |
    | Pages, and a cache that grows | `resizable_cache` |
    | Less compiling and memory | the methods that end in `_compiled`, `lazy_fork`, `computes_empty_slots` |

    Attributes:
        vocab_size: The width of the logits.
        eos_token_id: The default end id or ids.
        pad_token_id: The default padding past a row's end.
        generation_config: The checkpoint's own generation settings.
        max_positions: The size of the position table. Going past it is an error.
        trained_positions: For a model with no table, the length it was trained on. Going past it warns.
        decoder_start_token_id: The token that an encoder-decoder's output starts from. `None` for a decoder.
        source_vocab_size: The encoder's vocabulary, if it is not the decoder's.
        image_token_id: The token that stands in a prompt for each of an image's vectors.
        label_names: The name of each output of `label_logits`.
        label_pad_token_id: An id that the head was never trained at. `classify` reads the last token before any run of
            it at a text's end.
        predicts_tokens: False for a model that has only such a head, and no `logits`.
        hidden_state_widths: The width of each state that `call_layers` returns.
        site_shapes: A dict for each block, from each of its sites to the shape of one token's value. A pattern's is
            `(heads, None)`, with a number for `None` if its keys are fixed.
        encoder_site_shapes: The same for `encode_sites`.
        resizable_cache: Set it if `Cache.with_more_slots` suits the cache, and its attention caches get the `positions`
            and rows that the model gets. The cache then grows with the tokens, and the engine keeps it in pages.
        computes_empty_slots: Set it if an empty slot of the cache costs a step as much as a token. Such a model gets
            the least padding.
        prompt_count: Set it if the model holds values for each of so many prompts. A call must then have that many,
            and the model gets their rows in order, with no row of padding. A prompt may have several rows side by side,
            as many as each other prompt. This and the next three default to those of the models among its fields.
        cache_dtype: `"int8"` if the cache holds keys and values in 8 bits. A prefix then serves only such a model.
        rope_switch_length: The length past which the encoding of every position depends on the length of the text, as
            with LongRoPE. Longer prompts share no prefix.
        rope_is_dynamic: Whether that encoding goes on changing with the length.

    Example:
        ```python
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Bigram(decode.Model):
            table: jax.Array
            vocab_size = 5

            def init_cache(self, batch, slots, encoded=None):
                return models.Caches(())

            def __call__(self, tokens, positions, mask, cache):
                return self.table[tokens], cache

            def logits(self, hidden):
                return hidden


        assert decode.generate(Bigram(jnp.eye(5)), [[2]], max_new_tokens=2).tolist() == [[[2, 2]]]
        ```
    """

    vocab_size: int
    eos_token_id: int | tuple[int, ...] = ()
    pad_token_id: int | None = None
    max_positions: int | None = None
    trained_positions: int | None = None
    decoder_start_token_id: int | None = None
    source_vocab_size: int | None = None
    image_token_id: int | None = None
    generation_config: Mapping[str, Any] = MappingProxyType({})
    label_names: tuple[str, ...] | None = None
    label_pad_token_id: int | None = None
    predicts_tokens: bool = True
    hidden_state_widths: tuple[int, ...] | None = None
    site_shapes: Sequence[SiteShapes] | None = None
    encoder_site_shapes: Sequence[SiteShapes] | None = None

    computes_empty_slots: bool = False
    resizable_cache: bool = False
    cache_dtype: str | None = _OfInnerModels(max, None)  # type: ignore[assignment]
    rope_switch_length: int | None = _OfInnerModels(min, None)  # type: ignore[assignment]
    rope_is_dynamic: bool = _OfInnerModels(any, False)  # type: ignore[assignment]
    prompt_count: int | None = _OfInnerModels(one_prompt_count, None)  # type: ignore[assignment]

    def init_cache(self, batch: int, slots: int, encoded: Tree = None) -> Cache:
        """Makes an empty cache for `batch` prompts of up to `slots` tokens, with one hypothesis each."""
        raise NotImplementedError(f"{type(self).__name__} must define init_cache")

    def __call__(
        self,
        tokens: Fed,
        positions: Int[Array, "batch n new"],
        mask: Bool[Array, "batch n new"],
        cache: OwnCache,
    ) -> tuple[Float[Array, "batch n new hidden"], Cache]:
        """Feeds new tokens to each hypothesis, and returns their hidden states and the cache that includes them.

        `tokens` is `[batch, n, new]` ids, unless the model declares that it takes embeddings or images too.
        Positions count a row's real tokens from 0. Real tokens come first; those whose `mask` is false must leave no
        trace in the cache. No position lies outside the position table.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__")

    def logits(self, hidden: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab"]:
        """Projects hidden states onto the vocabulary."""
        raise NotImplementedError(f"{type(self).__name__} must define logits")

    def __repr__(self) -> str:
        leaves = [leaf for leaf in jax.tree.leaves(self) if hasattr(leaf, "shape")]
        size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves if hasattr(leaf, "dtype"))
        dtypes = " and ".join(sorted({str(leaf.dtype) for leaf in leaves if hasattr(leaf, "dtype")})) or "nothing"
        return f"<{self._kind}: {size / 1e6:,.1f} MB of {dtypes}, a vocabulary of {self.vocab_size:,}>"

    @property
    def _kind(self) -> str:
        return type(self).__name__.strip("_")

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether `input_ids` is a source for `encode`."""
        return self.decoder_start_token_id is not None

    def encode(self, source: Tree, mask: Array | None) -> Tree:
        """Encoder-decoders only: encodes the source once. The result is handed to `init_cache`.

        `source` is right-padded `[batch, length]` ids, and `mask` marks the real ones. If the call had `source=`, it is
        that pytree, and `mask` is `None`.
        """
        raise NotImplementedError(f"{type(self).__name__} has a decoder_start_token_id, so it must define encode")

    def encode_images(self, images: Mapping[str, Any]) -> ImageVectors:
        """Optional, for `images=`: the vectors of all the images in such a dict, in order.

        A model that defines it takes a `Mixed` in place of `tokens` in `__call__`, whenever some of those are an
        image's. Outside `jit` this is called with each result of `split_images`, so it should compile its own work.
        """
        raise NotImplementedError(f"{type(self).__name__} has an image_token_id, so it must define encode_images")

    def split_images(self, images: Mapping[str, Any]) -> list[tuple[Mapping[str, Any], int]]:
        """Cuts a dict of NumPy arrays into one for each image, and gives the number of tokens that each has.

        By default, the arrays have one image on each index of their first axis, and every vector is real.
        """
        each = [{name: array[at : at + 1] for name, array in images.items()} for at in range(_row_count(images))]
        tokens = len(jax.eval_shape(self.encode_images, each[0]).vectors) if each else 0
        return [(image, tokens) for image in each]

    def label_logits(self, hidden: Float[Array, "*rows hidden"]) -> Float[Array, "*rows labels"]:
        """Optional, for `classify`: projects hidden states onto the labels, as a reward or value head does."""
        raise NotImplementedError(f"{type(self).__name__} has label_names, so it must define label_logits")

    def call_layers(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, edit: Edit
    ) -> tuple[Sequence[Float[Array, "batch n new width"]], Cache]:
        """Optional, for hidden states and `intervene`: `__call__`, with `edit(x, i)` in place of block i's output `x`.

        It returns the input of the first block and then each block's edited output, of which the last is made into
        what `logits` takes. By default it runs on `call_sites`, if the model defines that.
        """
        if type(self).call_sites is Model.call_sites:
            raise NotImplementedError(f"{type(self).__name__} has hidden_state_widths, so it must define call_layers")
        blocks = range(len(require_layers(self, "call_layers")) - 1)
        visits = replacing(visits_for(len(blocks), {"input": blocks}), "block", edit, blocks)
        hidden, cache = self.call_sites(tokens, positions, mask, cache, visits)
        return [*(found_at(visits, "input", layer) for layer in blocks), hidden], cache

    def call_sites(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, visits: Sequence[Visit]
    ) -> tuple[Tree, Cache]:
        """Optional, for `activations` and `intervene`: `__call__`, in which block i offers its sites to `visits[i]`.

        By default it runs on `call_layers`, with the sites `"input"` and `"block"`.
        """
        if self.site_shapes is not None:
            raise NotImplementedError(f"{type(self).__name__} has site_shapes, so it must define call_sites")
        edit = jax.tree_util.Partial(visit_block_output, visits)
        states, cache = self.call_layers(tokens, positions, mask, cache, edit)
        if (got := tuple(state.shape[-1] for state in states)) != (widths := require_layers(self, "call_sites")):
            raise ValueError(f"call_layers returned states of widths {got}, and hidden_state_widths is {widths}")
        for visit, state in zip(visits, states, strict=False):
            visit("input", state)
        return states[-1], cache

    def encode_sites(self, source: Tree, mask: Array | None, visits: Sequence[Visit]) -> Tree:
        """The same for `encode`. Values are `[batch, 1, length, ...]`."""
        raise NotImplementedError(f"{type(self).__name__} has encoder_site_shapes, so it must define encode_sites")

    def lens(self, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        """Optional, the logit lens: the logits of an inner layer's state, through the final norm and the head.

        The last layer's state has been through that norm already, so it goes to `logits`.
        """
        raise TypeError(f"{type(self).__name__} has no logit lens: it does not define lens")

    def embeddings_for(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
        """Optional, for `prefill(embeddings=)`: the vectors of tokens, before anything that depends on position.

        A model that defines it takes `[batch, n, new, width]` vectors in place of `tokens` in `__call__` and
        `call_layers`.
        """
        raise TypeError(f"{type(self).__name__} takes no embeddings: it does not define embeddings_for")

    @property
    def own_prefixes(self) -> "list[tuple[Model, Array]]":
        """The inner models that hold a prefix of their own before position 0, each with its length in every row.

        Those tokens are counted against the inner model's position table. By default there are none.
        """
        return []

    def as_change(self) -> Change | None:
        """Optional, for an engine's `submit(model=)`: this model as a `Change` to the one that it was made from."""
        return None

    @property
    def cache_owner(self) -> Tree:
        """The weights whose shapes a prefix is checked against: by default, all of this model's."""
        return self

    def call_compiled(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, *, hidden: bool
    ) -> tuple[Tree, Cache]:
        """`__call__` as compiled programs, which may take over the memory of `cache`. Prefill and scoring call it.

        By default it is one program. Override it to compile one block for all layers. Without `hidden`, the hidden
        states are not needed, and may be `None`.
        """
        return _call(self, tokens, positions, mask, cache, hidden=hidden)

    def call_sites_compiled(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, visits: Sequence[Visit]
    ) -> tuple[Tree, Cache]:
        """The same for `call_sites`."""
        cache, hidden, found = _call_sites(self, tokens, positions, mask, cache, visits)
        for visit, values in zip(visits, found, strict=True):
            visit.found.update(values)
        return hidden, cache

    def encode_compiled(self, source: Tree, mask: Array | None) -> Tree:
        """The same for `encode`."""
        return _encode(self, source, mask)

    @property
    def lazy_fork(self) -> Callable[[OwnCache, int, int], Cache] | None:
        """Optional, to save memory in `score`: a function `(cache, width, slots)` to call in place of `Cache.fork`.

        Its result serves one pass and is then dropped, so each layer can make its part only while it runs.
        """
        return None


def _row_count(arrays: Mapping[str, Any]) -> int:
    if len(counts := {len(array) for array in arrays.values()}) > 1:
        raise ValueError(f"the arrays in images must have one row for each image, got {sorted(counts)} rows")
    return max(counts, default=0)


def require_layers(model: Model, need: str) -> tuple[int, ...]:
    """The widths of the model's hidden states."""
    if model.hidden_state_widths is None:
        raise TypeError(
            f"{need} needs the model's layers, and {type(model).__name__} offers none: "
            "it does not define call_layers and hidden_state_widths"
        )
    return tuple(model.hidden_state_widths)


def _call_model(
    model: Model, tokens: Fed, positions: Array, mask: Array, cache: Cache, *, hidden: bool
) -> tuple[Array | None, Cache]:
    states, cache = model(tokens, positions, mask, cache)
    return states if hidden else None, cache


def _call_with_visits(
    model: Model, tokens: Fed, positions: Array, mask: Array, cache: Cache, visits: Sequence[Visit]
) -> tuple[Cache, Tree, list[dict[str, Array]]]:
    hidden, cache = model.call_sites(tokens, positions, mask, cache, visits)
    return cache, hidden, [visit.found for visit in visits]


_call, _call_sites = Program(_call_model, donate=4), Program(_call_with_visits, donate=4)


@Program
def _encode(model: Model, source: Tree, mask: Array | None) -> Tree:
    return model.encode(source, mask)
