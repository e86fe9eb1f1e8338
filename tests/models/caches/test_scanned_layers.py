"""A model that scans over its layers, with a traced index into its `KVCache`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from support import toys
from support.requests import assert_as_alone, run

from jaxgen import decode, models


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layered(decode.Model):
    table: jax.Array
    qkv: jax.Array
    scans: bool = jax.tree.static()
    vocab_size, resizable_cache = toys.VOCAB, True

    def init_cache(self, batch, slots, encoded=None):
        return models.KVCache.empty(layers=len(self.qkv), batch=batch, slots=slots, heads=2, head_size=4)

    def __call__(self, tokens, positions, mask, cache):
        def block(carry, layer):
            x, cache = carry
            heads = jnp.unstack((jnp.tanh(x) @ jnp.asarray(self.qkv)[layer]).reshape(*mask.shape, 3, 2, 4), axis=3)
            mixed, cache = cache.attend(layer, *heads, positions, mask)
            return (x + mixed.reshape(x.shape), cache), None

        carry = self.table[tokens] + jnp.sin(positions)[..., None], cache
        if self.scans:
            return jax.lax.scan(block, carry, jnp.arange(len(self.qkv)))[0]
        for layer in range(len(self.qkv)):
            carry = block(carry, layer)[0]
        return carry

    def logits(self, hidden):
        return hidden @ self.table.T


def test_it_equals_the_unrolled_model():
    rng, prompts = np.random.default_rng(0), [[5, 6, 7, 8, 9], [10]]
    weights = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in ((toys.VOCAB, 8), (3, 8, 24))]
    scanned, unrolled = Layered(*weights, True), Layered(*weights, False)
    options = {"max_new_tokens": 5, "strategy": decode.Beam(2)}
    toys.assert_same(*(decode.generate(model, prompts, **options) for model in (scanned, unrolled)))
    gradient = jax.grad(lambda model: decode.score(model, prompts[:1]).total_logprob.sum())
    toys.assert_same(gradient(scanned).qkv, gradient(unrolled).qkv, atol=1e-3)
    asked = [{"input_ids": prompt, **options} for prompt in prompts]
    assert_as_alone(unrolled, asked, run(decode.Engine(scanned, batch_size=2), asked))
