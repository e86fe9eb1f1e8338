"""What holds for every built-in transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracles import formulas
from support.transform_cases import (
    HYPOTHESES,
    PROMPTS,
    SETTINGS,
    arguments,
    assert_logits_equal,
    call,
    histories,
    per_prompt,
    random_logits,
    shared,
)

from jaxgen import transforms as tx

VOCAB = 20
every_transform = pytest.mark.parametrize("name", SETTINGS)
with_settings = pytest.mark.parametrize("name", [name for name in SETTINGS if SETTINGS[name]])


def by_formula(name, logits, rows):
    expected = np.empty(logits.shape)
    for prompt, n in np.ndindex(PROMPTS, HYPOTHESES):
        row = logits[prompt, n].astype(np.float64)
        expected[prompt, n] = getattr(formulas, name)(row, rows[prompt][n], *arguments(name, prompt))
    return expected


def with_bans(logits):
    banned = np.random.default_rng(2).random(logits.shape) < 0.4
    return np.where(banned, -np.inf, logits)


def test_every_exported_transform_has_cases():
    # These are in test_after.py, test_samplers.py and test_transcribe_parity.py.
    apart = {"after", "thinking_budget", "xtc", "whisper_timestamps"}
    assert set(tx.__all__) - {"Context", "Setup", "Transform", "chain", *apart} == set(SETTINGS)


@every_transform
def test_each_row_follows_the_formula_with_its_own_setting_and_its_unpadded_history(name):
    logits, past = random_logits(VOCAB), histories()
    for given in (logits, with_bans(logits)):
        expected = by_formula(name, given, past.rows)
        assert_logits_equal(call(per_prompt(name), given, past.context), expected)
    assert not np.array_equal(expected, given)


@pytest.mark.parametrize("name", ["source_repetition_penalty", "source_no_repeat_ngram"])
def test_a_decoders_source_is_its_prompt(name):
    logits, past = random_logits(VOCAB), histories(with_source=False)
    assert_logits_equal(call(per_prompt(name), logits, past.context), by_formula(name, logits, past.rows))


@every_transform
def test_a_row_with_every_token_banned_or_one_left_makes_no_nan(name):
    logits = random_logits(VOCAB)
    logits[:, ::2] = -np.inf
    logits[:, 1::2, :-1] = -np.inf
    result = np.asarray(call(per_prompt(name), logits, histories().context))
    assert not np.isnan(result).any()
    if name not in ("force_first", "force_last", "remove_invalid"):
        assert np.isneginf(result[np.isneginf(logits)]).all()


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "remove_invalid"])
@pytest.mark.parametrize("tokens", [slice(None), [0, 3, 4, 7, 10, 19, 1]], ids=["all", "some"])
def test_nan_is_not_hidden_and_stays_in_its_row(name, tokens):
    clean = random_logits(VOCAB)
    broken = clean.copy()
    broken[:, 0, tokens] = np.nan
    expected, result = (np.asarray(call(per_prompt(name), logits, histories().context)) for logits in (clean, broken))
    assert np.isnan(result[:, 0]).any(axis=-1).all()
    np.testing.assert_array_equal(result[:, 1:], expected[:, 1:])


def test_remove_invalid_leaves_only_finite_numbers():
    most = np.finfo(np.float32).max
    assert tx.remove_invalid()(jnp.array([np.nan, np.inf, -np.inf, -2])).tolist() == [0, most, -most, -2]


@every_transform
def test_logits_may_have_one_two_or_three_axes(name):
    history = histories().rows[0][3 if name not in ("force_first", "force_last", "suppress_at_start") else 0]
    logits = random_logits(VOCAB)[0, 0]
    expected = getattr(formulas, name)(logits.astype(np.float64), history, *arguments(name, 0))
    shapes = [((), ()), ((2,), (2,)), ((2, 3), (2,)), ((2, 3), ())]

    def result_for(transform, rows, context_rows):
        context = tx.Context.from_tokens(
            np.tile(history.tokens, (*context_rows, 1)),
            num_generated=len(history.generated),
            remaining=history.remaining,
            eos_token_ids=history.ends,
            source=history.source,
        )
        return transform(jnp.tile(logits, (*rows, 1)), context)

    results = jax.jit(lambda transform: [result_for(transform, *pair) for pair in shapes])(shared(name))
    for (rows, _), result in zip(shapes, results, strict=True):
        assert result.shape == (*rows, VOCAB)
        assert_logits_equal(result, np.tile(expected, (*rows, 1)))


@with_settings
def test_settings_for_another_number_of_prompts_are_refused(name):
    transform = per_prompt(name)
    transform.check(tx.Setup(VOCAB, (3,), PROMPTS))
    with pytest.raises(ValueError, match="has 4 values for 3 prompts"):
        transform.check(tx.Setup(VOCAB, (3,), 3))
    with pytest.raises(ValueError, match="one value per prompt"):
        transform.check(tx.Setup(VOCAB, (3,), None))
    for shape, message in [((3, 4, VOCAB), "4 values for 3 prompts"), ((PROMPTS,), "4 values for 1 prompts")]:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(lambda t, x: t(x, tx.Context.from_tokens([1])), transform, np.zeros(shape, np.float32))


@with_settings
def test_new_values_have_the_same_structure_and_so_do_not_recompile(name):
    def signature(transform):
        leaves, structure = jax.tree.flatten(transform)
        return structure, [jax.typeof(leaf) for leaf in leaves]

    assert all(signature(shared(name, prompt)) == signature(shared(name)) for prompt in range(1, PROMPTS))


def test_gradients_are_finite_beside_bans_and_match_finite_differences():
    logits, past = with_bans(random_logits(VOCAB)), histories()
    direction, weights = random_logits(VOCAB, seed=3), random_logits(VOCAB, seed=4)

    def total(values, xp):
        return (xp.where(abs(values) < 1e30, values, 0) * weights).sum()

    @jax.jit
    def gradients(transforms):
        return {name: jax.grad(lambda x, t=t: total(t(x, past.context), jnp))(logits) for name, t in transforms.items()}

    for name, gradient in gradients({name: per_prompt(name) for name in SETTINGS}).items():
        moved = [logits + step * direction.astype(np.float64) for step in (1e-7, -1e-7)]
        ahead, behind = (total(by_formula(name, values, past.rows), np) for values in moved)
        slope = (np.asarray(gradient) * direction).sum()
        np.testing.assert_allclose(slope, (ahead - behind) / 2e-7, rtol=1e-4, atol=1e-2, err_msg=name)


@pytest.mark.parametrize("name", ["temperature", "repetition_penalty", "source_repetition_penalty", "presence_penalty"])
def test_gradients_in_settings_are_finite_beside_bans(name):
    logits, past = with_bans(random_logits(VOCAB))[0], histories()
    context = jax.tree.map(lambda field: field if field.ndim == 1 else field[:1], past.context)

    def total(setting):
        return getattr(tx, name)(setting)(logits[None], context).sum(where=np.isfinite(logits))

    def expected(setting):
        rows = zip(logits.astype(np.float64), past.rows[0], strict=True)
        return np.sum([getattr(formulas, name)(*row, setting) for row in rows], where=np.isfinite(logits))

    assert jax.jit(jax.grad(total))(1.3) == pytest.approx((expected(1.3 + 1e-7) - expected(1.3)) / 1e-7, rel=1e-3)
