"""`check_model` passes sound models, and names what is wrong with broken ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import toys

import jaxgen
from jaxgen import decode
from jaxgen._core.pytree import PyTree, static
from jaxgen.models import from_function
from jaxgen.testing import check_model

WIDTH, POSITIONS = 8, 20


class Total(decode.Cache):
    value: Any


class DeafTotal(Total):
    def follow(self, parents):
        return self


class FirstPromptsTotal(Total):
    def follow(self, parents):
        return super().follow(jnp.broadcast_to(parents[0], parents.shape))


class ForgetfulTotal(Total):
    def fork(self, width, slots, reorders):
        return type(self)(super().fork(width, slots, reorders).value * (width == 1))


class MisplacedTotal(Total):
    def place(self, row, other):
        return self


class UnsharedTotal(Total):
    def share_prefix(self, empty, slots):
        return empty


class StubbornTotal(Total):
    def rewind(self, lengths):
        return self


class ExpectantTotal(Total):
    def expect(self, lengths):
        return type(self)(self.value + (lengths[:, None, None] > 15))


class SwellingTotal(Total):
    def with_more_slots(self, slots):
        return type(self)(2 * self.value)


class Resizable(decode.ModelWrapper):
    resizable_cache = True


class Shifted(decode.ModelWrapper):
    """It gives its cache other positions than it gets, which pages cannot follow."""

    resizable_cache = True

    def init_cache(self, batch, slots, encoded=None):
        return self.model.init_cache(batch, slots + 8)

    def __call__(self, tokens, positions, mask, cache):
        return self.model(tokens, positions + 8, mask, cache)


class Hasty(decode.ModelWrapper):
    def call_compiled(self, tokens, positions, mask, cache, *, hidden):
        return self.model(tokens, 0 * positions, mask, cache)


class Dropping(nnx.Module, decode.Model):
    vocab_size = toys.VOCAB

    def __init__(self):
        self.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))


class Summer(PyTree, decode.Model):
    """Its state is a sum over the source and over the tokens so far. `fault` picks one way of getting that wrong."""

    table: Any
    fault: str = static(default="")
    cache_type: type = static(default=Total)
    decoder_start_token_id: int | None = static(default=None)

    vocab_size, max_positions = toys.VOCAB, POSITIONS

    def encode(self, source, mask):
        mask = {"reads the source's padding": jnp.ones_like(mask), "first source's mask": mask[:1]}.get(
            self.fault, mask
        )
        return (self.table[source] * mask[..., None]).sum(axis=1, keepdims=True)

    def init_cache(self, batch, slots, encoded=None):
        if self.fault == "no batch axis":
            return Total(jnp.zeros((1, 1, WIDTH)))
        return self.cache_type(jnp.zeros((batch, 1, WIDTH)) if encoded is None else encoded)

    def __call__(self, tokens, positions, mask, cache):
        positions = {
            "counts from 0 in each call": positions - positions[..., :1],
            "first row's positions": positions[:1],
        }.get(self.fault, positions)
        if self.fault == "ignores the mask" or (self.fault == "ignores a step's mask" and tokens.shape[2] == 1):
            mask = jnp.ones_like(mask)
        x = self.table[tokens] * jnp.take(jnp.cos(jnp.arange(POSITIONS)), positions)[..., None]
        x = x * mask[..., None] if self.fault == "NaN past the table" else jnp.where(mask[..., None], x, 0)
        totals = cache.value[:, :, None] + x.cumsum(axis=2)
        hidden = {
            "looks ahead": totals + totals[:, :, -1:],
            "mixes hypotheses": totals + totals.mean(axis=1, keepdims=True),
            "NaN": totals * jnp.nan,
        }.get(self.fault, totals)
        kept = {"keeps nothing": cache.value, "changes dtype": totals[:, :, -1].astype(jnp.float16)}
        return hidden, type(cache)(kept.get(self.fault, totals[:, :, -1]))

    def logits(self, hidden):
        logits = jnp.tanh(hidden / 4) @ self.table.T
        return logits[..., :-1] if self.fault == "narrow" else logits


def summer(fault="", **options):
    return Summer(np.random.default_rng(0).normal(size=(toys.VOCAB, WIDTH)).astype(np.float32), fault, **options)


def function(fn, **options):
    return from_function(fn, jnp.asarray(toys.trigram_table(toys.VOCAB)[0]), **options)


SOUND = {
    "recurrent": summer,
    "recurrent with an encoder": lambda: summer(decoder_start_token_id=0),
    "function with the fewest positions": lambda: toys.trigram(toys.trigram_table(5), max_positions=6),
    "function that bans a token": lambda: function(lambda table, tokens: table[tokens].at[..., 0].set(-jnp.inf)),
    "t5 in bfloat16": lambda: toys.transformer("t5", dtype="bfloat16", num_layers=1),
}

BROKEN = {
    "narrow logits": (lambda: summer("narrow"), r"shapes: .* need logits of \(3, 1, 12, 24\), got \(3, 1, 12, 23\)"),
    "NaN logits": (lambda: summer("NaN"), "shapes: .* not finite"),
    "cache without prompts": (lambda: summer("no batch axis"), r"shapes: init_cache .*Total\(float32\[1, 1, 8\]\)"),
    "cache changes dtype": (lambda: summer("changes dtype"), "shapes: a call turned .*float32.* into .*float16"),
    "looks ahead": (lambda: summer("looks ahead"), "causality"),
    "function looks ahead": (lambda: function(lambda table, tokens: table[jnp.roll(tokens, -1, 1)]), "causality"),
    "keeps nothing": (lambda: summer("keeps nothing"), "cache: tokens fed one at a time"),
    "wrong positions": (lambda: summer("counts from 0 in each call"), "cache: tokens fed one at a time"),
    "fork loses the prompt": (lambda: summer(cache_type=ForgetfulTotal), "cache: hypotheses that share"),
    "mixes hypotheses": (lambda: summer("mixes hypotheses"), "cache: hypotheses that share"),
    "does not follow": (lambda: summer(cache_type=DeafTotal), "beams"),
    "follows another prompt": (lambda: summer(cache_type=FirstPromptsTotal), "beams"),
    "ignores the mask": (lambda: summer("ignores the mask"), "padding: masked tokens after a prompt"),
    "ignores a step's mask": (lambda: summer("ignores a step's mask"), "padding: a step"),
    "NaN past the table": (lambda: summer("NaN past the table"), "padding: a step"),
    "source padding": (lambda: summer("reads the source's padding", decoder_start_token_id=0), "padding: .* a source"),
    "first row's positions": (lambda: summer("first row's positions"), "row independence"),
    "first source's mask": (lambda: summer("first source's mask", decoder_start_token_id=0), "row independence"),
    "dropout": (Dropping, r"training mode: a Dropout .* call model\.eval\(\)"),
    "does not place": (lambda: summer(cache_type=MisplacedTotal), "prefixes"),
    "does not share": (lambda: summer(cache_type=UnsharedTotal), "prefixes: after Cache.share_prefix"),
    "does not rewind": (lambda: summer(cache_type=StubbornTotal), "rewind"),
    "depends on the length": (lambda: summer(cache_type=ExpectantTotal), "length: .* set rope_switch_length"),
    "cannot grow": (lambda: Resizable(summer(cache_type=SwellingTotal)), "resizable cache: after"),
    "cannot be paged": (lambda: Shifted(toys.transformer(num_hidden_layers=1)), "resizable cache: in pages"),
    "compiles something else": (lambda: Hasty(summer()), "optional methods: call_compiled"),
    "NaN gradient": (
        lambda: function(lambda table, ids: jnp.where(table[ids] < 0, table[ids], jnp.sqrt(table[ids]))),
        r"gradients: .* not finite in \.params",
    ),
    "batch statistics": (lambda: function(lambda table, ids: table[ids] - table[ids].mean(0)), "row independence"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name):
    assert check_model(SOUND[name]()) is None


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_model_fails_the_check_that_concerns_it(name):
    make, message = BROKEN[name]
    with pytest.raises(AssertionError, match=f"^{message}"):
        check_model(make())


def test_the_tolerance_can_be_set():
    assert check_model(summer(cache_type=DeafTotal), tolerance=10) is None


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"must be a decode\.Model"):
        check_model(lambda tokens: tokens)
    with pytest.raises(ValueError, match="at least 6 positions, got 5"):
        check_model(toys.trigram(toys.trigram_table(5), max_positions=5))
    with pytest.raises(ValueError, match="tolerance must be 0 or more"):
        check_model(summer(), tolerance=-1)


def test_it_is_part_of_the_package():
    assert "testing" in jaxgen.__all__
