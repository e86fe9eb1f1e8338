"""A pipeline that counts the tokens that its model is fed."""

import dataclasses

import jax

import jaxgen
from jaxgen import decode

_FED = []


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Counted(decode.Model):
    inner: decode.Model

    vocab_size = property(lambda self: self.inner.vocab_size)
    eos_token_id = property(lambda self: self.inner.eos_token_id)
    max_positions = property(lambda self: self.inner.max_positions)

    def init_cache(self, batch, slots, encoded=None):
        return self.inner.init_cache(batch, slots, encoded)

    def __call__(self, tokens, positions, mask, cache):
        jax.debug.callback(lambda count: _FED.append(int(count)), mask.sum())
        return self.inner(tokens, positions, mask, cache)

    def logits(self, hidden):
        return self.inner.logits(hidden)


def counted(pipe):
    return jaxgen.Pipeline(_Counted(pipe.model), pipe.tokenizer, pipe.generation_config)


def fed(run, *arguments, **options):
    """What `run` returns, and how many real tokens it fed to counted models."""
    jax.effects_barrier()
    _FED.clear()
    result = run(*arguments, **options)
    jax.effects_barrier()
    return result, sum(_FED)
