"""A model in which a function replaces the value at one site of its blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._core.programs import Program
from jaxgen._core.pytree import PyTree, static
from jaxgen._core.types import Tensor, Tree
from jaxgen._protocols.model import Model, one_prompt_count
from jaxgen._protocols.sites import Site, checked_site
from jaxgen._protocols.variants import ByRow, Change
from jaxgen._protocols.visit import Visit, replacing, visits_for
from jaxgen.decode._request.inputs import checked_model, checked_rows
from jaxgen.models._visiting import Visiting
from jaxgen.transforms._base import traceable

_LARGEST_BY_ROW = 2**22
"""In an engine, an array of more numbers is not copied for each row: its requests share a pass only with each other."""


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
    return _Intervened(model, _Function(traceable("fn", fn), None if rows is None else ByRow(rows)), site)


class _Function(PyTree):
    """The caller's function, and its values for each prompt."""

    fn: Callable[..., Array]
    rows: ByRow | None

    def __call__(self, value: Array, layer: Array, positions: Array) -> Array:
        result = self.fn(value, layer, positions, *([] if self.rows is None else [self.rows.of_rows(len(value))]))
        if (got := getattr(result, "shape", type(result).__name__)) != value.shape:
            raise ValueError(f"the function given to intervene must return states of shape {value.shape}, got {got}")
        return result.astype(value.dtype)


class _FunctionByRow(PyTree):
    """A `_Function` whose leaves differ from row to row. `shared` has `None` in place of each of those."""

    own: ByRow
    shared: list[Any]
    structure: Any = static()

    def __call__(self, value: Array, layer: Array, positions: Array) -> Array:
        def of_row(own: dict[int, Array], value: Array, positions: Array) -> Array:
            function = self.structure.unflatten([own.get(at, leaf) for at, leaf in enumerate(self.shared)])
            return function(value[None], layer, positions[None])[0]

        return jax.vmap(of_row)(self.own.of_rows(len(value)), value, positions)


class _Intervened(Visiting):
    function: _Function | _FunctionByRow
    site: Site = static()

    @property
    def prompt_count(self) -> int | None:  # type: ignore[override]
        own = [len(leaf) for leaf in jax.tree.leaves(getattr(self.function, "rows", None)) if len(leaf) > 1]
        return one_prompt_count([*own, self.model.prompt_count])

    def as_change(self) -> Change:
        leaves, structure, site = *jax.tree.flatten(self.function), self.site
        own = {at: leaf for at, leaf in enumerate(leaves) if _can_differ_by_row(leaf)}
        shared = [None if at in own else leaf for at, leaf in enumerate(leaves)]

        def apply(model: Model, arrays: ByRow) -> Model:
            return _Intervened(model, _FunctionByRow(arrays, shared, structure), site)

        shapes = tuple((at, np.shape(leaf), jax.typeof(leaf).dtype) for at, leaf in own.items())
        return Change(self.model, (site, structure, shapes, tuple(map(id, shared))), own, apply)

    def added_to(self, visits: Sequence[Visit], positions: Array | None) -> Sequence[Visit]:
        """The visits of a stack with this intervention, if it is in that stack. An encoder has no `positions`."""
        if self.site.in_encoder != (positions is None):
            return visits
        edit = jax.tree_util.Partial(_edit, self.function, positions)
        return replacing(visits, self.site.name, edit, self.site.layers)

    def encode(self, source: Tree, mask: Array | None) -> Tree:
        if not self.site.in_encoder:
            return self.model.encode(source, mask)
        return self.encode_sites(source, mask, visits_for(self.site.blocks, {}))

    def encode_compiled(self, source: Tree, mask: Array | None) -> Tree:
        return self.encode(source, mask) if self.site.in_encoder else self.model.encode_compiled(source, mask)

    def encode_sites(self, source: Tree, mask: Array | None, visits: Sequence[Visit]) -> Tree:
        return self.model.encode_sites(source, mask, self.added_to(visits, None))


def _can_differ_by_row(leaf: Any) -> bool:
    is_key = jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
    return not is_key and (np.size(leaf) <= _LARGEST_BY_ROW or not isinstance(leaf, jax.Array))


def _edit(function: Callable[..., Array], positions: Array | None, value: Array, layer: Tensor) -> Array:
    return _applied(function, positions, value, np.int32(layer) if isinstance(layer, int) else layer)


@Program
def _applied(function: Callable[..., Array], positions: Array | None, value: Array, layer: Array) -> Array:
    if positions is None:
        positions = jnp.broadcast_to(jnp.arange(value.shape[2]), value.shape[:3])
    return function(value, layer, positions)
