"""What a training loop asks of `score`: masks, a run's settings, entropy and a reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from support import toys
from support.oracles.searches import logprobs_along, next_logprobs

from jaxgen import decode
from jaxgen import transforms as tx

TABLE, OTHER = toys.trigram_table(8), toys.trigram_table(8, seed=1)
MODEL, REFERENCE = toys.trigram(TABLE, max_positions=12), toys.trigram(OTHER, max_positions=8)
PROMPTS, TARGETS, SCORED = [[1], [2, 0, 4]], [[5, 6, 7], [3, 1]], [[1, 0, 1], [0, 1]]
KEY = jax.random.key(0)


@pytest.mark.parametrize("dtype", [int, bool, float])
def test_masked_targets_are_read_and_not_scored(dtype):
    marks = [np.array(row, dtype).tolist() for row in SCORED]
    scores = jax.device_get(decode.score(MODEL, PROMPTS, TARGETS, score_mask=marks))
    assert scores.mask.tolist() == [[True, False, True], [False, True, False]]
    for row, target in enumerate(TARGETS):
        expected = logprobs_along(TABLE, PROMPTS[row], target) * SCORED[row]
        np.testing.assert_allclose(scores.logprobs[row, : len(target)], expected, atol=1e-5)
        np.testing.assert_allclose(scores.total_logprob[row], expected.sum(), atol=1e-5)
        np.testing.assert_allclose(scores.perplexity[row], np.exp(-expected.sum() / sum(SCORED[row])), rtol=1e-5)


def test_a_traced_score_mask_with_no_targets():
    best = TABLE[5, 6].argmax()
    assert TABLE[1, 5].argmax() != 6
    ids, marks = np.array([[1, 5, 6, best]]), np.array([[1, 0, 0, 1]])
    scores = jax.jit(decode.score)(MODEL, ids, score_mask=marks)
    np.testing.assert_allclose(scores.logprobs, [[0, 0, 0, TABLE[5, 6, best]]], atol=1e-5)
    assert scores.is_greedy.item()


def test_an_ignored_label_between_targets_leaves_the_context_with_a_warning():
    with pytest.warns(UserWarning, match="pass score_mask"):
        scores = decode.score(MODEL, [1], [5, -100, 7])
    np.testing.assert_allclose(scores.total_logprob, logprobs_along(TABLE, [1], [5, 7]).sum(), atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_ignored_labels_at_the_ends_do_not_warn():
    assert decode.score(MODEL, [1], [-100, 5, 7, -100]).mask.tolist() == [[False, True, True, False]]


def test_transforms_see_the_given_end_ids():
    uniform = toys.trigram(np.zeros((4, 4, 4), np.float32), eos_token_id=0)
    settings = {"eos_token_id": [0, 2], "transform": tx.min_new_tokens(3)}
    scores = decode.score(uniform, [1], [1, 3, 1, 2], **settings)
    np.testing.assert_allclose(scores.token_scores, -np.log([[2, 2, 2, 4]]), atol=1e-6)


SAMPLING = {"do_sample": True, "num_return_sequences": 4, "temperature": 0.7, "top_k": 5, "repetition_penalty": 1.4}


@pytest.mark.parametrize(
    "config",
    [
        {**SAMPLING, "max_new_tokens": 6, "min_new_tokens": 2, "forced_eos_token_id": 2},
        {**SAMPLING, "max_length": 7, "min_length": 4, "forced_eos_token_id": 2},
        {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.4, "max_new_tokens": 5},
    ],
    ids=["max_new_tokens", "max_length", "beams"],
)
def test_the_settings_of_a_run_give_back_its_token_scores(config):
    prompts = [*PROMPTS, [3, 3], [5], [7, 1]]  # Five rows, which are padded to six.
    settings = {"generation_config": config, "eos_token_id": [0, 2], "transform": tx.suppress_tokens([6])}
    out = decode.generate(MODEL, prompts, key=KEY, **settings)
    scores = decode.score(MODEL, prompts, out.tokens, target_mask=out.mask, **settings)
    assert np.abs(np.asarray(out.token_scores) - out.logprobs).max() > 0.1
    np.testing.assert_allclose(scores.token_scores, out.token_scores, atol=1e-5)


def test_one_budget_for_each_prompt():
    def greedy(prompt, budget):
        return prompt if not budget else greedy([*prompt, int(next_logprobs(TABLE, prompt).argmax())], budget - 1)

    prompts, budgets = [*PROMPTS, [3, 3]], [5, 0, 2]
    expected = [[greedy(prompt, budget)[len(prompt) :]] for prompt, budget in zip(prompts, budgets, strict=True)]
    out = decode.generate(MODEL, prompts, max_new_tokens=budgets)
    assert out.tokens.shape == (3, 1, 5)
    assert out.tolist() == expected
    assert (np.asarray(out.finish_reason) == decode.FinishReason.LENGTH).all()
    assert decode.stream(MODEL, prompts, max_new_tokens=np.array(budgets)).result().tolist() == expected
    compiled = jax.jit(lambda inputs: decode.generate(MODEL, **inputs, max_new_tokens=budgets))
    assert compiled(toys.padded(prompts)).tolist() == expected


@pytest.mark.parametrize(
    ("budgets", "message"),
    [([3], "1 values for 2 prompts"), ([3, -1], "max_new_tokens"), ([], "max_new_tokens"), ([1, 10], "in row 1")],
)
def test_bad_budgets(budgets, message):
    with pytest.raises((TypeError, ValueError), match=message):
        decode.generate(MODEL, PROMPTS, max_new_tokens=budgets)


@pytest.mark.parametrize("start", [[], [7, 3]], ids=["alone", "after_a_prefix"])
def test_entropy_and_kl_by_brute_force(start):
    transform = tx.chain(tx.suppress_tokens([2]), tx.temperature(0.5))
    options = {"entropy": True, "reference": REFERENCE, "prefix": decode.prefill(MODEL, [start]) if start else None}
    scores = jax.device_get(decode.score(MODEL, PROMPTS, TARGETS, score_mask=SCORED, transform=transform, **options))
    for row, at in np.argwhere(scores.mask):
        own, other = (next_logprobs(table, start + PROMPTS[row] + TARGETS[row][:at]) for table in (TABLE, OTHER))
        np.testing.assert_allclose(scores.entropy[row, at], stats.entropy(np.exp(np.delete(own, 2) / 0.5)), atol=1e-5)
        np.testing.assert_allclose(scores.kl[row, at], special.rel_entr(np.exp(own), np.exp(other)).sum(), atol=1e-5)
        np.testing.assert_allclose(scores.reference_logprobs[row, at], other[TARGETS[row][at]], atol=1e-5)
    assert scores.mask.sum() == 3
    assert not any(field[~scores.mask].any() for field in (scores.entropy, scores.kl, scores.reference_logprobs))


def test_gradients_are_finite_beside_bans_and_do_not_reach_the_reference():
    table, other = TABLE.copy(), OTHER.copy()
    table[..., 2] = other[..., 2] = -np.inf
    other[1, 5, 4] = -np.inf  # The KL is infinite here, at a position that is not scored.

    def scored(table, other, temperature, marks):
        transform = tx.chain(tx.suppress_tokens([6]), tx.top_k(6), tx.temperature(temperature))
        options = {"transform": transform, "entropy": True, "reference": toys.trigram(other), "score_mask": marks}
        scores = decode.score(toys.trigram(table), [1], jnp.array([5, 6, 7]), **options)
        return (scores.entropy + scores.kl + scores.reference_logprobs).sum()

    loss = jax.jit(jax.value_and_grad(scored, (0, 1, 2)))
    value, (own, theirs, by_temperature) = jax.device_get(loss(table, other, 0.8, np.array([1, 0, 1])))
    assert np.isfinite([value, by_temperature, own.sum()]).all()
    assert own.any() and by_temperature and not theirs.any()
    assert loss(table, other, 0.8, np.array([1, 1, 1]))[0] == np.inf


def test_under_jit_a_row_that_is_too_long_for_the_reference_scores_nan():
    run = jax.jit(lambda inputs: decode.score(MODEL, **inputs, targets=[[5, 6]] * 2, reference=REFERENCE))
    assert np.isnan(run(toys.padded([[1], [1] * 8])).kl).tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"score_mask": [[1, 0, 1], [1]]}, ValueError, "score_mask must have the shape of targets, row by row"),
        ({"score_mask": [[1, 0, 2], [1, 1]]}, ValueError, "score_mask must hold only 0 and 1"),
        ({"eos_token_id": 8}, ValueError, "eos_token_id"),
        ({"entropy": "yes"}, TypeError, "entropy must be True or False"),
        ({"reference": "gpt2"}, TypeError, "reference must be a decode.Model"),
        ({"reference": toys.trigram(toys.trigram_table(4))}, ValueError, "its vocab_size is 4, and not 8"),
        ({"reference": toys.trigram(OTHER, max_positions=3)}, ValueError, "for the reference, .* 4 positions"),
    ],
)
def test_bad_input_raises_before_anything_compiles(arguments, error, message, compilations):
    with pytest.raises(error, match=message):
        decode.score(MODEL, PROMPTS, TARGETS, **arguments)
    assert not compilations


@pytest.mark.parametrize("rule", [tx.top_k(2), tx.top_p(0.3), tx.typical(0.3)])
def test_a_truncation_keeps_what_was_sampled_and_a_ban_does_not(rule):
    table = toys.trigram_table(8)
    rules, every = tx.chain(tx.suppress_tokens([7]), rule), np.arange(8)
    scores = decode.score(toys.trigram(table), [[1, 2]], every[None, :, None], transform=rules, sampled=True)
    logits = np.where(every == 7, -np.inf, table[1, 2])
    kept = np.isfinite(rule(jnp.asarray(logits)))
    assert kept.sum() < 7
    expected = [logits[token] - np.logaddexp.reduce(logits[kept | (every == token)]) for token in every]
    np.testing.assert_allclose(scores.token_scores[0, :, 0], expected, atol=1e-5)


@pytest.mark.slow
def test_samples_in_bfloat16_score_with_ratios_near_one():
    model, prompts = toys.transformer(dtype="bfloat16"), [[5, 6, 7], [8]]
    settings = {"generation_config": {"do_sample": True, "top_k": 8, "top_p": 0.9}, "eos_token_id": ()}
    run = decode.generate(
        model, prompts, max_new_tokens=32, strategy=decode.Sample(16), key=jax.random.key(0), **settings
    )
    # Another dtype moves the cuts much as another order of sums does, and does so on any machine.
    exact = toys.transformer()
    assert np.isneginf(decode.score(exact, prompts, run.tokens, **settings).token_scores).any()
    for scorer in (model, exact):
        again = decode.score(scorer, prompts, run.tokens, sampled=True, **settings).token_scores
        assert np.isfinite(again).all()
        assert abs(np.exp(again - run.token_scores).mean() - 1) < 0.02
