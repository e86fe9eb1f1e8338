import jax
import numpy as np
from support import toys
from support.oracles.searches import logprobs_along, next_logprobs

from jaxgen import decode
from jaxgen import transforms as tx

PROMPTS = [[1], [2, 0], [0, 1, 2]]
TABLE = toys.trigram_table(8)


def test_takes_the_likeliest_token():
    out = decode.generate(toys.trigram(TABLE), PROMPTS, max_new_tokens=7)
    for row, prompt in enumerate(PROMPTS):
        tokens = []
        for _ in range(7):
            tokens.append(next_logprobs(TABLE, prompt + tokens).argmax())
        along = logprobs_along(TABLE, prompt, tokens)
        assert out.tolist()[row] == [tokens]
        np.testing.assert_allclose(np.asarray(out.logprobs)[row, 0], along, atol=1e-5)
        np.testing.assert_allclose(np.asarray(out.scores)[row], along.sum(), rtol=1e-5)
        np.testing.assert_allclose(np.asarray(out.perplexity)[row], np.exp(-along.mean()), rtol=1e-5)


def test_a_tie_goes_to_the_lowest_id():
    table = np.zeros_like(TABLE)
    table[..., [2, 5]] = 1
    assert decode.generate(toys.trigram(table), PROMPTS, max_new_tokens=2).tolist() == [[[2, 2]]] * 3


def test_sampling_at_temperature_zero_is_greedy_and_keeps_the_raw_logprobs():
    model = toys.trigram(TABLE)
    greedy = decode.generate(model, PROMPTS, max_new_tokens=7)
    cold = decode.generate(
        model, PROMPTS, max_new_tokens=7, strategy=decode.Sample(), transform=tx.temperature(0), key=jax.random.key(0)
    )
    assert cold.tolist() == greedy.tolist()
    np.testing.assert_allclose(cold.logprobs, greedy.logprobs, atol=1e-6)
    np.testing.assert_array_equal(cold.token_scores, 0)
