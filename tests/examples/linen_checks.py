"""The linen adapter against the `generate` of transformers 4. test_linen_adapter.py runs this beside it."""

import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import transformers
from linen_adapter import LinenModel, repair_t5
from support.toys import EOS, VOCAB, padded

import jaxgen
from jaxgen import decode
from jaxgen.testing import check_model

PROMPTS, STEPS = [[5], [7, 8, 9, 10], [4, 11, 4, 12, 13, 14, 2, 15]], 10
POSITIONS = 18  # The longest prompt and its new tokens fill the table, and their compile buckets pass it.

_BART = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
CONFIGS = {
    "gpt2": {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": POSITIONS},
    "llama": {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 4,
        "num_hidden_layers": 1,
        "max_position_embeddings": POSITIONS,
    },
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 0},
    "bart": {
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in _BART.items()},
        "d_model": 32,
        "max_position_embeddings": 12,
        "forced_eos_token_id": None,
    },
}


@pytest.fixture(scope="module", params=CONFIGS)
def model(request):
    repair_t5()
    ids = {"vocab_size": VOCAB, "eos_token_id": EOS, "pad_token_id": 0, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(request.param, **ids, **CONFIGS[request.param])
    auto = (
        transformers.FlaxAutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.FlaxAutoModelForCausalLM
    )
    linen, rng = auto.from_config(config, _do_init=False), np.random.default_rng(0)

    def draw(path, weight):
        is_scale = path[-1].key in ("scale", "weight")
        return jax.device_put(rng.normal(is_scale, 0.05 if weight.ndim == 1 else 0.25, weight.shape).astype("float32"))

    return LinenModel(linen, jax.tree.map_with_path(draw, linen.params_shape_tree))


def test_this_is_transformers_4():
    assert transformers.__version__.startswith("4.57.")


def test_the_protocol_is_kept(model):
    assert check_model(model) is None


def their_generate(model, **search):
    inputs = jax.tree.map(np.int32, padded(PROMPTS, "right" if model.is_encoder_decoder else "left"))
    generate = functools.partial(model.linen.generate, **inputs, params=model.params, max_new_tokens=STEPS, **search)
    return jax.jit(lambda end: generate(eos_token_id=end, min_length=None))


def test_greedy_search_with_each_end_token(model):
    theirs, lengths = their_generate(model), set()
    for end in range(VOCAB):
        ours = decode.generate(model, PROMPTS, max_new_tokens=STEPS, eos_token_id=end)
        np.testing.assert_array_equal(ours.tokens[:, 0], theirs(end).sequences[:, -STEPS:])
        lengths.update(np.ravel(ours.lengths).tolist())
    assert len(lengths) >= 3


def test_beam_search(model):
    # No beam ends here: the Flax search puts any ended beam above all others, unlike PyTorch's, which jaxgen follows.
    expected = their_generate(model, num_beams=3, length_penalty=0.0)(VOCAB)
    ours = decode.generate(
        model, PROMPTS, max_new_tokens=STEPS, eos_token_id=(), strategy=decode.Beam(3, length_penalty=0.0)
    )
    np.testing.assert_array_equal(ours.tokens[:, 0], expected.sequences[:, -STEPS:])
    np.testing.assert_allclose(ours.scores[:, 0], expected.scores, atol=1e-4)
    assert len(np.unique(ours.tokens)) >= 3


def test_checkpoints_load_with_the_hub_client_of_transformers_4():
    assert jaxgen.load_model("distilbert/distilgpt2").vocab_size == 50257


def test_the_page_in_the_docs():
    page = Path(__file__).parents[2] / "docs" / "own-model" / "linen.md"
    (code,) = re.findall(r"^```py\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    exec(code, names := {})
    assert names["texts"]
