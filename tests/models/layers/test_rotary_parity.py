"""The RoPE types that stretch a context. Two of them depend on a text's length, which for us is the row's own."""

import functools

import jax
import numpy as np
import pytest
import torch
import transformers
from support.oracle import TINY, assert_matches, config_json, load_pair, logits_alone, random_reference
from support.requests import result_of, run
from support.toys import VOCAB, assert_same, padded, row
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from jaxgen import decode
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._checkpoints.random import random_model

LIMIT = 16
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 3.0}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1, 1.2, 1.5], "long_factor": [2, 5, 9]}
PHI = {"original_max_position_embeddings": LIMIT}

SETTINGS = {
    "yarn": ("llama", {"rope_parameters": YARN}),
    "yarn, not rounded": ("llama", {"rope_parameters": {**YARN, "truncate": False, "beta_fast": 8, "beta_slow": 2}}),
    "yarn, with a scale": ("llama", {"rope_parameters": {**YARN, "attention_factor": 0.7}}),
    "yarn, with two weights": ("llama", {"rope_parameters": {**YARN, "mscale": 3.0, "mscale_all_dim": 0.5}}),
    "yarn, with no factor": ("llama", {"rope_parameters": {**YARN, "factor": None}}),
    "yarn, partial": ("gpt_neox", {"rope_parameters": YARN}),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": LIMIT}),
    "dynamic, partial": ("gpt_neox", {"rope_parameters": DYNAMIC, "max_position_embeddings": LIMIT}),
    "longrope": ("phi3", {**PHI, "rope_parameters": LONG}),
    "longrope, with a factor": ("phi3", {**PHI, "rope_parameters": {**LONG, "factor": 3.0}}),
    "longrope, called su": ("phi3", {**PHI, "rope_scaling": {**LONG, "rope_type": "su"}}),
}


def ids(*lengths):
    return [np.random.default_rng(length).integers(4, VOCAB, length).tolist() for length in lengths]


@pytest.mark.parametrize("length", [LIMIT, LIMIT + 1, 90])
@pytest.mark.parametrize("name", SETTINGS)
def test_the_rotation(name, length):
    kind, changes = SETTINGS[name]
    settings = TINY[kind][1] | changes
    config = transformers.AutoConfig.for_model(**config_json(kind, settings))
    x, positions = torch.randn(1, 2, length, 8, generator=torch.Generator().manual_seed(0)), torch.arange(length)
    angles = transformers.AutoModel.from_config(config).rotary_emb(x, positions[None])
    expected = apply_rotary_pos_emb(x, x, *angles)[0][0].transpose(0, 1)
    rotary = blueprint(config_json(kind, settings)).decoder.blocks[0].attention.rotary
    np.testing.assert_allclose(rotary(x[0].transpose(0, 1).numpy(), positions.numpy(), length), expected, atol=1e-4)


@pytest.fixture(scope="module", params=["dynamic", "longrope"])
def folder(request, tmp_path_factory):
    kind, changes = SETTINGS[request.param]
    settings = TINY[kind][1] | changes | {"sliding_window": None}
    random_reference(kind, settings).save_pretrained(folder := tmp_path_factory.mktemp(kind))
    return folder


# Each row gets a new transformers model, since a dynamic one remembers the longest text that it has seen.
@pytest.mark.filterwarnings("ignore:.*trained")
@pytest.mark.parametrize("longest", [30, pytest.param(1100, marks=pytest.mark.slow)])
def test_short_and_long_rows_are_scored_as_each_is_alone(folder, longest):
    prompts, targets = ids(3, LIMIT - 4, LIMIT - 2, longest), ids(6, 4, 3, 5)
    logits = decode.score(load_pair(folder).ours, prompts, targets, return_logits="raw").logits
    for ours, prompt, target in zip(np.asarray(logits), prompts, targets, strict=True):
        np.testing.assert_allclose(
            ours[: len(target)], logits_alone(load_pair(folder).theirs, prompt, target), atol=1e-3
        )


