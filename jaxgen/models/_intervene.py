"""A model in which a function replaces the value at one site of its blocks."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.programs import Program, is_transformed
from jaxgen._core.pytree import static
from jaxgen._core.types import OwnCache, Tensor, Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model, one_prompt_count
from jaxgen._protocols.sites import Site, checked_site, decoder_sites
from jaxgen._protocols.visit import Visit, replacing, visits_for
from jaxgen._protocols.wrapper import ModelWrapper
from jaxgen.decode._request.inputs import checked_model, checked_rows
from jaxgen.transforms._base import traceable


def intervene(
    model: Model, fn: Callable[..., Array], at: str = "block", rows: Tree = None, *, layers: Sequence[int] | None = None
) -> Model:
    """A model in which `fn(value, layer, positions)` replaces the value at one site of each block.

    It shares the weights of `model`, and can go on from a prefix that `model` has prefilled.

    Args:
        model: From `jaxgen.load_model`, or any model that defines `call_sites` or `call_layers`.
        fn: Gets a `[batch, n, new, ...]` value, the block's index from 0 as an array, and `[batch, n, new]` positions,
            and returns a value of that shape. Prompts are prefilled in chunks and in any grouping of rows, so it must
            treat each token on its own. It is compiled by identity; arrays in a `jax.tree_util.Partial` are traced and
            differentiable.
        at: `"block"` (its output), `"attention"` or `"feed_forward"` (what each adds), `"heads"` or `"neurons"`; or any
            other site of `decode.activations` but `"input"` and the patterns.
        rows: A pytree of arrays with one row for each prompt. `fn` then gets a fourth argument: that pytree, with the
            row for each index of the value's first axis. An engine and a pipeline take only one row, which serves all.
        layers: The blocks in which `fn` is called; by default all.

    Raises:
        ValueError: One of those blocks has no such site.

    Example:
        ```python
        def ablate(heads, layer, positions):
            return heads.at[..., 7, :].set(0)


        ablated = models.intervene(model, ablate, at="heads", layers=[3])
        out = decode.generate(ablated, [[464, 3139, 286]], max_new_tokens=8)
        ```
    """
    site = checked_site(model := checked_model(model), "intervene", at, layers)
    if site.is_pattern or site.name == "input":
        instead = site.name.replace("pattern", "heads") if site.is_pattern else "block"
        raise ValueError(f"{at!r} can only be read; intervene at {at.replace(site.name, instead)!r}")
    rows = None if rows is None else jax.tree.map(jnp.asarray, checked_rows("rows", rows)[0])
    return _Intervened(model, traceable("fn", fn), rows, site)


class _Intervened(ModelWrapper):
    fn: Callable[..., Array]
    rows: Tree
    site: Site = static()

    hidden_state_widths = property(lambda self: self.model.hidden_state_widths)
    site_shapes = property(lambda self: self.model.site_shapes)
    encoder_site_shapes = property(lambda self: self.model.encoder_site_shapes)
    resizable_cache = property(lambda self: self.model.resizable_cache)

    @property
    def prompt_count(self) -> int | None:  # type: ignore[override]
        own = [len(leaf) for leaf in jax.tree.leaves(self.rows) if len(leaf) > 1]
        return one_prompt_count([*own, self.model.prompt_count])

    def embeddings_for(self, tokens: Array) -> Array:
        return self.model.embeddings_for(tokens)

    def __call__(self, tokens: Array, positions: Array, mask: Array, cache: OwnCache) -> tuple[Array, Cache]:
        return self.call_sites(tokens, positions, mask, cache, visits_for(len(decoder_sites(self)), {}))

    def call_compiled(
        self, tokens: Array, positions: Array, mask: Array, cache: OwnCache, *, hidden: bool
    ) -> tuple[Tree, Cache]:
        return self.call_sites_compiled(tokens, positions, mask, cache, visits_for(len(decoder_sites(self)), {}))

    def call_sites(
        self, tokens: Array, positions: Array, mask: Array, cache: OwnCache, visits: Sequence[Visit]
    ) -> tuple[Tree, Cache]:
        return self.model.call_sites(tokens, positions, mask, cache, self._added_to(visits, positions))

    def call_sites_compiled(
        self, tokens: Array, positions: Array, mask: Array, cache: OwnCache, visits: Sequence[Visit]
    ) -> tuple[Tree, Cache]:
        if is_transformed():  # `fn` may close over what is differentiated, and the gradient then needs the old cache.
            return self.call_sites(tokens, positions, mask, cache, visits)
        return self.model.call_sites_compiled(tokens, positions, mask, cache, self._added_to(visits, positions))

    def encode(self, source: Tree, mask: Array | None) -> Tree:
        if not self.site.in_encoder:
            return self.model.encode(source, mask)
        return self.encode_sites(source, mask, visits_for(self.site.blocks, {}))

    def encode_compiled(self, source: Tree, mask: Array | None) -> Tree:
        return self.encode(source, mask) if self.site.in_encoder else self.model.encode_compiled(source, mask)

    def encode_sites(self, source: Tree, mask: Array | None, visits: Sequence[Visit]) -> Tree:
        return self.model.encode_sites(source, mask, self._added_to(visits, None))

    def _added_to(self, visits: Sequence[Visit], positions: Array | None) -> Sequence[Visit]:
        """The visits of a stack with this intervention, if it is in that stack. An encoder has no `positions`."""
        if self.site.in_encoder != (positions is None):
            return visits
        edit = jax.tree_util.Partial(_edit, self.fn, self.rows, positions)
        return replacing(visits, self.site.name, edit, self.site.layers)


def _edit(fn: Callable[..., Array], rows: Tree, positions: Array | None, value: Array, layer: Tensor) -> Array:
    return _applied(fn, rows, positions, value, np.int32(layer) if isinstance(layer, int) else layer)


@Program
def _applied(fn: Callable[..., Array], rows: Tree, positions: Array | None, value: Array, layer: Array) -> Array:
    if positions is None:
        positions = jnp.broadcast_to(jnp.arange(value.shape[2]), value.shape[:3])
    at_hand = jax.tree.map(lambda leaf: leaf.repeat(len(value) // len(leaf), axis=0), rows)
    result = fn(value, layer, positions) if rows is None else fn(value, layer, positions, at_hand)
    if (got := getattr(result, "shape", type(result).__name__)) != value.shape:
        raise ValueError(f"the function given to intervene must return states of shape {value.shape}, got {got}")
    return result.astype(value.dtype)
