"""Runs the recipes that reach inside the model, and checks the effect that each is to show."""

import ast
import runpy
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch
from sacrebleu.metrics import CHRF
from scipy.spatial.distance import jensenshannon
from support import oracle
from support.oracles import hooks
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.patching import hooked_margins
from examples import indirect_object

EXAMPLES = Path(__file__).parents[2] / "examples"
GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Calls a recipe's `main` in `tmp_path`, and returns the label and the rest of each line that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(recipe, *argv):
        runpy.run_path(str(EXAMPLES / f"{recipe}.py"))["main"](argv)
        return [line.split(": ", 1) for line in capsys.readouterr().out.splitlines()]

    return run


def lens(theirs, state):
    return theirs.lm_head(theirs.transformer.ln_f(state))


def test_steering_brings_up_its_subject(run):
    (_, plain), (_, steered) = run("steering", "--strengths", "0", "0.5")
    assert "ocean" in steered
    assert "ocean" not in plain


@pytest.mark.slow
def test_contrastive_decoding_repeats_less(run):
    words = {name: ast.literal_eval(text).split() for name, text in run("contrastive")}
    assert len(set(words["contrastive"])) > len(set(words["greedy"]))


@pytest.mark.slow
@torch.no_grad()
def test_dola_follows_its_formula_on_the_states_of_transformers(run):
    prompt = "The largest planet in the solar system is"
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(GPT2), AutoTokenizer.from_pretrained(GPT2)
    ids = tokenizer.encode(prompt)
    for _ in range(8):
        out = theirs(torch.tensor([ids]), output_hidden_states=True)
        late = out.logits[0, -1].log_softmax(-1).numpy()
        early = [lens(theirs, out.hidden_states[layer][0, -1]).log_softmax(-1).numpy() for layer in (2, 4, 6)]
        furthest = max(early, key=lambda logprobs: jensenshannon(np.exp(logprobs), np.exp(late)))
        ids.append(int(np.where(late >= late.max() + np.log(0.1), late - furthest, -np.inf).argmax()))
    texts = dict(run("dola", "--prompts", prompt))
    assert texts["greedy"] != texts["DoLa"] == repr(tokenizer.decode(ids))
    assert matplotlib.image.imread("dola.png").std() > 0


@pytest.mark.slow
@torch.no_grad()
def test_the_logit_lens_shows_the_states_of_transformers(run):
    prompt = "Paris is in"
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(DISTILGPT2), AutoTokenizer.from_pretrained(DISTILGPT2)
    out = theirs(torch.tensor([tokenizer.encode(prompt)]), output_hidden_states=True)
    logits = [*(lens(theirs, state[0, -1]) for state in out.hidden_states[1:-1]), out.logits[0, -1]]
    for (_, shown), own in zip(run("logit_lens", "--model", DISTILGPT2, "--prompt", prompt), logits, strict=True):
        guess, chance = shown.rsplit(" ", 1)
        assert ast.literal_eval(guess) == tokenizer.decode(own.argmax())
        assert float(chance) == pytest.approx(float(own.softmax(-1).max()), abs=0.006)
    assert matplotlib.image.imread("logit_lens.png").std() > 0


@pytest.mark.slow
def test_the_induction_heads_are_the_known_ones(run):
    scores = dict(run("induction_heads"))
    assert scores.keys() == {"5.1", "5.5", "6.9", "7.2", "7.10"}
    assert min(map(float, scores.values())) > 0.7
    assert matplotlib.image.imread("induction_heads.png").std() > 0


@pytest.mark.slow
def test_the_name_movers_have_the_largest_direct_effects(run):
    ranked = [entry.split()[0] for entry in dict(run("indirect_object"))["Direct effect"].split(", ")]
    assert set(ranked[:3]) == {"9.9", "9.6", "10.0"}
    assert ranked[-1] == "10.7"
    assert matplotlib.image.imread("indirect_object.png").std() > 0


@pytest.fixture
def tiny_task():
    """A tiny GPT-2 in both libraries, and prompts that differ from their twins in one token."""
    ids = np.array([[5, 6, 7, 5, 9], [5, 6, 7, 6, 9]])
    return oracle.tiny("gpt2"), indirect_object.Task(ids, ids[[1, 0]], np.array([[6, 5], [5, 6]]))


def test_patches_under_vmap_equal_a_loop_of_hooks(tiny_task):
    pair, task = tiny_task
    margins = indirect_object.patched_margins(pair.ours, task)
    assert margins.std() > 1e-2
    for keeps_start in (False, True):
        expected = hooked_margins(pair.theirs, task, list(np.ndindex(margins.shape)), keeps_start=keeps_start)
        np.testing.assert_allclose(margins.ravel(), expected, atol=1e-4)


@pytest.mark.slow
def test_a_direct_effect_is_a_heads_output_along_the_gradient_of_the_margin(tiny_task):
    pair, task = tiny_task
    effects, blocks = indirect_object.direct_effects(pair.ours, task), pair.theirs.transformer.h
    layers, expected = range(len(blocks)), np.zeros(effects.shape)
    for ids, swapped, (right, wrong) in zip(*task, strict=True):
        own, twin = (
            hooks.values_alone(pair.theirs, {"heads": layers, "block": [-1]}, input_ids=torch.tensor(row[None]))
            for row in (ids, swapped)
        )
        state = torch.tensor(own["block"][-1][-1], requires_grad=True)
        logits = lens(pair.theirs, state)
        (slope,) = torch.autograd.grad(logits[right] - logits[wrong], state)
        for layer in layers:
            by_feature = (blocks[layer].attn.c_proj.weight @ slope).detach().numpy()
            change = own["heads"][layer][-1] - twin["heads"][layer][-1]
            expected[layer] += (change * by_feature).reshape(effects.shape[1], -1).sum(axis=1) / len(task.ids)
    assert expected.std() > 1e-2
    np.testing.assert_allclose(effects, expected, atol=1e-4)


@pytest.mark.slow
def test_a_soft_prompt_learns_its_task(run):
    lines = dict(run("soft_prompt"))
    assert float(lines["step 14"].split()[1]) < float(lines["step 0"].split()[1]) / 10
    assert " Berlin" in lines["after"]
    assert " Berlin" not in lines["before"]


@pytest.mark.slow
def test_minimum_risk_ranks_by_agreement(run):
    texts = [ast.literal_eval(text) for _, text in run("minimum_risk")]
    gains = [sum(CHRF().sentence_score(text, [other]).score for other in texts) for text in texts]
    assert gains[0] == pytest.approx(max(gains))
    assert gains[-1] < gains[0]


@pytest.mark.slow
def test_particles_are_closer_to_the_truth_than_samples(run, tmp_path):
    shares = {name: ast.literal_eval(text) for name, text in run("particles", "--plot", str(tmp_path / "plot.png"))}
    errors = {name: sum(abs(own[key] - p) for key, p in shares["true"].items()) / 2 for name, own in shares.items()}
    assert errors["Particles"] < 0.12 < 0.25 < errors["Sample"]
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0
