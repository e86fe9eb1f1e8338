import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from support import toys
from support.oracles.searches import assert_distributed, every_sequence

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.models import from_function

KEY = jax.random.key(0)


def test_sequences_follow_the_transformed_distribution():
    table = toys.trigram_table(5, scale=1.0)
    third_best = np.sort(table, axis=-1)[..., -3:-2]
    transformed = special.log_softmax(np.where(table >= third_best, table / 0.7, -np.inf), axis=-1)
    out = decode.generate(
        toys.trigram(table, eos_token_id=3),
        np.tile([1, 2], (100, 1)),
        max_new_tokens=3,
        strategy=decode.Sample(100),
        transform=tx.chain(tx.temperature(0.7), tx.top_k(3)),
        key=KEY,
    )
    totals = every_sequence(transformed, [1, 2], 3, ends=(3,))
    drawn = [tuple(tokens) for samples in out.tolist() for tokens in samples]
    assert_distributed(drawn, {tokens: math.exp(total) for tokens, total in totals.items()})
    np.testing.assert_allclose(np.ravel(out.scores), [totals[tokens] for tokens in drawn], atol=1e-5)


def unigram(logits, tokens):
    return jnp.broadcast_to(logits, (*tokens.shape, len(logits)))


def draw_from(logits):
    model = from_function(unigram, np.asarray(logits, np.float32))
    out = decode.generate(model, np.zeros((40, 1), int), max_new_tokens=16, strategy=decode.Sample(25), key=KEY)
    return np.asarray(out.tokens)


@pytest.mark.parametrize("case", ["plain", "far_from_zero", "empty_blocks", "only_the_last_block"])
def test_a_vocabulary_of_many_blocks(case):
    logits = np.random.default_rng(0).normal(0, 1, 333)
    logits += {"far_from_zero": -3000}.get(case, 0)
    logits[{"empty_blocks": slice(20, 200), "only_the_last_block": slice(328)}.get(case, slice(0))] = -np.inf
    assert_distributed(draw_from(logits).ravel().tolist(), dict(enumerate(special.softmax(logits))))


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["prompts", "siblings", "positions"])
def test_draws_are_independent(axis):
    tokens = np.moveaxis(draw_from(np.where(np.arange(333) % 100 == 0, 0, -np.inf)), axis, 0)
    pairs = stats.contingency.crosstab(tokens[:-1:2].ravel(), tokens[1::2].ravel()).count
    assert stats.chi2_contingency(pairs).pvalue > 1e-3


def sample(key, count=3, prompts=((1,), (1,))):
    model = toys.trigram(toys.trigram_table(8, scale=0.5))
    return decode.generate(model, prompts, max_new_tokens=12, strategy=decode.Sample(count), key=key).tolist()


def test_one_key_is_folded_with_the_row():
    keys = [jax.random.fold_in(KEY, row) for row in range(2)]
    assert sample(KEY) == sample(keys) == sample(jnp.stack(keys)) == sample(keys[::-1])[::-1]
    assert sample(KEY) != sample(jax.random.key(1))


def test_more_samples_leave_the_first_ones_alone():
    assert sample(KEY, count=1) == [samples[:1] for samples in sample(KEY)]


def test_raw_keys_draw_as_typed_ones():
    assert sample(jax.random.PRNGKey(0)) == sample(KEY)


def test_rbg_keys_do_not_tie_a_row_to_its_neighbours():
    keys = jax.random.split(jax.random.key(0, impl="rbg"))
    assert sample(keys) == sample(keys[::-1])[::-1]


def test_no_samples_is_an_error():
    with pytest.raises(ValueError, match="num_return_sequences must be at least 1, got 0"):
        decode.Sample(0)
