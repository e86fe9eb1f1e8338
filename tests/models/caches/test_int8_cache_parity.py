"""A cache in 8 bits, against transformers with a cache that rounds its keys and values."""

import copy
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle, toys
from support.requests import result_of, run

import jaxgen
from jaxgen import decode
from jaxgen._core.memory import size_of

PROMPTS = [[5, 9, 4, 11, 7, 6, 13, 8, 21, 4, 17], [12, 7]]
ENDLESS = {"eos_token_id": (), "max_new_tokens": 12}
DECODERS = ["gpt2", "llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_5", "nemotron_h"]


def narrowed(model):
    model = copy.copy(model)
    model.cache_dtype = "int8"
    return model


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *arguments, **options):
        steps = (x.abs().amax(-1, keepdim=True) / 127 for x in (keys, values))
        keys, values = ((x / step).round() * step for x, step in zip((keys, values), steps, strict=True))
        return super().update(keys, values, *arguments, **options)


@torch.no_grad()
def assert_as_rounded(theirs, prompt, result):
    """A number near a boundary may round the other way, so it is the typical logit that must agree."""
    for tokens, logits in zip(result.tolist()[0], np.asarray(result.logits)[0], strict=True):
        ids = torch.tensor([prompt + tokens[:-1]])
        rounded, plain = (
            np.median(np.abs(theirs(ids, cache=cache).logits[0, len(prompt) - 1 :].numpy() - logits))
            for cache in (RoundingCache(config=theirs.config), None)
        )
        assert rounded < plain / 10


@oracle.architectures("llama", among=DECODERS)
def test_logits_are_those_of_a_rounded_cache_in_rows_and_in_pages(name):
    pair = oracle.tiny(name)
    model = jaxgen.load_model(pair.folder, cache_dtype="int8")
    asked = [{"input_ids": prompt, "return_logits": "raw", **ENDLESS} for prompt in PROMPTS]
    in_rows = decode.generate(model, PROMPTS, return_logits="raw", **ENDLESS)
    for index, (prompt, updates) in enumerate(
        zip(PROMPTS, run(decode.Engine(model, batch_size=2), asked), strict=True)
    ):
        assert_as_rounded(pair.theirs, prompt, toys.row(in_rows, index))
        assert_as_rounded(pair.theirs, prompt, result_of(updates))


WAYS = [{"strategy": decode.Beam(2)}, {"strategy": decode.Beam(9)}, {"draft": decode.PromptLookup(2)}]


@settings(max_examples=5)
@given(st.sampled_from(list(itertools.product(WAYS, ["llama", "mistral"], [False, True]))))
def test_it_meets_beams_drafts_windows_and_prefixes(case):
    (options, name, has_prefix), prompt = case, PROMPTS[0]
    model = narrowed((pair := oracle.tiny(name)).ours)
    start = {"prefix": decode.prefill(model, [prompt[:7]])} if has_prefix else {}
    result = decode.generate(model, [prompt[7 * has_prefix :]], return_logits="raw", **start, **options, **ENDLESS)
    assert_as_rounded(pair.theirs, prompt, result)


def test_it_takes_about_half_of_the_memory_of_bfloat16():
    model = toys.transformer(dtype="bfloat16", head_dim=128)
    narrow, wide = (size_of(jax.eval_shape(lambda m: m.init_cache(2, 512), m)) for m in (narrowed(model), model))
    assert narrow / wide == pytest.approx((128 + 4) / 256, abs=1e-3)


def test_a_nan_stays_in_its_own_request():
    model = narrowed(toys.transformer())
    model = jax.tree.map(lambda x: x.at[20].set(jnp.nan) if x is model.embedding.weight.get_value() else x, model)
    asked = [{"input_ids": ids, "max_new_tokens": 2} for ids in ([5, 20, 7], [5, 6, 7])]
    spoiled, sound = run(decode.Engine(model, batch_size=2), asked)
    assert result_of(spoiled).finish_reason.item() == decode.FinishReason.ERROR
    assert result_of(sound).tolist() == decode.generate(model, **asked[1]).tolist()


def test_a_gradient_is_refused_and_the_remedy_works():
    model = narrowed(toys.transformer(num_hidden_layers=1))
    gradient = jax.grad(lambda model: decode.score(model, [[5, 6]], [[7, 8]]).logprobs.sum())
    with pytest.raises(TypeError, match="no gradient passes through a cache in 8 bits"):
        jax.eval_shape(gradient, model)
    trained = copy.copy(model)
    trained.cache_dtype = None
    jax.eval_shape(gradient, trained)
    assert model.cache_dtype == "int8"


def test_a_prefix_serves_only_its_own_kind_of_cache():
    model = oracle.tiny("llama").ours
    with pytest.raises(ValueError, match="a cache in int8"):
        decode.generate(model, [[4]], prefix=decode.prefill(narrowed(model), [PROMPTS[0][:7]]), max_new_tokens=1)


def test_a_config_that_asks_for_it_is_told_how_to_get_it():
    model, config = oracle.tiny("llama").ours, {"cache_implementation": "quantized"}
    with pytest.raises(ValueError, match="load the model with cache_dtype='int8'"):
        decode.generate(model, PROMPTS, generation_config=config, **ENDLESS)
    assert decode.generate(narrowed(model), PROMPTS, generation_config=config, **ENDLESS).tokens.shape == (2, 1, 12)


def test_another_dtype_is_refused_before_anything_is_read():
    with pytest.raises(ValueError, match="cache_dtype must be 'int8'"):
        jaxgen.load_model("no/such-model", cache_dtype="float8")
