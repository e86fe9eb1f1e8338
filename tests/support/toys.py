"""Small models that need neither PyTorch nor a network."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen.models import from_function
from jaxgen.models._checkpoints.random import random_model

VOCAB = 24
EOS = 3

CONFIGS = {
    "gpt2": {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 60},
    "llama": {
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
    },
    "t5": {"model_type": "t5", "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 2},
}


def config(kind, **changes):
    return {**CONFIGS[kind], "vocab_size": VOCAB, "eos_token_id": EOS, "tie_word_embeddings": False, **changes}


@functools.cache
def transformer(kind="llama", seed=0, dtype="float32", **changes):
    """A two-layer transformer whose outputs vary and whose end token occurs."""
    return random_model(config(kind, **changes), seed=seed, scale=0.25, dtype=dtype)


def _look_up(table, tokens):
    return table[jnp.pad(tokens, ((0, 0), (1, 0)))[:, :-1], tokens]


def trigram_table(vocab, seed=0, scale=1.5):
    """`table[a, b]` holds the log-probabilities after the tokens a, b. Before a row's start, a is 0."""
    logits = np.random.default_rng(seed).normal(0, scale, (vocab,) * 3)
    return (logits - np.log(np.exp(logits).sum(-1, keepdims=True))).astype(np.float32)


def trigram(table, **options):
    """The model of a `trigram_table`. It compiles quickly, and is easy to search by brute force."""
    return from_function(_look_up, jnp.asarray(table), **options)


def padded(rows, side="left", filler=0, width=None):
    """Ragged rows as the `input_ids` and `attention_mask` arguments."""
    width = width or max(map(len, rows))
    ids, mask = np.full((len(rows), width), filler), np.zeros((len(rows), width), int)
    for index, row in enumerate(rows):
        place = slice(width - len(row), width) if side == "left" else slice(len(row))
        ids[index, place], mask[index, place] = row, 1
    return {"input_ids": ids, "attention_mask": mask}


def assert_same(actual, expected, atol=1e-4):
    """Two results have equal integer fields and close float fields."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, one), other in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(one.dtype, jnp.floating):
            np.testing.assert_allclose(one, other, rtol=1e-4, atol=atol, equal_nan=False, err_msg=str(path))
        else:
            np.testing.assert_array_equal(one, other, err_msg=str(path))


def row(result, index):
    """One prompt's part of a result, as a batch of one."""
    return jax.tree.map(lambda field: np.asarray(field)[index : index + 1], result)
