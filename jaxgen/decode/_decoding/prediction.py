"""The half of a step that knows no search: from the newest tokens to what the model makes of them."""

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.pytree import PyTree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.guidance import Paired
from jaxgen.decode._prefilling.feed import logits_of, positions_from
from jaxgen.decode._request.outputs import Layers, States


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
