import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from support import toys
from support.oracles.searches import STRATEGIES, logprobs_along, next_logprobs

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.models import from_function

TABLE = toys.trigram_table(8)
TRIGRAM = toys.trigram(TABLE, max_positions=12)
PROMPTS = [[1], [2, 0, 4]]
TARGETS = [[5, 6, 7], [3]]


def assert_scores(scores, where, prompt, target):
    scores, along = jax.device_get(scores), logprobs_along(TABLE, prompt, target)
    mask = scores.mask[where]
    np.testing.assert_allclose(scores.logprobs[where][mask], along, atol=1e-5)
    np.testing.assert_allclose(scores.total_logprob[where], along.sum(), atol=1e-5)
    np.testing.assert_allclose(scores.perplexity[where], np.exp(-along.sum() / max(len(along), 1)), rtol=1e-5)
    np.testing.assert_array_equal(scores.token_scores, scores.logprobs)
    assert not scores.logprobs[where][~mask].any()


@pytest.mark.parametrize(
    ("targets", "target_mask", "mask"),
    [
        (TARGETS, None, [[1, 1, 1], [1, 0, 0]]),
        ([np.array(row) for row in TARGETS], None, [[1, 1, 1], [1, 0, 0]]),
        (np.array([[5, 6, 7], [3, -100, -100]]), None, [[1, 1, 1], [1, 0, 0]]),
        (np.array([[5, 6, 7], [99, 99, 3]]), [[1, 1, 1], [0, 0, 1]], [[1, 1, 1], [0, 0, 1]]),
        (jnp.array([[5, 0, 6, 7], [0, 3, 0, 0]]), [[1, 0, 1, 1], [0, 1, 0, 0]], [[1, 0, 1, 1], [0, 1, 0, 0]]),
    ],
    ids=["ragged", "arrays", "labels", "left_padded", "gaps"],
)
def test_forms_of_targets(targets, target_mask, mask):
    scores = decode.score(TRIGRAM, PROMPTS, targets, target_mask=target_mask)
    np.testing.assert_array_equal(scores.mask, mask)
    for row in range(2):
        assert_scores(scores, row, PROMPTS[row], TARGETS[row])


def test_flat_sequences_and_an_empty_target():
    assert_scores(decode.score(TRIGRAM, [1, 2], [4, 5]), 0, [1, 2], [4, 5])
    assert_scores(decode.score(TRIGRAM, [1, 2], [[]]), 0, [1, 2], [])


def test_the_last_target_takes_no_position():
    assert_scores(decode.score(TRIGRAM, [1, 2], [4] * 11), 0, [1, 2], [4] * 11)


def test_candidates():
    candidates = [[[5, 6, 7], [1], []], [[3], [4, 4], [0, 1]]]
    scores = decode.score(TRIGRAM, PROMPTS, candidates)
    assert scores.logprobs.shape == (2, 3, 3)
    for row, n in np.ndindex(2, 3):
        assert_scores(scores, (row, n), PROMPTS[row], candidates[row][n])


@pytest.mark.parametrize("side", ["left", "right"])
def test_with_no_targets_the_input_is_scored(side):
    rows = [[1, 2, 3, 4], [5, 6], [7]]
    scores = decode.score(TRIGRAM, **toys.padded(rows, side, filler=99))
    expected = toys.padded([[0] + [1] * (len(row) - 1) for row in rows], side)["input_ids"]
    np.testing.assert_array_equal(scores.mask, expected)
    for index, row in enumerate(rows):
        assert_scores(scores, index, row[:1], row[1:])


def test_is_greedy():
    greedy = [tokens for (tokens,) in decode.generate(TRIGRAM, PROMPTS, max_new_tokens=3).tolist()]
    candidates = [[tokens, tokens[:1], [*tokens[:2], (tokens[2] + 1) % 8]] for tokens in greedy]
    assert decode.score(TRIGRAM, PROMPTS, candidates).is_greedy.tolist() == [[True, True, False]] * 2


@pytest.mark.parametrize("kind", ["raw", "processed"])
def test_transform_logits_and_top_logprobs(kind):
    transform = tx.chain(tx.temperature([0.5, 2.0]), tx.suppress_tokens([6]))
    scores = decode.score(TRIGRAM, PROMPTS, TARGETS, transform=transform, return_logits=kind, top_logprobs=3)
    scores = jax.device_get(scores)
    for row, at in np.argwhere(scores.mask):
        raw, token = next_logprobs(TABLE, PROMPTS[row] + TARGETS[row][:at]), TARGETS[row][at]
        processed = np.where(np.arange(8) == 6, -np.inf, raw / [0.5, 2.0][row])
        np.testing.assert_allclose(scores.logits[row, at], raw if kind == "raw" else processed, atol=1e-5)
        np.testing.assert_allclose(scores.logprobs[row, at], raw[token], atol=1e-5)
        np.testing.assert_allclose(scores.token_scores[row, at], special.log_softmax(processed)[token], atol=1e-5)
        np.testing.assert_array_equal(scores.top_tokens[row, at], np.argsort(-raw)[:3])
        np.testing.assert_allclose(scores.top_logprobs[row, at], np.sort(raw)[:-4:-1], atol=1e-5)
    assert not scores.logits[~scores.mask].any()


