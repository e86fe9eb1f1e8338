"""When and why a hypothesis ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys
from support.oracles.searches import STRATEGIES

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.decode import FinishReason
from jaxgen.models import from_function
from jaxgen.models._checkpoints.random import random_model

STOP, LENGTH, ERROR, _ = FinishReason
KEY = jax.random.key(0)

COUNTING = np.broadcast_to(30 * np.roll(np.eye(8, dtype=np.float32), 1, axis=1), (8, 8, 8))
"""After a token comes the next id, all but surely."""

every_strategy = pytest.mark.parametrize("name", STRATEGIES)


def past(limits, context):
    return (context.last_token >= limits[:, None]) & (context.num_generated >= 2)


def count(name, prompts, table=COUNTING, limits=99, **arguments):
    """The first result of each prompt, and why it ended. Every strategy finds the same."""
    arguments = {"eos_token_id": (4, 6), "pad_token_id": 99, "strategy": STRATEGIES[name], "key": KEY, **arguments}
    rule = jax.tree_util.Partial(past, np.broadcast_to(limits, len(prompts)))
    out = jax.device_get(decode.generate(toys.trigram(table), prompts, stop_when=rule, **arguments))
    np.testing.assert_array_equal(out.mask, np.arange(out.mask.shape[-1]) < out.lengths[..., None])
    assert (out.tokens[~out.mask] == 99).all()
    assert not out.logprobs[~out.mask].any() and not out.token_scores[~out.mask].any()
    assert not any(np.isnan(field).any() for field in jax.tree.leaves(out))
    return [(results[0], reason) for results, reason in zip(out.tolist(), out.finish_reason[:, 0], strict=True)]


@every_strategy
def test_any_end_id_stops_a_row_even_as_the_first_or_last_token(name):
    expected = [([4], STOP), ([5, 6], STOP), ([2, 3, 4], STOP), ([1, 2, 3], LENGTH)]
    assert count(name, [[3], [4], [1], [0]], max_new_tokens=3) == expected


@every_strategy
def test_budgets_of_one_and_zero(name):
    prompts = [[3], [4], [1], [0]]
    assert count(name, prompts, max_new_tokens=1) == [([4], STOP), ([5], LENGTH), ([2], LENGTH), ([1], LENGTH)]
    assert count(name, prompts, max_new_tokens=0) == [([], LENGTH)] * 4


@every_strategy
def test_max_length_counts_each_rows_own_prompt(name):
    prompts = [[6], [6] * 2, [6] * 3, [6] * 4]
    assert count(name, prompts, max_length=5) == [([7, 0, 1, 2][:n], LENGTH) for n in (4, 3, 2, 1)]
    assert count(name, prompts, max_length=5, max_new_tokens=2) == [([7, 0][:n], LENGTH) for n in (2, 2, 2, 1)]


@every_strategy
@pytest.mark.parametrize("poison", ["all banned", "one NaN", "all NaN"])
def test_a_row_that_cannot_go_on_ends_and_the_others_do_not(name, poison):
    table = np.where(COUNTING > 0, 0, -np.inf).astype(np.float32)
    table[:, 1, slice(1) if poison == "one NaN" else slice(None)] = -np.inf if poison == "all banned" else np.nan
    expected = [([], ERROR), ([0, 1], ERROR), ([3, 4], STOP), ([7, 0, 1], LENGTH)]
    assert count(name, [[1], [7], [2], [6]], table, max_new_tokens=3) == expected


@every_strategy
def test_an_infinite_logit_is_taken(name):
    table = np.where(COUNTING > 0, np.inf, 0).astype(np.float32)
    assert count(name, [[2]] * 4, table, max_new_tokens=3) == [([3, 4], STOP)] * 4


@pytest.mark.parametrize(
    "transform", [tx.chain(tx.top_k(2), tx.top_p(0.5)), tx.temperature(0)], ids=["truncation", "temperature"]
)
def test_a_transform_does_not_hide_nan(transform):
    table = COUNTING.copy()
    table[:, 1, 0] = table[:, 5] = np.nan
    found = count("greedy", [[7], [4], [2]], table, max_new_tokens=3, transform=transform)
    assert found == [([0, 1], ERROR), ([5], ERROR), ([3, 4], STOP)]


@pytest.mark.parametrize("name", ["sample", "beam"])
def test_nan_in_one_hypothesis_does_not_reach_its_siblings_through_the_cache(name):
    model, prompts = toys.transformer(), [[5, 6], [7]]

    def run(model):
        strategy = decode.Sample(8) if name == "sample" else decode.Beam(4, 4)
        return jax.device_get(decode.generate(model, prompts, max_new_tokens=6, strategy=strategy, key=KEY))

    clean = run(model)
    token = next(token for token in clean.tolist()[0][1] if token not in (0, 5, 6, 7, toys.EOS))
    poisoned = jax.tree.map(np.array, model)
    poisoned.embedding.weight.get_value()[token] = np.nan
    out = run(poisoned)
    assert not any(np.isnan(field).any() for field in jax.tree.leaves(out))
    assert not (out.tokens[..., :-1] == token)[out.mask[..., 1:]].any()
    if name == "beam":
        assert (out.finish_reason != ERROR).all()
        return
    hit = ((clean.tokens == token) & clean.mask)[..., :-1].any(axis=-1)
    assert hit[0].any() and not hit[0].all()
    np.testing.assert_array_equal(out.finish_reason == ERROR, hit)
    toys.assert_same(*jax.tree.map(lambda field: field[~hit], [out, clean]))


def test_a_minimum_length_bans_every_end_id():
    table = COUNTING + np.isin(np.arange(8), (4, 6)) * np.float32(50)
    expected = [([1, 2, 3, 4], STOP)]
    assert count("beam", [[0]], table, max_new_tokens=4, transform=tx.min_new_tokens(3)) == expected


@every_strategy
def test_stop_when_sees_the_new_token(name):
    found = count(name, [[0]] * 4, max_new_tokens=4, limits=[0, 3, 4, 99], eos_token_id=(6, 7))
    assert found == [([1, 2], STOP), ([1, 2, 3], STOP), ([1, 2, 3, 4], STOP), ([1, 2, 3, 4], LENGTH)]


def test_the_default_pad_is_the_models_else_its_first_end_id_else_zero():
    def filler(**options):
        out = decode.generate(toys.trigram(COUNTING, **options), [[3], [3, 3]], max_length=3)
        return np.asarray(out.tokens)[1, 0, -1]

    assert [filler(eos_token_id=(6, 2), pad_token_id=1), filler(eos_token_id=(6, 2)), filler()] == [1, 6, 0]


def test_an_explicit_max_length_wins_over_the_checkpoints_max_new_tokens(monkeypatch):
    model = toys.trigram(COUNTING)
    monkeypatch.setattr(type(model), "generation_config", {"max_new_tokens": 3})
    assert decode.generate(model, [1, 2], generation_config={}).lengths.tolist() == [[3]]
    for arguments in ({"max_length": 20, "generation_config": {}}, {"generation_config": {"max_length": 20}}):
        assert decode.generate(model, [1, 2], **arguments).lengths.tolist() == [[18]]


def test_the_position_table_may_be_filled_exactly_and_not_passed():
    model, prompts = toys.transformer("gpt2"), [[5, 6] * 25, [7]]
    with pytest.raises(ValueError, match=r"in row 0, .* 61 positions, and the model has 60"):
        decode.generate(model, prompts, max_new_tokens=11)
    out = decode.generate(model, prompts, max_length=60, eos_token_id=())
    assert out.lengths.tolist() == [[10], [59]]
    scores = decode.score(model, prompts, out.tokens, target_mask=out.mask)
    np.testing.assert_allclose(out.logprobs, scores.logprobs, atol=1e-4, equal_nan=False)


def test_a_model_with_no_table_warns_past_its_trained_length_and_goes_on():
    model = toys.transformer(max_position_embeddings=8)
    with pytest.warns(UserWarning, match="9 positions, past the 8") as caught:
        out = decode.generate(model, [5], max_new_tokens=8, eos_token_id=())
    assert out.lengths.tolist() == [[8]]
    assert [warning.filename for warning in caught] == [__file__]


def huge_vocabulary(params, tokens):
    return jnp.zeros((*tokens.shape, 10**6))


@pytest.mark.filterwarnings("ignore:.*past the")
@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (toys.transformer, {"max_new_tokens": 10**9}),
        (toys.transformer, {"max_length": 10**30}),
        (lambda: from_function(huge_vocabulary, None), {"max_new_tokens": 10**5, "return_logits": "raw"}),
        (lambda: random_model(toys.config("llama", head_dim=4096)), {"max_new_tokens": 10**5}),
    ],
    ids=["tokens", "past_int64", "logits", "cache"],
)
def test_a_request_that_cannot_fit_is_refused_with_its_size(model, arguments, compilations):
    model = model()
    compilations.clear()
    with pytest.raises(ValueError, match=r"would need at least [\d,.]+ GiB"):
        decode.generate(model, [[5]] * 256, **arguments)
    assert not compilations
