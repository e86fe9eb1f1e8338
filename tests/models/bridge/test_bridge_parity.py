"""Bridged models against the PyTorch models that they were recorded from."""

import functools
import gc
import json
import os
import sys
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from support import oracle
from support.checkpoints import edit_json, edit_tensors
from support.text import spelling

import jaxgen
from benchmarks.census.tiny import VOCAB, tiny_model
from jaxgen import constraints, decode, models
from jaxgen.cli import main
from jaxgen.testing import check_model

PROMPTS = [[11, 35, 8, 60, 21, 47, 9, 52, 33], [70, 14, 26]]
ENDLESS = {"max_new_tokens": 6, "eos_token_id": ()}
UNLIKE = {
    "granite": "RoPE",
    "gpt2": "a position table, and weights with the inputs first",
    "opt": "must be given its positions",
    "roberta": "positions from an offset",
    "gemma2": "windows and soft caps",
    "mixtral": "experts",
    "deepseek_v3": "latent attention, and experts in groups",
    "llama4_text": "complex rotations, and attention in chunks",
    "lfm2": "convolutions",
    "qwen3_5_text": "DeltaNet",
    "mamba": "no attention",
    "falcon_h1": "Mamba-2 beside attention",
}


@functools.cache
def pair(kind):
    theirs = tiny_model(kind)
    theirs.generation_config = transformers.GenerationConfig()
    ours = models.from_transformers(theirs)
    return ours.replace(eos_token_id=()), theirs


@pytest.mark.parametrize("kind", UNLIKE)
def test_greedy_search_in_a_padded_batch(kind):
    ours, theirs = pair(kind)
    out = decode.generate(ours, PROMPTS, **ENDLESS)
    for prompt, (tokens,), (logprobs,) in zip(PROMPTS, out.tolist(), np.asarray(out.logprobs), strict=True):
        expected = jax.nn.log_softmax(oracle.logits_alone(theirs, prompt, tokens))
        assert tokens == np.argmax(expected, axis=-1).tolist()
        np.testing.assert_allclose(logprobs, np.max(expected, axis=-1), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", UNLIKE)
def test_it_follows_the_protocol(kind):
    check_model(pair(kind)[0])


def test_beam_search():
    ours, theirs = pair("gemma2")
    out = decode.generate(ours, PROMPTS, strategy=decode.Beam(3), max_new_tokens=6)
    oracle.assert_matches(out, theirs, PROMPTS, num_beams=3, max_new_tokens=6)


def test_the_gradient_of_score_under_jit():
    ours, theirs = pair("mixtral")
    prompt, target = PROMPTS
    gradient = jax.jit(jax.grad(lambda model: decode.score(model, [prompt], [target]).total_logprob.sum()))(ours)
    with torch.enable_grad():
        logits = theirs(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1]
        logits.log_softmax(-1)[range(len(target)), target].sum().backward()
    assert gradient.weights.keys() == dict(theirs.named_parameters()).keys()
    for name, weight in theirs.named_parameters():
        np.testing.assert_allclose(gradient.weights[name], weight.grad, atol=1e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma2", "falcon_h1", "deepseek_v3"])
def test_prefixes_the_engine_and_drafts_give_the_same_tokens(kind):
    model, rng = pair(kind)[0], np.random.default_rng(0)
    prompts = [rng.integers(5, VOCAB - 1, size).tolist() for size in (40, 3, 17)]
    expected = decode.generate(model, prompts, **ENDLESS).tolist()
    engine, results = decode.Engine(model, batch_size=2), {}
    tickets = [engine.submit(prompt, **ENDLESS) for prompt in prompts]
    while engine.pending:
        results |= {update.ticket: update.result.tolist()[0] for update in engine.step() if update.result is not None}
    assert [results[ticket] for ticket in tickets] == expected
    prefix = decode.prefill(model, [prompts[0][:30]])
    assert decode.generate(model, [prompts[0][30:]], prefix=prefix, **ENDLESS).tolist() == expected[:1]
    drafted = functools.partial(decode.generate, model, prompts, draft=decode.PromptLookup(3), **ENDLESS)
    if kind == "falcon_h1":
        with pytest.raises(TypeError, match="a draft or truncate needs a cache that can drop"):
            drafted()
    else:
        assert drafted().tolist() == expected


def test_weights_are_held_once_and_pytorch_is_let_go():
    theirs = tiny_model("gpt2").train()
    theirs.config._attn_implementation = "sdpa"
    ours = models.from_transformers(theirs)
    assert theirs.training and theirs.config._attn_implementation == "sdpa"
    assert sum(leaf.size for leaf in jax.tree.leaves(ours)) == theirs.num_parameters()
    assert jax.tree.structure(ours) == jax.tree.structure(models.from_transformers(theirs))
    before = np.array(ours.weights["transformer.wte.weight"])
    theirs.transformer.wte.weight.data.zero_()
    np.testing.assert_array_equal(ours.weights["transformer.wte.weight"], before)
    weight = weakref.ref(theirs.transformer.wte.weight)
    del theirs
    gc.collect()
    assert weight() is None


def test_a_pass_computes_no_logits():
    model, tokens = pair("granite")[0], jnp.zeros((1, 1, 7), jnp.int32)
    text = str(jax.make_jaxpr(lambda model: model(tokens, tokens, tokens == 0, model.init_cache(1, 8)))(model))
    assert "f32[7,32]" in text and f"7,{VOCAB}]" not in text and f"[{VOCAB},7]" not in text


@pytest.mark.parametrize(("kind", "limit"), [("gpt2", 64), ("opt", 64), ("roberta", 62), ("granite", None)])
def test_a_position_table_is_a_limit(kind, limit):
    model = pair(kind)[0]
    assert (model.max_positions, model.trained_positions) == (limit, None if limit else 64)
    if limit:
        with pytest.raises(ValueError, match=str(limit)):
            decode.generate(model, PROMPTS, max_new_tokens=limit)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 2.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_a_rotation_that_changes_with_the_length_is_a_limit(rope):
    rope = {**rope, "rope_theta": 1e4, "original_max_position_embeddings": 32}
    model = models.from_transformers(tiny_model("granite", rope_parameters=rope))
    assert model.max_positions == (64 if rope["rope_type"] == "dynamic" else 32)


def _sees_the_length(module, inputs, output):
    return output * (1 + 0.01 * (output.shape[1] > 1))


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda module, inputs, output: output + output.square().lgamma(), "uses aten.lgamma, which the bridge lacks"),
        (lambda module, inputs, output: output if output.sum() > 0 else -output, "branches on a tensor's values"),
        (lambda module, inputs, output: output.cumsum(1), "logits differ from PyTorch's"),
        (_sees_the_length, "logits differ from PyTorch's"),
    ],
    ids=["operation", "branch", "mixing", "length"],
)
def test_what_a_record_cannot_hold_is_refused(hook, message):
    theirs = tiny_model("granite")
    theirs.model.norm.register_forward_hook(hook)
    with pytest.raises(ValueError, match=f"GraniteForCausalLM cannot be bridged: .*{message}"):
        models.from_transformers(theirs)


