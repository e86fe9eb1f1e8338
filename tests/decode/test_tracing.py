"""`generate` inside the caller's own transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys
from support.oracles.searches import STRATEGIES

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.decode import FinishReason

TABLE = toys.trigram_table(8)
TRIGRAM = toys.trigram(TABLE, eos_token_id=3, max_positions=12)
KEY = jax.random.key(0)


def test_under_jit_everything_but_shapes_may_be_traced():
    def run(model, inputs, temperature, penalty, key):
        strategy = decode.Beam(2, 2, length_penalty=penalty, do_sample=True)
        return decode.generate(
            model, **inputs, max_length=10, strategy=strategy, transform=tx.temperature(temperature), key=key
        )

    arguments = TRIGRAM, toys.padded([[5], [6, 7, 1]], filler=99), np.array([0.5, 2.0]), 0.5, KEY
    toys.assert_same(jax.jit(run)(*arguments), run(*arguments))
    assert "callback" not in str(jax.make_jaxpr(run)(*arguments))


@pytest.mark.parametrize("name", ["sample", "beam", "stochastic_beam"])
def test_under_jit_bad_rows_end_and_the_others_go_on(name):
    @jax.jit
    def run(inputs):
        return decode.generate(TRIGRAM, **inputs, max_new_tokens=5, strategy=STRATEGIES[name], key=KEY)

    out = jax.device_get(run(toys.padded([[1, 2], [], [8], [2, -1], [1] * 13, [1] * 10, [1] * 12])))
    toys.assert_same(toys.row(out, 0), toys.row(run(toys.padded([[1, 2]] * 7, width=13)), 0))
    assert (out.finish_reason[1:5] == FinishReason.ERROR).all() and not out.lengths[1:5].any()
    assert out.lengths[5].max() <= 2 and out.finish_reason[5, 0] != FinishReason.ERROR
    assert not out.lengths[6].any() and out.finish_reason[6, 0] == FinishReason.LENGTH
    assert not any(np.isnan(field).any() for field in jax.tree.leaves(out))


def test_under_jit_max_length_alone_sets_the_shape():
    run = functools.partial(decode.generate, TRIGRAM, max_length=9)
    assert jax.eval_shape(run, np.ones((2, 4), int)).tokens.shape == (2, 1, 8)


def test_a_traced_budget_is_refused():
    with pytest.raises(TypeError, match="max_new_tokens sets a shape"):
        jax.jit(lambda budget: decode.generate(TRIGRAM, [1], max_new_tokens=budget))(3)


def test_vmap_over_models_prompts_and_keys():
    def run(model, ids, key):
        return decode.generate(model, ids, max_new_tokens=8, strategy=STRATEGIES["beam_sample"], key=key)

    models = [toys.transformer(seed=n, num_hidden_layers=1) for n in (0, 1)]
    cases = [(model, np.array([[1, 2 + n], [4, 5]]), jax.random.key(n)) for n, model in enumerate(models)]
    mapped = jax.vmap(run)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *cases))
    expected = [run(*case) for case in cases]
    toys.assert_same(mapped, jax.tree.map(lambda *leaves: np.stack(leaves), *expected))
    assert mapped.tolist() == [one.tolist() for one in expected]


def test_scan_feeds_one_result_to_the_next():
    def turn(ids, _):
        tokens = decode.generate(TRIGRAM, ids, max_new_tokens=2, eos_token_id=()).tokens[:, 0]
        return tokens, tokens

    ids = np.array([[1, 2], [4, 5]], np.int32)
    _, turns = jax.lax.scan(turn, ids, length=3)
    whole = decode.generate(TRIGRAM, ids, max_new_tokens=6, eos_token_id=())
    np.testing.assert_array_equal(np.concatenate(np.asarray(turns), axis=1), np.asarray(whole.tokens)[:, 0])


def test_inside_a_loss_no_gradient_flows_through_it():
    def sample(table):
        return decode.generate(toys.trigram(table), [1, 2], max_new_tokens=4, strategy=decode.Sample(3), key=KEY)

    def weighted(table, out):
        return (out.total_logprob * decode.score(toys.trigram(table), [1, 2], out.tokens).total_logprob).sum()

    inside = jax.jit(jax.grad(lambda table: weighted(table, sample(table))))(TABLE)
    outside = jax.jit(jax.grad(weighted))(TABLE, sample(TABLE))
    assert np.abs(outside).max() > 1
    np.testing.assert_allclose(inside, outside, atol=1e-4)


def test_no_gradient_flows_through_what_a_transform_closes_over():
    def loss(bias):
        out = decode.generate(TRIGRAM, [1], max_new_tokens=3, transform=lambda logits, context: logits + bias)
        return out.scores.sum() + bias.sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(np.zeros(8, np.float32)), 1)


@pytest.mark.parametrize("name", STRATEGIES)
def test_results_stay_32_bit_in_64_bit_mode(name):
    def run(model):
        out = decode.generate(model, [1], max_new_tokens=3, strategy=STRATEGIES[name], key=KEY, top_logprobs=2)
        return out, decode.score(model, [1], out.tokens)

    with jax.enable_x64():
        results = jax.eval_shape(run, toys.transformer())
    assert {leaf.dtype.name for leaf in jax.tree.leaves(results)} == {"bool", "int32", "float32"}
