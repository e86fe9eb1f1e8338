"""Chains, plain functions and transforms with state, alone and inside `generate` and `score`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax
from support import toys
from support.oracles import formulas

from jaxgen import decode
from jaxgen import transforms as tx

VOCAB, STEPS = 8, 7
TABLE = toys.trigram_table(VOCAB)
MODEL = toys.trigram(TABLE)
PROMPTS = [[1, 2, 5, 1], [6]]


def add_one(logits, context):
    return logits + 1


def add(amount, logits, context):
    return logits + amount


def rows_of(out):
    """Each result's place, prompt and tokens."""
    return [((b, n), PROMPTS[b], tokens) for b, row in enumerate(out.tolist()) for n, tokens in enumerate(row)]


def teacher_forced(prompt, tokens, rule, table=TABLE):
    """The logits that `rule(logits, history)` gives before each token."""
    for step in range(len(tokens)):
        history = formulas.History(prompt, tokens[:step], prompt, STEPS - step, ())
        yield rule(table[tuple([0, *history.tokens][-2:])].astype(np.float64), history)


def test_a_chain_applies_its_members_in_order():
    logits = jnp.array([1.0, 3.0])
    assert tx.chain(add_one, tx.temperature(0.5))(logits).tolist() == [4, 8]
    assert tx.chain(tx.chain(tx.temperature(0.5)), tx.chain(), add_one)(logits).tolist() == [3, 7]
    assert tx.chain()(logits).tolist() == [1, 3]


@dataclasses.dataclass
class Unhashable:
    amount: float

    def __call__(self, logits, context):
        return logits + self.amount


@pytest.mark.parametrize("function", [functools.partial(add, 1.0), Unhashable(1.0), Unhashable(1.0).__call__])
def test_any_callable_serves(function):
    assert jax.jit(lambda chain: chain(jnp.zeros(1)))(tx.chain(function)).tolist() == [1]


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (0.7, TypeError, "transform must be a function or an instance of a transform, got 0.7"),
        (tx.Transform, TypeError, "an instance of a transform"),
        ([tx.top_k(2)], TypeError, r"got a list: use chain\(\*transforms\)"),
        (tx.renormalize, TypeError, r"the function that makes one: call renormalize\(...\)"),
        (tx.Transform(), NotImplementedError, "must define __call__"),
        (lambda logits, context: None, ValueError, r"<lambda> must return logits of shape \(2, 1, 8\), got NoneType"),
        (tx.chain(lambda logits, context: logits[0]), ValueError, r"shape \(2, 1, 8\), got \(1, 8\)"),
        (lambda logits, context: logits > 0, TypeError, "returned a mask"),
    ],
)
def test_what_is_not_a_transform_is_named(transform, error, message):
    with pytest.raises(error, match=message):
        decode.generate(MODEL, PROMPTS, max_new_tokens=STEPS, transform=transform)


def follow(first, second, logits, context):
    forced = jnp.where(jnp.arange(logits.shape[-1]) == second, 0.0, -jnp.inf)
    return jnp.where((context.last_token == first)[..., None], forced, logits)


def test_a_rebuilt_chain_with_new_values_gives_new_results_and_compiles_nothing(compilations):
    for index, (first, second, penalty, k, banned) in enumerate([(1, 4, 0.5, 3, [0]), (6, 2, 2, 7, [3, 7])]):
        compilations.clear()
        chain = tx.chain(
            tx.frequency_penalty(penalty),
            add_one,
            tx.suppress_tokens(banned),
            tx.top_k(k),
            jax.tree_util.Partial(follow, first, second),
        )
        out = decode.generate(MODEL, **toys.padded(PROMPTS, filler=2), max_new_tokens=STEPS, transform=chain)
        assert bool(compilations) == (index == 0)

        def rule(logits, history, first=first, second=second, penalty=penalty, banned=banned):
            if history.tokens[-1] == first:
                return np.eye(VOCAB)[second]
            return formulas.suppress_tokens(formulas.frequency_penalty(logits, history, penalty), history, banned)

        for _, prompt, tokens in rows_of(out):
            assert tokens == [logits.argmax() for logits in teacher_forced(prompt, tokens, rule)]