@pytest.mark.filterwarnings("ignore:.*trained")
@pytest.mark.parametrize(("beams", "longest"), [(1, 1100), pytest.param(3, 30, marks=pytest.mark.slow)])
def test_short_and_long_rows_are_continued_as_each_is_alone(folder, beams, longest):
    prompts, ours = ids(3, LIMIT + 1, longest), load_pair(folder).ours
    out = decode.generate(ours, prompts, strategy=decode.Beam(beams) if beams > 1 else None, max_new_tokens=8)
    for index, prompt in enumerate(prompts):
        assert_matches(row(out, index), load_pair(folder).theirs, [prompt], 1e-3, num_beams=beams, max_new_tokens=8)


@pytest.mark.filterwarnings("ignore:.*trained")
@pytest.mark.parametrize("folder", ["longrope"], indirect=True)
@pytest.mark.parametrize("strategy", [decode.Greedy(), decode.Beam(2, 2)], ids=["greedy", "beams"])
def test_longrope_prefills_a_text_again_when_it_passes_the_limit(folder, strategy):
    pair, prompts = load_pair(folder), ids(LIMIT + 1, LIMIT - 2, LIMIT - 5, 2)
    options = {"max_new_tokens": 8, "eos_token_id": (), "strategy": strategy}
    out = decode.generate(pair.ours, prompts, **options)
    for prompt, results, logprobs in zip(prompts, out.tolist(), np.asarray(out.logprobs), strict=True):
        new = results[-1]
        alone = [pair.theirs(torch.tensor([[*prompt, *new[:at]]])).logits[0, -1].detach().numpy() for at in range(8)]
        np.testing.assert_allclose(
            logprobs[-1], jax.nn.log_softmax(np.array(alone))[np.arange(8), np.array(new)], atol=1e-3
        )
    engine, asked = decode.Engine(pair.ours, batch_size=4), [{"input_ids": prompt, **options} for prompt in prompts]
    for _ in range(2):  # The second time, no page with the wrong rotation may be found.
        for index, updates in enumerate(run(engine, asked)):
            assert_same(result_of(updates), row(out, index))


def test_where_it_cannot_be_prefilled_again_that_is_an_error():
    model = random_model(config_json("phi3", TINY["phi3"][1] | SETTINGS["longrope"][1]))
    prompts, options = ids(LIMIT + 1, LIMIT - 2), {"max_new_tokens": 8}
    for call in (
        lambda: jax.eval_shape(lambda: decode.generate(model, prompts, **options)),
        lambda: decode.generate(model, prompts, draft=decode.PromptLookup(2), **options),
        lambda: decode.init(model, prompts, **options),
    ):
        with pytest.raises(ValueError, match=f"row 1 may pass the {LIMIT} tokens at which this model changes"):
            call()
    traced = jax.jit(functools.partial(decode.generate, model, **options))(**padded(prompts))
    assert (traced.finish_reason[:, 0] == decode.FinishReason.ERROR).tolist() == [False, True]


@pytest.mark.filterwarnings("ignore:.*trained")
@pytest.mark.parametrize("call", [decode.prefill, decode.score, functools.partial(decode.generate, max_new_tokens=1)])
def test_a_prefix_that_is_continued_past_the_limit_is_an_error(folder, call):
    model = load_pair(folder).ours
    prefix = decode.prefill(model, ids(LIMIT - 2))
    with pytest.raises(ValueError, match=f"row 0 may pass the {LIMIT} tokens"):
        jax.eval_shape(lambda: call(model, ids(5), prefix=prefix))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*trained")
def test_a_draft_changes_nothing_past_the_limit(folder):
    ours, prompts = load_pair(folder).ours, [[5, 6, 7] * 6, [8, 9] * 10]
    ending = {"max_new_tokens": 12, "eos_token_id": ()}
    drafted = decode.generate(ours, prompts, draft=decode.PromptLookup(3), **ending)
    assert drafted.tolist() == decode.generate(ours, prompts, **ending).tolist()
