"""A constraint together with everything that reaches inside the model."""

import json

import jax
import numpy as np
from support import toys
from support.text.constrained import text_of, tokenizer

from jaxgen import constraints, decode, models

SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer"}, "ok": {"type": "boolean"}},
    "required": ["age", "ok"],
    "additionalProperties": False,
}


def steer(vector, hidden, layer, positions):
    return hidden + vector * (layer == 0)


def test_a_steered_guided_beam_search_from_a_prefix_under_jit_equals_its_stream():
    words = tokenizer("bytes")
    base = toys.transformer(vocab_size=len(words), eos_token_id=words.eos_token_id)
    model = models.intervene(base, jax.tree_util.Partial(steer, np.linspace(-1, 1, 32, dtype=np.float32)))
    settings = {
        "max_new_tokens": 24,
        "strategy": decode.Beam(3, num_return_sequences=2),
        "transform": constraints.json_schema(words, SCHEMA),
        "generation_config": {"guidance_scale": 1.5},
        "return_hidden": [1],
    }
    given = {
        "input_ids": np.array([[40, 41], [42, 43]]),
        "prefix": decode.prefill(base, [50, 51, 52]),
        "negative_prompt_ids": np.arange(60, 80),
    }
    out = jax.jit(lambda model, given: decode.generate(model, **given, **settings))(model, given)
    toys.assert_same(decode.stream(model, **given, **settings).result(), out)
    for results in out.tolist():
        assert [json.loads(text_of(words, tokens)).keys() for tokens in results] == [{"age", "ok"}] * 2
