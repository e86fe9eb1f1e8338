"""Small models that are written from public names only, as a user's would be."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen import decode, models
from support.toys import EOS, VOCAB

WIDTH, HEADS = 16, 2


def static(**options):
    return dataclasses.field(metadata={"static": True}, **options)


class Layers(decode.Cache):
    caches: dict


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixer(decode.Model):
    """One layer of each kind that is named: "full", "window" or "recurrent"."""

    weights: dict
    kinds: tuple = static()

    vocab_size, eos_token_id = VOCAB, EOS

    def init_cache(self, batch, slots, encoded=None):
        sizes = {"batch": batch, "slots": slots, "heads": HEADS, "head_size": WIDTH // HEADS}
        caches = {
            "full": models.FullCache.empty(**sizes),
            "window": models.WindowCache.empty(window=3, **sizes),
            "recurrent": models.RecurrentCache(jnp.zeros((batch, 1, WIDTH))),
        }
        return Layers({kind: caches[kind] for kind in self.kinds})

    def __call__(self, tokens, positions, mask, cache):
        x, caches = self.weights["embedding"][tokens] + jnp.sin(positions[..., None] * jnp.arange(WIDTH)), {}
        for kind in self.kinds:
            inner = x @ self.weights[kind]
            if kind == "recurrent":
                update, caches[kind] = _recur(inner[..., :WIDTH], mask, cache.caches[kind])
            else:
                heads = jnp.split(inner.reshape(*x.shape[:-1], 3 * HEADS, -1), 3, axis=-2)
                update, caches[kind] = cache.caches[kind].attend(*heads, positions, mask)
            x = x + update.reshape(x.shape)
        return x, Layers(caches)

    def logits(self, hidden):
        return hidden @ self.weights["head"]


def _recur(inputs, mask, cache):
    def read(state, column):
        new = jnp.tanh(0.9 * jnp.roll(state, 1, axis=-1) + column[0])
        return jnp.where(column[1][..., None], new, state), new

    state, outputs = jax.lax.scan(read, cache.state, (jnp.moveaxis(inputs, 2, 0), jnp.moveaxis(mask, 2, 0)))
    return jnp.moveaxis(outputs, 0, 2), cache.replace(state=state)


@functools.cache
def mixer(*kinds):
    rng = np.random.default_rng(0)
    shapes = {"embedding": (VOCAB, WIDTH), "head": (WIDTH, VOCAB), **dict.fromkeys(kinds, (WIDTH, 3 * WIDTH))}
    return Mixer({name: jnp.asarray(rng.normal(0, 0.35, shape), jnp.float32) for name, shape in shapes.items()}, kinds)


FED = []


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Counting(decode.Model):
    """Another model, which adds the real tokens of each call to `FED`."""

    inner: decode.Model

    vocab_size, eos_token_id = VOCAB, EOS

    def init_cache(self, batch, slots, encoded=None):
        return self.inner.init_cache(batch, slots, encoded)

    def __call__(self, tokens, positions, mask, cache):
        jax.debug.callback(lambda count: FED.append(int(count)), mask.sum())
        return self.inner(tokens, positions, mask, cache)

    def logits(self, hidden):
        return self.inner.logits(hidden)


def count_fed(run):
    """What `run` returns, and how many real tokens it fed to `Counting` models."""
    jax.effects_barrier()
    FED.clear()
    result = jax.block_until_ready(run())
    jax.effects_barrier()
    return result, sum(FED)