class Tally(tx.Transform):
    """Lowers each token by how often it was chosen and by the total so far, both kept as state."""

    weight: float
    vocab: int = jax.tree.static()

    def init(self, context):
        return {"counts": jnp.zeros((*context.length.shape, self.vocab)), "total": jnp.zeros(context.length.shape)}

    def __call__(self, logits, context):
        return logits - self.weight * context.state["counts"] + 0.1 * context.state["total"][..., None]

    def update(self, tokens, token_scores, context):
        counts = context.state["counts"] + jax.nn.one_hot(tokens, self.vocab)
        return {"counts": counts, "total": context.state["total"] + token_scores}


def test_state_follows_a_beams_parents():
    chain = tx.chain(tx.presence_penalty(0.3), tx.chain(Tally(0.8, VOCAB)))
    strategy = decode.Beam(4, num_return_sequences=4)
    stream = decode.stream(MODEL, PROMPTS, max_new_tokens=STEPS, strategy=strategy, transform=chain)
    assert sum((step.parents != np.arange(4)).any() for step in stream) > 3
    out = stream.result()

    def rule(logits, history):
        return formulas.frequency_penalty(formulas.presence_penalty(logits, history, 0.3), history, 0.8)

    for place, prompt, tokens in rows_of(out):
        expected = []
        for token, logits in zip(tokens, teacher_forced(prompt, tokens, rule), strict=True):
            expected.append(logits[token] + 0.1 * sum(expected))
        np.testing.assert_allclose(np.asarray(out.token_scores)[place], expected, atol=1e-5)


def test_state_must_have_a_row_for_each_hypothesis():
    class Shared(Tally):
        def init(self, context):
            return jnp.zeros(3)

    with pytest.raises(ValueError, match=r"state must be arrays whose shape starts with \(2, 1\), got \(3,\)"):
        decode.generate(MODEL, PROMPTS, max_new_tokens=STEPS, transform=Shared(1.0, VOCAB))


def test_a_dead_end_or_nan_ends_one_sample_and_leaves_the_others():
    def spoil(value, logits, context):
        return logits + jnp.where(context.num_generated == 2, jnp.zeros((2, 3)).at[0, 1].set(value), 0)[..., None]

    def run(value):
        chain = tx.chain(jax.tree_util.Partial(spoil, value), tx.temperature(0.8), tx.top_k(5), tx.top_p(0.9))
        options = {"strategy": decode.Sample(3), "key": jax.random.key(0)}
        return decode.generate(MODEL, PROMPTS, max_new_tokens=STEPS, transform=chain, **options)

    expected = run(0.0).tolist()
    del expected[0][1][2:]
    for value in (-np.inf, np.nan):
        out = run(value)
        assert out.tolist() == expected
        assert np.argwhere(np.asarray(out.finish_reason) == decode.FinishReason.ERROR).tolist() == [[0, 1]]
        assert np.isfinite(out.token_scores).all()


def test_score_applies_history_and_state_and_is_differentiable_in_weights_and_settings():
    targets = [[2, 2, 5, 1, 2], [6, 3, 6]]

    def total(table, temperature):
        chain = tx.chain(
            tx.repetition_penalty(1.4), Tally(0.8, VOCAB), tx.suppress_tokens([0]), tx.temperature(temperature)
        )
        scores = decode.score(toys.trigram(table), PROMPTS, targets, transform=tx.chain(chain, tx.top_p(1.0)))
        return scores.token_scores.sum()

    def by_formula(table, temperature):
        def rule(logits, history):
            logits = formulas.frequency_penalty(formulas.repetition_penalty(logits, history, 1.4), history, 0.8)
            return log_softmax(formulas.suppress_tokens(logits, history, [0]) / temperature)

        return sum(
            logprobs[token]
            for prompt, tokens in zip(PROMPTS, targets, strict=True)
            for token, logprobs in zip(tokens, teacher_forced(prompt, tokens, rule, table), strict=True)
        )

    value, (by_table, by_temperature) = jax.jit(jax.value_and_grad(total, (0, 1)))(TABLE, 0.7)
    direction, step = np.random.default_rng(0).normal(size=TABLE.shape), 1e-6
    expected = by_formula(TABLE, 0.7)
    assert value == pytest.approx(expected, rel=1e-5)
    assert by_temperature == pytest.approx((by_formula(TABLE, 0.7 + step) - expected) / step, rel=1e-3)
    slope = (by_formula(TABLE + step * direction, 0.7) - expected) / step
    assert (np.asarray(by_table) * direction).sum() == pytest.approx(slope, rel=1e-3)
