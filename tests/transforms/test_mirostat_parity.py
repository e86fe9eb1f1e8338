"""The transform with state that the docs write, taken from the page."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from support import toys

from jaxgen import decode
from jaxgen import transforms as tx

PAGE = Path(__file__).parents[2] / "docs" / "transforms.md"
TABLE = toys.trigram_table(24, scale=2.0)
PROMPTS, STEPS = [[1, 2, 5], [6]], 48
TARGET, RATE = 1.5, 0.3


def mirostat_of_the_page():
    source = re.search(r"```python\n(class Mirostat.*?)```", PAGE.read_text(), re.DOTALL)[1]
    assert not re.search(r"\._[a-z]", source), "the example must use public names only"
    namespace = {"__name__": __name__, "jax": jax, "jnp": jnp, "tx": tx}
    exec(source, namespace)
    return namespace["Mirostat"](TARGET, RATE)


def plain_mirostat(prompt, tokens):
    """The distribution before each of `tokens`."""
    limit, history = 2 * TARGET, [0, *prompt]
    for token in tokens:
        p = softmax(TABLE[history[-2], history[-1]].astype(np.float64))
        p[(-np.log2(p) > limit) & (p < p.max())] = 0
        p /= p.sum()
        yield p
        limit -= RATE * (-np.log2(p[token]) - TARGET)
        history.append(token)


@pytest.mark.parametrize("strategy", [decode.Sample(4), decode.Beam(4, 4)], ids=["sample", "beam"])
def test_mirostat_equals_plain_numpy_along_each_results_own_path(strategy):
    out = decode.generate(
        toys.trigram(TABLE),
        PROMPTS,
        max_new_tokens=STEPS,
        strategy=strategy,
        transform=tx.chain(mirostat_of_the_page(), tx.renormalize()),
        key=jax.random.key(0),
        return_logits="processed",
    )
    results = zip(PROMPTS, out.tolist(), strict=True)
    expected = np.array([[list(plain_mirostat(prompt, tokens)) for tokens in row] for prompt, row in results])
    np.testing.assert_array_equal(np.isfinite(out.logits), expected > 0)
    np.testing.assert_allclose(np.exp(out.logits), expected, atol=1e-5)
    assert len(np.unique((expected > 0).sum(axis=-1))) > 5
    if strategy.samples:
        assert -np.mean(out.token_scores) / np.log(2) == pytest.approx(TARGET, abs=0.15)
