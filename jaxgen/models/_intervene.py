"""A model whose hidden states a function changes between its blocks."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Array

from jaxgen._core.programs import Program
from jaxgen._core.types import OwnCache, Tensor, Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import UNCHANGED, Edit, Model, require_layers
from jaxgen._protocols.wrapper import ModelWrapper
from jaxgen.decode._request.inputs import checked_model
from jaxgen.transforms._base import traceable

_Intervention: TypeAlias = Callable[[Array, Array, Array], Array]


def intervene(model: Model, fn: _Intervention) -> Model:
    """A model in which `fn(hidden, layer, positions)` replaces the output of each decoder block.

    It shares the weights of `model`, and can go on from a prefix that `model` has prefilled.

    Args:
        model: From `jaxgen.load_model`, or any model that defines `call_layers`.
        fn: Gets `[batch, n, new, width]` states, the block's index from 0 as an array, and `[batch, n, new]` positions,
            and returns states of that shape. Prompts are prefilled in chunks and in any grouping of rows, so it must
            treat each vector on its own. It is compiled by identity; arrays in a `jax.tree_util.Partial` are traced and
            differentiable.

    Example:
        ```python
        def steer(vector, hidden, layer, positions):
            return hidden + vector * (layer == 3)


        steered = models.intervene(model, jax.tree_util.Partial(steer, jnp.ones(768)))
        out = decode.generate(steered, [[464, 3139, 286]], max_new_tokens=8)
        ```
    """
    require_layers(model := checked_model(model), "intervene")
    return _Intervened(model, traceable("fn", fn))


class _Intervened(ModelWrapper):
    fn: _Intervention

    @property
    def hidden_state_widths(self) -> tuple[int, ...] | None:  # type: ignore[override]
        return self.model.hidden_state_widths

    @property
    def resizable_cache(self) -> bool:  # type: ignore[override]
        return self.model.resizable_cache

    def embeddings_for(self, tokens: Array) -> Array:
        return self.model.embeddings_for(tokens)

    def __call__(self, tokens: Array, positions: Array, mask: Array, cache: OwnCache) -> tuple[Array, Cache]:
        states, cache = self.call_layers(tokens, positions, mask, cache, UNCHANGED)
        return states[-1], cache

    def call_layers(
        self, tokens: Array, positions: Array, mask: Array, cache: OwnCache, edit: Edit
    ) -> tuple[Sequence[Array], Cache]:
        return self.model.call_layers(tokens, positions, mask, cache, self._before(edit, positions))

    def call_compiled(
        self, tokens: Array, positions: Array, mask: Array, cache: OwnCache, *, hidden: bool
    ) -> tuple[Tree, Cache]:
        states, cache = self.call_layers_compiled(tokens, positions, mask, cache, UNCHANGED, layers=(-1,) * hidden)
        return states.get(-1), cache

    def call_layers_compiled(
        self, tokens: Array, positions: Array, mask: Array, cache: OwnCache, edit: Edit, *, layers: tuple[int, ...]
    ) -> tuple[dict[int, Array], Cache]:
        return self.model.call_layers_compiled(
            tokens, positions, mask, cache, self._before(edit, positions), layers=layers
        )

    def _before(self, edit: Edit, positions: Array) -> Edit:
        return jax.tree_util.Partial(_both, self.fn, positions, edit)


def _both(fn: _Intervention, positions: Array, then: Edit, hidden: Array, layer: Tensor) -> Array:
    return then(_applied(fn, hidden, np.int32(layer) if isinstance(layer, int) else layer, positions), layer)


@Program
def _applied(fn: _Intervention, hidden: Array, layer: Array, positions: Array) -> Array:
    result = fn(hidden, layer, positions)
    if (got := getattr(result, "shape", type(result).__name__)) != hidden.shape:
        raise ValueError(f"the function given to intervene must return states of shape {hidden.shape}, got {got}")
    return result.astype(hidden.dtype)
