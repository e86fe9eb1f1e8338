"""`Context.logits`, stopping rules with state, `prune_when` and `low_confidence`, against the toy model's own table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys
from support.oracles.searches import STRATEGIES, next_logprobs
from support.requests import assert_as_alone, result_of, run

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.decode import FinishReason

TABLE = toys.trigram_table(8)
MODEL, PROMPT = toys.trigram(TABLE), [1, 2]
OPTIONS = {"max_new_tokens": 12, "key": jax.random.key(0), "eos_token_id": ()}
WINDOW, K, THRESHOLD = 3, 4, 1.9


def first_unsure(tokens):
    confidences = [-np.sort(next_logprobs(TABLE, PROMPT + tokens[:at]))[-K:].mean() for at in range(len(tokens))]
    means = np.convolve(confidences, np.ones(WINDOW) / WINDOW, "valid") if len(tokens) >= WINDOW else []
    return next((at + WINDOW for at, mean in enumerate(means) if mean < THRESHOLD), None)


@pytest.mark.parametrize("name", [*STRATEGIES, "particles", "draft"])
def test_a_result_is_pruned_where_its_own_confidence_first_falls(name):
    how = {"particles": {"strategy": decode.Particles(4)}, "draft": {"draft": decode.PromptLookup(2)}}
    options = how.get(name) or {"strategy": STRATEGIES[name]}
    rule = decode.low_confidence(THRESHOLD, WINDOW, K)
    generate = functools.partial(decode.generate, **options, **OPTIONS)
    made = (jax.jit(generate) if name == "beam" else generate)(MODEL, jnp.array([PROMPT]), prune_when=rule)
    for tokens, reason in zip(made.tolist()[0], made.finish_reason[0].tolist(), strict=True):
        expected = (len(tokens), FinishReason.PRUNED) if first_unsure(tokens) else (None, FinishReason.LENGTH)
        assert (first_unsure(tokens), reason) == expected
    assert FinishReason.PRUNED in np.asarray(made.finish_reason)


def test_stopping_comes_before_pruning_and_pruning_before_the_budget():
    def after(count):
        return lambda context: context.num_generated >= count

    for stop, prune, reason in [(2, 2, FinishReason.STOP), (3, 2, FinishReason.PRUNED)]:
        made = decode.generate(MODEL, [PROMPT], max_new_tokens=2, stop_when=after(stop), prune_when=after(prune))
        assert made.finish_reason.tolist() == [[reason]]


class Surprise(tx.Transform):
    """Checks the logits in its call against those that its last update got, by way of the model's own table."""

    def __call__(self, logits, context):
        return jnp.where(jnp.arange(8) == 0, context.state[..., None], context.logits)

    def init(self, context):
        return jnp.full(context.length.shape, -50.0)

    def update(self, tokens, token_scores, context):
        return context.state + jnp.take_along_axis(context.logits, tokens[..., None], axis=-1)[..., 0]


def test_a_transform_gets_the_models_own_logits_along_its_own_beam_and_in_score():
    options = {"transform": tx.chain(tx.temperature(0.1), Surprise()), "return_logits": "processed"}
    made = decode.generate(MODEL, [PROMPT], strategy=STRATEGIES["beam"], **options, **OPTIONS)
    before = jnp.cumsum(made.logprobs, axis=-1) - made.logprobs
    np.testing.assert_allclose(made.logits[..., 0], before - 50, atol=1e-4)
    np.testing.assert_allclose(made.token_scores, made.logprobs, atol=1e-5)
    np.testing.assert_allclose(decode.score(MODEL, [PROMPT], made.tokens, **options).logits, made.logits, atol=1e-4)


def test_in_the_engine_a_pruned_sample_frees_its_row_and_its_pages_at_once():
    model, held = toys.transformer(num_hidden_layers=1), []
    asked = [
        {"input_ids": [5, 6], "strategy": decode.Sample(4), "prune_when": decode.low_confidence(least, 2, 5), **OPTIONS}
        for least in (2.05, 2.1)
    ]
    engine = decode.Engine(model, batch_size=2, cache_tokens=256)

    def note(step):
        batches = engine._runner._admission.batches.values()
        held.append((sum(len(batch.rows) for batch in batches), engine.stats().used_tokens))

    updates = run(engine, asked, each_step=note)
    assert_as_alone(model, asked, updates)
    lengths = np.concatenate([result_of(own).lengths[0] for own in updates])
    assert len(set(lengths)) > 2
    for step, (rows, tokens) in enumerate(held[2:], 1):  # The host reads a token one step after it has been chosen.
        assert rows == (lengths > step).sum() and tokens <= rows * (step + 2 + 4)


class NoPytree:
    def init(self, context): ...
    def update(self, tokens, token_scores, context): ...
    def __call__(self, context): ...


@pytest.mark.parametrize(
    ("rule", "error", "cause"),
    [
        (lambda context: context.length, ValueError, "prune_when must return booleans"),
        (NoPytree(), TypeError, "subclass decode.StoppingRule"),
        (decode.low_confidence([1.0, 2.0], 2), ValueError, "2 values for 1 prompts"),
    ],
)
def test_refusals(rule, error, cause):
    with pytest.raises(error, match=cause):
        decode.generate(MODEL, [PROMPT], max_new_tokens=2, prune_when=rule)