class Restless(tx.Transform):
    """Its state depends on all that `update` is given."""

    def init(self, context):
        return 0.1 * context.length

    def update(self, tokens, token_scores, context):
        return 0.5 * context.state + token_scores + 0.1 * tokens + 0.01 * context.length * context.last_token

    def __call__(self, logits, context=None):
        return logits + jnp.sin(context.state[..., None] + jnp.arange(logits.shape[-1]))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("llama", "sample"), ("llama", "beam"), pytest.param("t5", "stochastic_beam", marks=pytest.mark.slow)],
)
def test_scoring_what_generate_returned(kind, name):
    model, inputs = toys.transformer(kind), toys.padded([[5, 6, 7, 8], [9], [10, 11]])
    options = {"transform": tx.chain(Restless(), tx.repetition_penalty(1.5)), "return_logits": "raw"}
    out = decode.generate(
        model, **inputs, max_new_tokens=10, strategy=STRATEGIES[name], key=jax.random.key(0), **options
    )
    scores = decode.score(model, **inputs, targets=out.tokens, target_mask=out.mask, **options)
    fields = ["logprobs", "total_logprob", "perplexity", "logits", "mask"] + ["token_scores"] * (name != "beam")
    toys.assert_same(*({field: getattr(result, field) for field in fields} for result in (scores, out)))


def test_under_jit_bad_rows_score_nan_and_the_others_are_right():
    prompts = toys.padded([[1], [], [8], [1], [1] * 10])
    targets, target_mask = toys.padded([[5, 6], [5], [5], [8], [1] * 4]).values()
    scores = jax.jit(decode.score)(TRIGRAM, **prompts, targets=targets, target_mask=target_mask)
    assert_scores(toys.row(scores, 0), 0, [1], [5, 6])
    assert np.isnan(np.asarray(scores.total_logprob)[1:]).all()
    assert not np.asarray(scores.is_greedy)[1:].any()


@pytest.mark.parametrize("kind", ["llama", pytest.param("t5", marks=pytest.mark.slow)])
def test_the_gradient_matches_finite_differences(kind):
    @jax.jit
    @jax.value_and_grad
    def loss(parameters):
        model, temperature = parameters
        transform = tx.chain(tx.suppress_tokens([2]), tx.temperature(temperature))
        candidates = [[[5, 6, 7], [1]], [[], [4, 4]]]
        scores = decode.score(model, **toys.padded(PROMPTS, filler=99), targets=candidates, transform=transform)
        return scores.total_logprob.sum() + scores.token_scores.sum()

    parameters = jax.device_get((toys.transformer(kind), np.float32(0.8)))
    leaves, structure = jax.tree.flatten(parameters)
    gradients = jax.tree.leaves(jax.device_get(loss(parameters)[1]))
    for index, gradient in enumerate(gradients):
        norm = np.linalg.norm(gradient)
        assert norm > 0
        step = 3e-3 * gradient / norm
        above, below = (
            float(loss(structure.unflatten([*leaves[:index], leaves[index] + sign * step, *leaves[index + 1 :]]))[0])
            for sign in (1, -1)
        )
        np.testing.assert_allclose((above - below) / 6e-3, norm, rtol=1e-2, atol=5e-3)


def wide(weights, tokens):
    return weights[tokens % 4]


def test_a_vocabulary_that_takes_several_chunks():
    weights = np.random.default_rng(0).normal(size=(4, 2**17)).astype(np.float32)
    tokens = np.random.default_rng(1).integers(0, 2**17, 145)
    scores = decode.score(from_function(wide, weights), tokens, transform=tx.frequency_penalty(0.0))
    expected = special.log_softmax(weights.astype(np.float64), axis=-1)[tokens[:-1] % 4, tokens[1:]]
    np.testing.assert_allclose(np.asarray(scores.logprobs)[0, 1:], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"targets": [[1]]}, ValueError, "targets has 1 rows for 2 prompts"),
        ({"targets": [[1], [8]]}, ValueError, r"targets\[1, 0\] is 8"),
        ({"targets": [[1.5], [2.0]]}, TypeError, "targets must hold integer token ids"),
        ({"targets": [[1], [1] * 11]}, ValueError, "in row 1, .* the model has 12"),
        ({"targets": np.ones((2, 1, 1, 1), int)}, ValueError, r"\[batch, n, length\]"),
        ({"targets": TARGETS, "target_mask": [[1], [1]]}, ValueError, "target_mask must have the shape of targets"),
        ({"target_mask": [[1], [1]]}, ValueError, "target_mask needs targets"),
        ({"transform": tx.temperature([1.0] * 3)}, ValueError, "3 values for 2 prompts"),
        ({"return_logits": True}, ValueError, "return_logits must be 'raw', 'processed' or None"),
    ],
)
def test_bad_input_raises_before_anything_compiles(arguments, error, message, compilations):
    with pytest.raises(error, match=message):
        decode.score(TRIGRAM, PROMPTS, **arguments)
    assert not compilations


def test_an_encoder_decoder_needs_targets():
    with pytest.raises(ValueError, match="an encoder-decoder needs targets"):
        decode.score(toys.transformer("t5"), PROMPTS)
