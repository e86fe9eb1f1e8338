"""The half of a step that knows no search: from the newest tokens to what the model makes of them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.pytree import PyTree
from jaxgen._core.types import Tensor
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.guidance import Paired
from jaxgen.decode._prefilling.feed import logits_of, positions_from
from jaxgen.decode._request.outputs import Layers, States


class Feed(PyTree):
    """The input of a pass: tokens that follow each other from position `start`."""

    tokens: Int[Tensor, "batch n new"]
    start: Int[Tensor, " batch"]
    mask: Bool[Tensor, "batch n new"]


class Prediction(PyTree):
    """The model's logits, the hidden states that are needed, and under guidance the negative prompt's logits."""

    logits: Float[Array, "*rows vocab"]
    states: States
    negative: Float[Array, "*rows vocab"] | None = None

    def at(self, index: Int[Array, ""] | int) -> "Prediction":
        """The prediction after one of the new tokens."""
        return jax.tree.map(lambda field: field[:, :, index], self)


def predict(model: Model, layers: Layers, feed: Feed, cache: Cache) -> tuple[Cache, Prediction]:
    """The model's pass. The cache comes first, since XLA gives donated memory to the first result of its size."""
    if isinstance(cache, Paired):
        updated, both = predict(model, layers, Feed(*cache.doubled(feed.tokens, feed.start, feed.mask)), cache.both)
        own = jax.tree.map(lambda field: field[::2], both)
        return cache.replace(both=updated), own.replace(negative=both.logits[1::2])
    positions = positions_from(model, feed.start, feed.mask)
    hidden, states, cache = layers.call(model, jnp.asarray(feed.tokens), positions, jnp.asarray(feed.mask), cache)
    return cache, Prediction(logits_of(model, hidden), states)
