"""Strategies that a user writes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen.decode import FinishReason

TRIGRAM = toys.trigram(toys.trigram_table(8))


class Rotating(decode.Strategy):
    """Slot n takes the n-th best token after its neighbour, so every hypothesis moves at every step."""

    @property
    def width(self):
        return 3

    def step(self, state, frontier):
        parents = jnp.broadcast_to(jnp.array([1, 2, 0]), frontier.live.lengths.shape)
        scores, tokens = jax.lax.top_k(frontier.logits, 3)
        return state, frontier.extend(tokens[:, parents[0], [0, 1, 2]], scores[:, parents[0], [0, 1, 2]], parents)


def test_the_cache_follows_a_strategy_that_declares_nothing():
    model, prompts = toys.transformer(), [[5, 6, 7], [8]]
    out = decode.generate(model, prompts, max_new_tokens=6, strategy=Rotating(), eos_token_id=())
    assert len(set(map(tuple, out.tolist()[0]))) == 3
    np.testing.assert_allclose(out.logprobs, decode.score(model, prompts, out.tokens).logprobs, atol=1e-4)


class Fixed(decode.Strategy):
    tokens: jax.Array

    def step(self, state, frontier):
        return state, frontier.extend(self.tokens, jnp.zeros(self.tokens.shape))


def test_a_token_outside_the_vocabulary_ends_its_row():
    out = decode.generate(TRIGRAM, [[1]] * 3, max_new_tokens=2, strategy=Fixed(np.array([[-1], [7], [8]])))
    assert out.tolist() == [[[]], [[7, 7]], [[]]]
    assert out.finish_reason.tolist() == [[FinishReason.ERROR], [FinishReason.LENGTH], [FinishReason.ERROR]]


class Widening(decode.Strategy):
    def step(self, state, frontier):
        return state, frontier.live.join(frontier.live)


class Keyless(decode.Strategy):
    def step(self, state, frontier):
        return frontier.keys, frontier.live


@pytest.mark.parametrize(
    ("strategy", "error", "message"),
    [
        (decode.Strategy(), NotImplementedError, "Strategy must define step"),
        (Widening(), ValueError, r"Widening.step must return \[batch, width\] = \(1, 1\) hypotheses, got \(1, 2\)"),
        (Fixed(np.array([2])), ValueError, r"one token and one score per parent, \(1, 1\); got \(1,\)"),
        (Keyless(), ValueError, "pass key="),
    ],
)
def test_a_broken_strategy_is_named(strategy, error, message):
    with pytest.raises(error, match=message):
        decode.generate(TRIGRAM, [1], max_new_tokens=2, strategy=strategy)