def test_the_check_passes_the_window(monkeypatch):
    monkeypatch.setattr(models.WindowCache, "_window", lambda self, asked: self.window - 1)
    with pytest.raises(ValueError, match="logits differ"):
        models.from_transformers(tiny_model("mistral", sliding_window=30, num_hidden_layers=1))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tiny_model("bloom"), ValueError, "computes attention itself"),
        (lambda: tiny_model("bert", is_decoder=False), ValueError, "not causal"),
        (lambda: tiny_model("granite").model, ValueError, "not a causal language model"),
        (lambda: tiny_model("granite").double(), ValueError, "must be float32"),
        (lambda: tiny_model("granite").to("meta"), ValueError, "must be loaded"),
        (lambda: torch.nn.Linear(2, 2), TypeError, "needs a transformers.PreTrainedModel, got Linear"),
    ],
)
def test_other_models_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        models.from_transformers(make())


@pytest.fixture
def folder(tmp_path):
    tokenizer = spelling.tokenizer("small")
    theirs = tiny_model("cohere", vocab_size=len(tokenizer), num_hidden_layers=1, logit_scale=1.0)
    theirs.generation_config = transformers.GenerationConfig(eos_token_id=tokenizer.eos_token_id, max_new_tokens=5)
    theirs.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


def test_the_pipeline_a_constraint_and_the_command_line(folder, capsys):
    with pytest.raises(ValueError, match=r"'cohere' is not supported.*bridge=True"):
        jaxgen.load_model(folder)
    pipe = jaxgen.Pipeline.from_pretrained(folder, bridge=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (expected,) = oracle.generate_alone(theirs, pipe.tokenizer("the river").input_ids)
    result = pipe("the river").generations[0][0]
    assert list(result.tokens) == expected.tokens

    either = constraints.choice(pipe.tokenizer, ["yes", "no"])
    assert pipe("the river", transform=either).generations[0][0].text in ("yes", "no")

    capsys.readouterr()
    with mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=""):
        assert main(["generate", str(folder), "the river", "--bridge", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == result.text


def test_bfloat16(folder):
    ours = jaxgen.load_model(folder, bridge=True, dtype="bfloat16")
    floats = [x.dtype for x in jax.tree.leaves((ours, ours.init_cache(1, 4))) if x.dtype != jnp.int32]
    assert set(floats) == {jnp.dtype("bfloat16")}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").float()
    oracle.assert_same_logits(ours, theirs, PROMPTS, [[4, 5, 6], [7, 8]], atol=0.1)


def test_a_checkpoint_that_lacks_a_tensor_is_refused(folder):
    edit_tensors(folder, lambda tensors: {name: x for name, x in tensors.items() if name != "model.norm.weight"})
    with pytest.raises(ValueError, match=r"lacks the tensors model\.norm\.weight"):
        jaxgen.load_model(folder, bridge=True)


def test_a_checkpoint_whose_scales_would_be_dropped_is_refused(folder):
    scale = "model.layers.0.self_attn.q_proj.weight_scale"
    edit_tensors(folder, lambda tensors: tensors | {scale: tensors["model.norm.weight"][:1] * 2})
    with pytest.raises(ValueError, match=f"holds {scale}"):
        jaxgen.load_model(folder, bridge=True)


def test_a_checkpoints_own_code_is_not_run(folder):
    (folder / "own.py").write_text("raise SystemExit('it was run')")
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(ValueError, match=r"transformers could not load .* custom code"):
        jaxgen.load_model(folder, bridge=True)


@pytest.mark.parametrize("option", [{"quantize": "int8"}, {"adapter": "lora"}, {"mesh": object()}])
def test_options_that_it_lacks_are_named(option, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(option))}= does not work with bridge=True"):
        jaxgen.load_model(tmp_path, bridge=True, **option)


def test_without_pytorch_the_extra_is_named(monkeypatch):
    monkeypatch.delattr(models, "_bridge", raising=False)
    for name in [name for name in sys.modules if name.startswith("jaxgen.models._bridge")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"needs torch: pip install '\.\[bridge\]'"):
        models.from_transformers(None)


@pytest.mark.slow
def test_published_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    out = decode.generate(jaxgen.load_model(name, bridge=True), PROMPTS, max_new_tokens=8)
    oracle.assert_matches(out, theirs, PROMPTS, max_new_tokens=8, atol=1e-3)
