"""Forms of input, padding, and the errors that bad input gets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen import transforms as tx

TRIGRAM = toys.trigram(toys.trigram_table(8))
ROWS = [[1, 2, 4], [5]]
KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 3)
LEFT = toys.padded(ROWS)


@pytest.mark.parametrize(
    "inputs",
    [
        {"input_ids": tuple(map(tuple, ROWS))},
        {"input_ids": [np.array(row) for row in ROWS]},
        {"input_ids": [jnp.array(row) for row in ROWS]},
        {"input_ids": np.array(ROWS, object)},
        {"input_ids": [[1, 2, 4], [7, 5]], "attention_mask": [[1, 1, 1], [0, 1]]},
        {"input_ids": [[1, 7, 2, 4], [7, 5, 7, 7]], "attention_mask": [[1, 0, 1, 1], [0, 1, 0, 0]]},
        LEFT,
        toys.padded(ROWS, "right", filler=2**40),
        {name: array.tolist() for name, array in LEFT.items()},
        {name: jnp.asarray(array) for name, array in LEFT.items()},
        {"input_ids": LEFT["input_ids"].astype(np.uint8), "attention_mask": LEFT["attention_mask"].astype(bool)},
        {"input_ids": LEFT["input_ids"].astype(np.uint64), "attention_mask": LEFT["attention_mask"].astype(float)},
    ],
)
def test_forms_of_a_batch(inputs):
    expected = decode.generate(TRIGRAM, ROWS, max_new_tokens=5)
    toys.assert_same(decode.generate(TRIGRAM, **inputs, max_new_tokens=5), expected, atol=0)


@pytest.mark.parametrize("form", [list, tuple, np.array, jnp.array, lambda row: list(np.array(row))])
def test_a_flat_sequence_is_one_prompt(form):
    out = decode.generate(TRIGRAM, form([1, 2, 7]), attention_mask=form([1, 1, 0]), max_new_tokens=np.int64(5))
    toys.assert_same(out, decode.generate(TRIGRAM, [[1, 2]], max_new_tokens=5), atol=0)


def test_a_pad_or_end_id_in_a_prompt_is_attended_to_and_ends_nothing():
    rows = [[toys.EOS, 5, 6, toys.EOS], [5, 6, toys.EOS], [toys.EOS, 5, 6], [5, 6]]
    options = {"max_new_tokens": 2, "pad_token_id": toys.EOS, "return_logits": "raw"}
    padded = toys.padded(rows, filler=toys.EOS)
    out = decode.generate(toys.transformer(), **padded, **options)
    first = np.asarray(out.logits)[:, 0, 0]
    assert np.asarray(out.lengths).all()
    assert all(np.abs(first[one] - first[other]).max() > 0.05 for one in range(4) for other in range(one))
    unmasked = decode.generate(toys.transformer(), padded["input_ids"], **options)
    toys.assert_same(toys.row(unmasked, 1), toys.row(out, 0))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_heavy_padding_in_half_precision(dtype):
    model, rows = toys.transformer(dtype=dtype), [[5], [6, 7]]
    options = {"max_new_tokens": 4, "strategy": decode.Beam(2), "eos_token_id": ()}
    out = decode.generate(model, **toys.padded(rows, width=100, filler=10**6), **options)
    assert out.logprobs.dtype == out.token_scores.dtype == out.scores.dtype == np.float32
    assert out.lengths.tolist() == [[4], [4]]
    exact = decode.score(toys.transformer(), rows, out.tokens)
    np.testing.assert_allclose(out.logprobs, exact.logprobs, atol=0.15, equal_nan=False)


BAD = [
    ({"input_ids": [[1], []]}, ValueError, "row 1 of input_ids has no real token"),
    ({"input_ids": []}, ValueError, "row 0 of input_ids has no real token"),
    ({**LEFT, "attention_mask": [[1, 1, 1], [0, 0, 0]]}, ValueError, "row 1 of input_ids has no real token"),
    ({"input_ids": np.zeros((0, 3), int)}, ValueError, "at least one row"),
    ({"input_ids": [[1, 8]]}, ValueError, r"input_ids\[0, 1\] is 8; the model's ids are 0 to 7"),
    ({"input_ids": [[1], [-1]]}, ValueError, r"input_ids\[1, 0\] is -1"),
    ({"input_ids": jnp.array([[1], [9]])}, ValueError, r"input_ids\[1, 0\] is 9"),
    ({"input_ids": [[2**32 + 1]]}, ValueError, "is 4294967297"),
    ({"input_ids": [[1.0]]}, TypeError, "input_ids must hold integer token ids, got float64"),
    ({"input_ids": "hello"}, TypeError, "tokenize text first"),
    ({"input_ids": ["hello", "there"]}, TypeError, "tokenize text first"),
    ({"input_ids": LEFT}, TypeError, "input_ids must be an array or lists of numbers, got dict"),
    ({"input_ids": None}, TypeError, "input_ids must be an array"),
    ({"input_ids": [[1, None]]}, TypeError, "input_ids must hold integer token ids"),
    ({"input_ids": np.array(1)}, ValueError, "input_ids must be one sequence or"),
    ({"input_ids": np.ones((1, 2, 3), int)}, ValueError, r"got shape \(1, 2, 3\)"),
    ({**LEFT, "attention_mask": [[1, 1], [1, 1]]}, ValueError, "attention_mask must have the shape of input_ids"),
    ({**LEFT, "attention_mask": LEFT["attention_mask"] * 2}, ValueError, "attention_mask must hold only 0 and 1"),
    ({"max_new_tokens": None}, ValueError, "pass max_new_tokens or max_length"),
    ({"max_new_tokens": -1}, ValueError, "max_new_tokens must be at least 0, got -1"),
    ({"max_new_tokens": 2.5}, TypeError, "max_new_tokens must be an int, got 2.5"),
    ({"max_new_tokens": 10**12}, ValueError, "1,000,000,000,000 new tokens .* would need at least .* GiB"),
    ({"max_length": 3}, ValueError, r"max_length \(3\) .* 3 tokens"),
    ({"max_length": 2}, ValueError, r"max_length \(2\) .* 3 tokens"),
    ({"strategy": "beam"}, TypeError, "strategy must be an instance of decode.Strategy"),
    ({"strategy": decode.Greedy}, TypeError, "strategy must be an instance of decode.Strategy"),
    ({"strategy": decode.Sample()}, ValueError, "Sample draws random numbers: pass key="),
    ({"strategy": decode.Beam(2, do_sample=True)}, ValueError, "Beam draws random numbers"),
    ({"strategy": decode.StochasticBeam(2)}, ValueError, "StochasticBeam draws random numbers"),
    ({"strategy": decode.Beam(2, length_penalty=[1.0] * 3)}, ValueError, "length_penalty has 3 values for 2 prompts"),
    ({"strategy": decode.DiverseBeam(2, 2, [1.0])}, ValueError, "diversity_penalty has 1 values for 2 prompts"),
    ({"strategy": decode.Beam(2, on_totals=tx.top_p([0.5] * 3))}, ValueError, "3 values for 2 prompts"),
    ({"key": 0}, TypeError, "key must be a JAX random key"),
    ({"key": KEYS}, ValueError, r"key must be one key, or 2 for 2 prompts; got shape \(3,\)"),
    ({"transform": [tx.top_k(2)]}, TypeError, "transform must be one transform"),
    ({"transform": lambda logits, context: logits[0]}, ValueError, "must return logits of shape"),
    ({"stop_when": "."}, TypeError, "stop_when must be a function"),
    ({"stop_when": lambda context: context.length}, ValueError, "stop_when must return booleans"),
    ({"stop_when": lambda context: context.mask}, ValueError, "stop_when must return booleans"),
    ({"eos_token_id": 8}, ValueError, "eos_token_id holds the id 8"),
    ({"eos_token_id": [1, -1]}, ValueError, "eos_token_id must be at least 0"),
    ({"eos_token_id": "</s>"}, TypeError, "eos_token_id must be an int"),
    ({"pad_token_id": 2**31}, ValueError, "pad_token_id"),
    ({"top_logprobs": 9}, ValueError, "top_logprobs must be at most the vocabulary's size, 8; got 9"),
    ({"return_logits": True}, ValueError, "return_logits must be 'raw', 'processed' or None"),
    ({"decoder_input_ids": [0]}, ValueError, "decoder_input_ids is for encoder-decoders"),
    ({"num_beams": 4}, TypeError, "num_beams"),
    ({"model": print}, TypeError, "model must be a decode.Model"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD, ids=[message for *_, message in BAD])
def test_bad_input_raises_before_anything_compiles(changes, error, message, compilations):
    for entry in (decode.generate, decode.stream):
        with pytest.raises(error, match=message):
            entry(**{"model": TRIGRAM, "input_ids": ROWS, "max_new_tokens": 3, **changes})
    assert not compilations
