"""A constraint in every kind of run, on a vocabulary small enough for brute force."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys
from support.text.constrained import least_budget, text_of, toy_tokenizer

from jaxgen import constraints, decode
from jaxgen import transforms as tx

PIECES = ["a", "b", "c", "ab", "bca"]
WORDS = toy_tokenizer(*PIECES)
END, SPARE = 0, len(WORDS)  # The model has one id more than the tokenizer.
TABLE = toys.trigram_table(SPARE + 1, seed=3)
MODEL = toys.trigram(TABLE, eos_token_id=END)
PATTERN = "(ab|c)+ca{1,2}"
PROMPTS = [[1, 2], [4, 3]]
KEY = jax.random.key(0)
STOP, LENGTH, ERROR, _ = decode.FinishReason


@functools.cache
def regex(pattern=PATTERN):
    return constraints.regex(WORDS, pattern)


def valid_sequences(budget, pattern=PATTERN):
    """Every result that a run may give: a match and the end token, or a match that takes the whole budget."""
    sequences = (s for size in range(budget + 1) for s in itertools.product(range(1, SPARE), repeat=size))
    matches = (s for s in sequences if re.fullmatch(pattern, "".join(PIECES[token - 1] for token in s)))
    return {(*s, END)[:budget] for s in matches}


def logprob(prompt, tokens):
    row = [*prompt, *tokens]
    return sum(TABLE[row[at], row[at + 1], row[at + 2]] for at in range(len(tokens)))


def results(out):
    """Every result but the spare slots of a beam search."""
    real = np.isfinite(out.scores).ravel()
    assert real.any()
    assert (np.ravel(out.finish_reason)[real] != ERROR).all()
    return [tuple(tokens) for tokens in itertools.compress(itertools.chain(*out.tolist()), real)]


def sample(constraint, budget, **options):
    options = {"strategy": decode.Sample(1000), "transform": tx.chain(constraint, tx.temperature(100.0)), **options}
    return decode.generate(MODEL, PROMPTS, max_new_tokens=budget, key=KEY, **options)


@pytest.mark.parametrize(
    ("pattern", "budget"), [(PATTERN, 2), (PATTERN, 3), (PATTERN, 4), ("(abc)*", 3), ("[ab]{5}|c", 3)]
)
def test_sampling_reaches_every_valid_result_and_no_other(pattern, budget):
    out = sample(regex(pattern), budget)
    assert set(results(out)) == valid_sequences(budget, pattern)
    ends = np.array([tokens[-1] == END for tokens in results(out)])
    is_uncut = [one == other for one, other in zip(results(out), results(sample(regex(pattern), 32)), strict=True)]
    np.testing.assert_array_equal(np.ravel(out.finish_reason), np.where(ends & is_uncut, STOP, LENGTH))


@pytest.mark.parametrize("budget", [2, 3, 5])
def test_a_wide_beam_ranks_the_matches_as_brute_force_does(budget):
    strategy = decode.Beam(128, num_return_sequences=5, length_penalty=0.0, early_stopping="never")
    out = decode.generate(MODEL, PROMPTS, max_new_tokens=budget, strategy=strategy, transform=regex())
    for index, prompt in enumerate(PROMPTS):
        best = sorted(valid_sequences(budget), key=lambda tokens: -logprob(prompt, tokens))[:5]
        assert results(toys.row(out, index)) == best
        np.testing.assert_allclose(out.scores[index, : len(best)], [logprob(prompt, s) for s in best], rtol=1e-5)


STRATEGIES = {
    "greedy": decode.Greedy(),
    "beam": decode.Beam(3, num_return_sequences=3),
    "beam sampling": decode.Beam(3, num_return_sequences=3, do_sample=True),
    "diverse": decode.DiverseBeam(4, 2, 1.0, num_return_sequences=4),
    "stochastic": decode.StochasticBeam(4),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_in_a_chain(name):
    transform = tx.chain(tx.repetition_penalty(1.3), regex(), tx.top_k(2))
    for budget in range(2, 7):
        out = sample(regex(), budget, strategy=STRATEGIES[name], transform=transform)
        assert set(results(out)) <= valid_sequences(budget)
        assert np.isfinite(out.scores[:, 0]).all()


def test_a_config_truncates_after_the_constraint():
    config = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.2}
    out = sample(regex(), 5, strategy=None, generation_config=config)
    assert set(results(out)) <= valid_sequences(5)


def test_two_constraints_in_a_chain_each_keep_their_state():
    out = sample(tx.chain(regex("[abc]*"), regex()), 3)
    assert set(results(out)) == valid_sequences(3)


def test_stream_gives_what_generate_gives():
    options = {"max_new_tokens": 6, "strategy": STRATEGIES["beam"], "transform": regex()}
    stream = decode.stream(MODEL, PROMPTS, **options)
    assert len(list(stream)) > 1
    toys.assert_same(stream.result(), decode.generate(MODEL, PROMPTS, **options))


def test_under_jit_as_an_argument_and_built_inside():
    @jax.jit
    def run(constraint, lengths):
        mask = jnp.arange(5) < lengths[:, None]
        return decode.generate(MODEL, jnp.ones((2, 5), int), attention_mask=mask, max_length=6, transform=constraint)

    out = run(regex(), jnp.array([2, 5]))
    assert tuple(out.tolist()[0][0]) in valid_sequences(4)
    # A budget that is unknown on the host cannot raise.
    assert (out.finish_reason[1, 0], out.lengths[1, 0]) == (ERROR, 0)
    with pytest.raises(ValueError, match="allow at least 2"):
        jax.jit(lambda ids: decode.generate(MODEL, ids, max_new_tokens=1, transform=constraints.regex(WORDS, PATTERN)))(
            jnp.array(PROMPTS)
        )


def test_another_constraint_does_not_recompile(compilations):
    sample(regex(), 9)
    compilations.clear()
    assert {text_of(WORDS, list(t)) for t in results(sample(constraints.choice(WORDS, ["cab", "b"]), 9))} == {
        "cab",
        "b",
    }
    assert {len(text_of(WORDS, list(t))) for t in results(sample(regex("[abc]{20,900}"), 9))} <= set(range(20, 28))
    assert compilations == []


def test_scoring_bans_exactly_what_cannot_match_and_ignores_filler():
    sequences = [s for size in range(1, 5) for s in itertools.product(range(SPARE + 1), repeat=size)]
    targets = toys.padded(sequences, filler=99)
    scores = decode.score(
        MODEL, [1, 2], targets["input_ids"][None], target_mask=targets["attention_mask"][None], transform=regex()
    ).token_scores[0]
    assert not np.isnan(scores).any()
    starts = {s[:size] for s in valid_sequences(7) for size in range(1, 5)}
    starts |= {(*s, END) for s in starts if len(s) < 4 and s[-1] == END}
    assert set(itertools.compress(sequences, np.isfinite(scores).all(axis=-1))) == starts


def test_scoring_is_renormalised_and_differentiable():
    def total(table):
        model = toys.trigram(table, eos_token_id=END)
        return decode.score(model, [1, 2], [[[2, END], [3, END]]], transform=regex("b|c")).token_scores.sum(axis=-1)[0]

    first, gradient = jax.jit(jax.value_and_grad(lambda table: total(table)[0]))(TABLE)
    share = jax.nn.softmax(TABLE[1, 2, 2:4])
    expected = np.zeros_like(TABLE)
    expected[1, 2, 2:4] = share[1], -share[1]
    np.testing.assert_allclose(first, np.log(share[0]), rtol=1e-5)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


@pytest.mark.parametrize("pattern", [PATTERN, "(abc){3}", "c{4}|(bca){3}", "a?"])
def test_the_least_budget_is_that_of_brute_force(pattern):
    assert least_budget(regex(pattern)) == next(budget for budget in range(9) if valid_sequences(budget, pattern))


def test_too_small_a_budget_names_the_prompt():
    with pytest.raises(ValueError, match=r"takes 2 tokens, but the budget for prompt 1 is 1: allow at least 2 new"):
        decode.generate(MODEL, [[1], [1, 2, 3]], max_length=4, transform=regex())


def test_the_end_ids_are_those_of_the_run():
    out = sample(regex("a+"), 2, eos_token_id=[SPARE, 3])
    assert set(results(out)) == {(1, 1), (1, 3), (1, SPARE)}


def test_an_end_id_is_never_text():
    out = sample(regex("[ac]{2}"), 3, eos_token_id=[END, 3])
    assert set(results(out)) == {(1, 1, END), (1, 1, 3)}
    with pytest.raises(ValueError, match=r"eos_token_id=\[0, 3\] holds a token that the constraint needs as text"):
        sample(regex("ac"), 3, eos_token_id=[END, 3])


def test_with_no_end_id_the_text_still_matches():
    out = sample(regex(), 4, eos_token_id=())
    assert all(re.fullmatch(PATTERN, text_of(WORDS, tokens)) for tokens in itertools.chain(*out.tolist()))
    np.testing.assert_array_equal(out.finish_reason, np.where(out.lengths == 4, LENGTH, ERROR))


def test_a_tokenizer_with_more_text_than_the_model_has_ids():
    with pytest.raises(ValueError, match="has text at id 7, but the model's ids are 0 to 6"):
        sample(constraints.regex(toy_tokenizer(*"abcdefg"), "a"), 3)


def test_called_without_its_state():
    with pytest.raises(ValueError, match="a constraint has state"):
        sample(lambda logits, context: regex()(logits, context), 3)


def test_an_encoder_decoder():
    model = toys.transformer("t5", vocab_size=SPARE + 1, eos_token_id=END)
    out = decode.generate(model, PROMPTS, max_new_tokens=4, strategy=decode.Sample(32), transform=regex(), key=KEY)
    assert set(results(out)) <= valid_sequences(4)


@pytest.mark.parametrize(("draft", "strategy"), [("lookup", decode.Greedy()), ("model", decode.Sample())])
def test_speculation_changes_no_token(draft, strategy):
    draft = (
        decode.PromptLookup() if draft == "lookup" else decode.DraftModel(toys.trigram(toys.trigram_table(SPARE + 1)))
    )
    prompts = [[4, 3, 4, 3, 1, 4], [3, 3, 3, 3, 3, 3]]
    for budget in (2, 5, 12):
        options = {"max_new_tokens": budget, "strategy": strategy, "transform": regex(), "key": KEY}
        out = decode.generate(MODEL, prompts, draft=draft, **options)
        assert out.tolist() == decode.generate(MODEL, prompts, **options).tolist()
        assert all(re.fullmatch(PATTERN, text_of(WORDS, list(tokens))) for tokens in results(out))


def test_generate_many_starts_each_prompt_afresh_with_its_own_budget():
    prompts, budgets = [[1 + index % 5] for index in range(12)], [2, 5, 3] * 4
    options = {"batch_size": 2, "strategy": decode.Sample(4), "transform": regex(), "key": KEY}
    done = dict(decode.generate_many(MODEL, prompts, max_new_tokens=budgets.__getitem__, **options))
    assert sorted(done) == list(range(12))
    for index, out in done.items():
        assert set(results(out)) <= valid_sequences(budgets[index])
    with pytest.raises(ValueError, match="allow at least 2"):
        list(decode.generate_many(MODEL, prompts, max_new_tokens=[2, 5, 1].__getitem__, **options))
