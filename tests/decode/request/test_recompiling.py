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


def passes(compilations):
    return compilations.count("jit(_pass)")


@pytest.mark.parametrize(
    ("change", "compiles"),
    [
        ({"input_ids": [[1] * 400] * 2}, False),
        ({"max_new_tokens": 400}, False),
        ({"input_ids": [[1] * 16] * 4}, False),
        ({"max_new_tokens": [3, 9]}, False),
        ({"input_ids": [[1] * 16] * 5}, True),
        ({"max_new_tokens": 500}, True),
        ({"eos_token_id": (1, 2)}, False),
        ({"top_logprobs": 2}, False),
        ({"strategy": decode.Sample(), "key": jax.random.key(0)}, False),
        ({"transform": lambda logits, context: logits}, False),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else None,
)
def test_the_table_of_what_compiles_the_models_pass(change, compiles, compilations):
    model = toys.transformer(num_hidden_layers=1, hidden_size=8)
    arguments = {"model": model, "input_ids": [[1] * 16] * 2, "max_new_tokens": 16}
    decode.generate(**arguments)
    compilations.clear()
    decode.generate(**arguments | change)
    assert passes(compilations) == compiles


def test_generate_and_stream_share_their_pass_whatever_the_rules(compilations):
    model, prompts = toys.transformer(num_hidden_layers=1, hidden_size=16), [[5, 6], [7], [8, 9, 10], [11]]
    decode.generate(model, prompts, max_new_tokens=4)
    decode.stream(model, prompts[:3], max_new_tokens=9, transform=tx.no_repeat_ngram(2)).result()
    assert passes(compilations) == 1


def test_varied_calls_compile_few_programs(compilations):
    model, rng = toys.transformer("gpt2", n_positions=1024), np.random.default_rng(0)
    compilations.clear()
    counts = []
    for _ in range(100):
        prompts = [rng.integers(toys.VOCAB, size=rng.integers(1, 401)) for _ in range(rng.integers(1, 9))]
        decode.generate(model, prompts, max_new_tokens=int(rng.integers(1, 101)))
        counts.append(len(compilations))
    assert counts[-1] <= 30
    assert counts[-1] - counts[59] <= 3


def test_prefill_and_scoring_compile_one_block_for_all_layers(compilations):
    def blocks_compiled(layers):
        model = toys.transformer(num_hidden_layers=layers, hidden_size=40 + 8 * layers)
        compilations.clear()
        decode.score(model, [[5] * 20], [[6] * 5])
        return compilations.count("jit(_run_block)")

    assert blocks_compiled(5) == blocks_compiled(1) == 2
