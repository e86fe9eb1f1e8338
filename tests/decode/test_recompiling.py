import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen import transforms as tx


def biased(bias, logits, context):
    return logits + bias


def longer_than(limit, context):
    return context.length > limit


def arguments_of(n):
    """New values for all that is traced, and every object built again."""
    return {
        "model": toys.transformer(seed=n),
        **toys.padded([[5] * (3 + 6 * n), [6 + n]], ["left", "right"][n % 2]),
        "transform": tx.chain(
            tx.temperature([0.7, 1, np.float64(1.3)][n]),
            tx.top_p(0.8 + 0.05 * n),
            tx.top_k(5 + n),
            jax.tree_util.Partial(biased, np.full(toys.VOCAB, n, np.float32)),
        ),
    }


def generating(n):
    return arguments_of(n) | {
        "max_new_tokens": 4 + 6 * n,
        "max_length": [None, 100, 20][n],
        "strategy": decode.Beam(2, length_penalty=n, do_sample=True),
        "stop_when": jax.tree_util.Partial(longer_than, 30 + n),
        "eos_token_id": 3 + n,
        "pad_token_id": n,
        "key": jax.random.key(n),
    }


def scoring(n):
    return arguments_of(n) | {"targets": [[7] * (2 + 7 * n), [8]]}


@pytest.mark.parametrize(
    ("run", "arguments"),
    [
        (decode.generate, generating),
        (lambda **given: decode.stream(**given).result(), generating),
        (decode.score, scoring),
    ],
    ids=["generate", "stream", "score"],
)
def test_new_values_and_nearby_sizes_do_not_recompile(run, arguments, compilations):
    first, *others = map(arguments, range(3))
    compilations.clear()
    run(**first)
    assert compilations
    compilations.clear()
    for other in others:
        run(**other)
    assert not compilations


@pytest.mark.parametrize(
    "change",
    [
        {"input_ids": [[1] * 17]},
        {"input_ids": [[1], [1]]},
        {"max_new_tokens": 17},
        {"eos_token_id": (1, 2)},
        {"transform": lambda logits, context: logits},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_new_shape_or_function_compiles_one_program(change, compilations):
    arguments = {"model": toys.trigram(toys.trigram_table(8)), "input_ids": [[1] * 16], "max_new_tokens": 16}
    decode.generate(**arguments)
    compilations.clear()
    decode.generate(**arguments | change)
    assert len(compilations) == 1
