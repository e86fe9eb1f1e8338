import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import toys

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.models import from_function

PROMPTS = [[5, 6, 7, 8, 9, 5, 6], [9, 1, 2, 8], [4, 4, 4, 4, 4], [7]]
KEY = jax.random.key(0)


def similar(model):
    """A draft that is often right and often wrong."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda w: jax.device_put(np.asarray(w) + rng.normal(0, 0.03, w.shape).astype("f")), model)


class Alternate(tx.Transform):
    """Has state: favours even ids after an odd number of odd ones."""

    def init(self, context):
        return jnp.zeros_like(context.length)

    def update(self, tokens, token_scores, context):
        return context.state + tokens % 2

    def __call__(self, logits, context):
        return logits + (context.state[..., None] + jnp.arange(logits.shape[-1])) % 2


SAMPLING = {
    "strategy": decode.Sample(2),
    "key": KEY,
    "transform": tx.chain(Alternate(), tx.repetition_penalty(1.1), tx.temperature(0.4)),
    "top_logprobs": 2,
    "return_logits": "processed",
}


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("gpt2", SAMPLING), ("t5", {})])
def test_drafts_change_no_result(kind, options):
    model = toys.transformer(kind)
    # GPT-2's rows fill its position table, so guesses reach past it.
    arguments = {"max_length": 60 if kind == "gpt2" else 23, **options}
    expected = decode.generate(model, PROMPTS, **arguments)
    assert expected.lengths.max() > 10
    for draft in (decode.PromptLookup(3), decode.DraftModel(similar(model), 3)):
        toys.assert_same(decode.generate(model, PROMPTS, draft=draft, **arguments), expected)


def cycle(_, tokens):
    return 9.0 * jax.nn.one_hot((tokens + 1) % 4, 6)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, 12),
        ({"draft": decode.PromptLookup(5)}, 2),
        ({"draft": decode.DraftModel(from_function(cycle, ()), 3)}, 3),
        ({"generation_config": {"prompt_lookup_num_tokens": 3}}, 3),
    ],
)
def test_right_guesses_save_calls_of_the_model(arguments, expected):
    calls = []

    def counted(_, tokens):
        jax.debug.callback(calls.append, tokens)
        return cycle(_, tokens)

    result = decode.generate(from_function(counted, ()), [0, 1, 2, 3, 0, 1], max_new_tokens=12, **arguments)
    assert result.tolist() == [[[2, 3, 0, 1] * 3]]
    jax.effects_barrier()
    assert len(calls) == 1 + expected  # One call reads the prompt.


@pytest.mark.parametrize("kind", ["lookup", "model"])
def test_sampling_keeps_the_transformed_distribution(kind):
    table, rows, prompt = toys.trigram_table(3, scale=0.8), 6000, [1, 2, 0, 1, 2]
    draft = decode.PromptLookup(2) if kind == "lookup" else decode.DraftModel(toys.trigram(toys.trigram_table(3, 1)), 2)
    transform = tx.chain(tx.temperature(0.7), tx.top_k(2))
    ids = np.tile(prompt, (rows, 1))
    out = decode.generate(
        toys.trigram(table), ids, max_new_tokens=3, strategy=decode.Sample(), transform=transform, key=KEY, draft=draft
    )
    weights = np.exp(table.astype(float) / 0.7) * (table > table.min(-1, keepdims=True))
    p = weights / weights.sum(-1, keepdims=True)
    exact = np.einsum("a,ab,abc->abc", p[1, 2], p[2], p).ravel()
    counts = np.bincount(np.asarray(out.tokens)[:, 0] @ [9, 3, 1], minlength=27)
    assert not counts[exact == 0].any()
    assert stats.chisquare(counts[exact > 0], rows * exact[exact > 0]).pvalue > 0.01


def test_streams_and_steps_hand_out_one_position_at_a_time():
    model = toys.trigram(toys.trigram_table(8, seed=2), eos_token_id=0)
    prompts = [[5, 6, 7], [1, 2], [4, 4], [7]]
    arguments = {"max_new_tokens": 10, "strategy": decode.Sample(), "key": KEY}
    draft = decode.DraftModel(similar(model), 4)

    def run(close_at=None, **extra):
        stream, steps = decode.stream(model, prompts, **arguments, **extra), []
        for step in stream:
            steps.append(dataclasses.asdict(step) | {"index": np.array(step.index)})
            if step.index == 1:
                stream.finish(np.array([[1], [0], [0], [0]]))
            if step.index == close_at:
                stream.close()
        return steps, stream.result()

    for close_at in (None, 2):
        expected = run(close_at)
        assert expected[1].lengths.max() == 3 if close_at else expected[1].lengths.max() > 5
        toys.assert_same(run(close_at, draft=draft), expected)

    state = decode.init(model, prompts, draft=draft, **arguments)
    state, infos = jax.lax.scan(lambda state, _: decode.step(model, state), state, length=12)
    expected = decode.generate(model, prompts, **arguments)
    assert state.done
    toys.assert_same(decode.finalize(state), expected)
    np.testing.assert_array_equal(np.moveaxis(infos.tokens, 0, -1)[..., :10], expected.tokens)


def test_combinations_that_cannot_work_are_refused(compilations):
    model, other, t5 = toys.transformer(), toys.transformer(vocab_size=30), toys.transformer("t5")
    for arguments, error, message in [
        ({"draft": decode.PromptLookup(), "strategy": decode.Beam(2)}, ValueError, "not with Beam"),
        ({"generation_config": {"prompt_lookup_num_tokens": 3, "num_beams": 2}}, ValueError, "not with Beam"),
        ({"draft": decode.DraftModel(other)}, ValueError, "30 tokens against 24"),
        ({"draft": decode.DraftModel(t5)}, ValueError, "both be decoders"),
        ({"draft": model}, TypeError, "DraftModel"),
    ]:
        with pytest.raises(error, match=message):
            decode.generate(model, PROMPTS, max_new_tokens=4, **arguments)
    with pytest.raises(ValueError, match="num_tokens must be at least 1"):
        decode.PromptLookup(0)
    assert not compilations


def test_a_cache_that_cannot_rewind_is_refused():
    class Sum(decode.Cache):
        total: jax.Array

    @jax.tree_util.register_static
    class Recurrent(decode.Model):
        vocab_size = 4

        def init_cache(self, batch, slots, encoded=None):
            return Sum(jnp.zeros((batch, 1), jnp.int32))

        def __call__(self, tokens, positions, mask, cache):
            totals = cache.total[..., None] + jnp.cumsum(tokens * mask, axis=-1)
            return jax.nn.one_hot(totals % 4, 4), Sum(totals[..., -1])

        def logits(self, hidden):
            return hidden

    with pytest.raises(TypeError, match="Sum has no rewind"):
        decode.generate(Recurrent(), [1, 2], max_new_tokens=3, draft=decode.PromptLookup())
