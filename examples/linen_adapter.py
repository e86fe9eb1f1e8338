"""Runs a Flax (linen) model of transformers 4 under jaxgen, with the model's own key-value cache.

    linen = transformers.FlaxAutoModelForCausalLM.from_pretrained(name)  # Or FlaxAutoModelForSeq2SeqLM.
    out = decode.generate(LinenModel(linen, linen.params), input_ids, max_new_tokens=20)

A linen cache has one write index for the whole batch, and jaxgen's rows each have their own length. So every
hypothesis gets a cache of its own, as a batch of one, and `jax.vmap` batches them again.
"""

import dataclasses
import inspect
import types
from typing import Any

import jax
import jax.numpy as jnp
from transformers.models.t5 import modeling_flax_t5

from jaxgen import decode


def repair_t5():
    """Call this before building a Flax T5, which passes `jnp.clip` an `a_max` that JAX no longer takes."""

    def clip(array, a_min=None, a_max=None):
        return jnp.clip(array, a_min, a_max)

    modeling_flax_t5.jnp = types.SimpleNamespace(**{**vars(jnp), "clip": clip})


class LinenCache(decode.Cache):
    tokens: jax.Array  # [batch, n, slots]
    past: dict  # What linen calls past_key_values, with [batch, n] before each shape.
    source: tuple[jax.Array, jax.Array] | None  # The encoder's output and its mask, likewise.
    max_slots: int | None = dataclasses.field(metadata={"static": True})

    def fork(self, width, slots, reorders):
        if self.max_slots is not None:
            slots = min(slots, self.max_slots - self.tokens.shape[2])

        def longer(array, axis):
            return jnp.pad(array, [(0, slots * (index == axis)) for index in range(array.ndim)])

        grown = self.replace(tokens=longer(self.tokens, 2), past=jax.tree.map(lambda leaf: longer(leaf, 3), self.past))
        return decode.Cache.fork(grown, width, slots, reorders)

    def rewind(self, lengths):
        return self  # Each call sets the write index from the positions.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinenModel(decode.Model):
    """A causal or sequence-to-sequence `FlaxPreTrainedModel`, and the parameters to run it with."""

    linen: Any = dataclasses.field(metadata={"static": True})
    params: Any

    @property
    def vocab_size(self):
        return self.linen.config.vocab_size

    @property
    def max_positions(self):
        # Linen models cut their causal mask from a table of this size, even those with rotary positions.
        return getattr(self.linen.config, "max_position_embeddings", None)

    @property
    def generation_config(self):
        return self.linen.generation_config.to_diff_dict()

    @property
    def eos_token_id(self):
        return self.generation_config.get("eos_token_id", ())

    @property
    def pad_token_id(self):
        return self.generation_config.get("pad_token_id")

    @property
    def decoder_start_token_id(self):
        return self.generation_config["decoder_start_token_id"] if self.linen.config.is_encoder_decoder else None

    def encode(self, source, mask):
        source, mask = source[:, : self.max_positions], mask[:, : self.max_positions]
        hidden = self.linen.encode(source, attention_mask=mask, params=self.params)[0]
        return hidden[:, None, None], mask[:, None, None]

    def init_cache(self, batch, slots, encoded=None):
        slots = max(1, min(slots, self.max_positions or slots))
        source = () if encoded is None else ((encoded[0][0, 0],),)
        shapes = jax.eval_shape(lambda *source: self.linen.init_cache(1, slots, *source), *source)
        past = jax.tree.map(lambda leaf: jnp.zeros((batch, 1, *leaf.shape), leaf.dtype), shapes)
        return LinenCache(jnp.zeros((batch, 1, slots), jnp.int32), past, encoded, self.max_positions)

    def __call__(self, tokens, positions, mask, cache):
        return jax.vmap(jax.vmap(self._feed_one))(tokens, positions, mask, cache)

    def logits(self, hidden):
        return hidden  # A linen model applies its own head.

    def _feed_one(self, tokens, positions, mask, cache):
        slots = len(cache.tokens)
        sequence = cache.tokens.at[jnp.where(mask, positions, slots)].set(tokens, mode="drop")
        # Padding may reach past the last slot, where linen would shift the write. So the window is shifted instead,
        # and reads some earlier tokens again.
        size = min(len(tokens), slots)
        start = jnp.minimum(positions[0], slots - size)
        window = start + jnp.arange(size)
        past = jax.tree.map(lambda leaf: leaf if leaf.ndim else start, cache.past)
        out = self._forward(sequence[None, window], window[None], jnp.ones((1, slots), jnp.int32), past, cache.source)
        logits = jnp.take(out.logits[0], positions - start, axis=0, mode="clip")
        return logits, cache.replace(tokens=sequence, past=out.past_key_values)

    def _forward(self, tokens, positions, mask, past, source):
        if source is None:
            run, prefix, inputs = self.linen, "", {}
        else:
            run, prefix = self.linen.decode, "decoder_"
            inputs = {"encoder_outputs": source[:1], "encoder_attention_mask": source[1]}
        inputs[f"{prefix}attention_mask"] = mask
        if f"{prefix}position_ids" in inspect.signature(run).parameters:  # T5 and BLOOM use the write index.
            inputs[f"{prefix}position_ids"] = positions
        return run(tokens, **inputs, past_key_values=past, params=self.params, return_dict=True)
