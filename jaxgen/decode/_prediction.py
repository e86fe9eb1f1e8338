"""The half of a step that knows no search: from the newest tokens to what the model makes of them."""

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxgen._cache import Cache
from jaxgen._model import Model
from jaxgen._pytree import PyTree
from jaxgen.decode._guidance import Paired
from jaxgen.decode._layers import Layers, States
from jaxgen.decode._reader import logits_of, positions_from


class Prediction(PyTree):
    """The model's logits, the hidden states that are needed, and under guidance the negative prompt's logits."""

    logits: Float[Array, "*rows vocab"]
    states: States
    negative: Float[Array, "*rows vocab"] | None = None

    def at(self, index: Int[Array, ""] | int) -> "Prediction":
        """That of one of the new tokens."""
        return jax.tree.map(lambda field: field[:, :, index], self)


def predict(
    model: Model,
    layers: Layers,
    tokens: Int[Array, "batch n new"],
    start: Int[Array, " batch"],
    mask: Bool[Array, "batch n new"],
    cache: Cache,
) -> tuple[Prediction, Cache]:
    """Calls the model on tokens that follow each other from position `start`."""
    if isinstance(cache, Paired):
        both, updated = predict(model, layers, *cache.doubled(tokens, start, mask), cache.both)
        own = jax.tree.map(lambda field: field[::2], both)
        return own.replace(negative=both.logits[1::2]), cache.replace(both=updated)
    hidden, states, cache = layers.call(model, tokens, positions_from(model, start, mask), mask, cache)
    return Prediction(logits_of(model, hidden), states), cache
