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
from transformers import AutoModelForCausalLM, AutoTokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(capsys):
    """Calls a recipe's `main`, and returns the label and the rest of each line that it printed."""

    def run(recipe, *argv):
        runpy.run_path(str(EXAMPLES / f"{recipe}.py"))["main"](argv)
        return [line.split(": ", 1) for line in capsys.readouterr().out.splitlines()]

    return run


def test_steering_brings_up_its_subject(run):
    (_, plain), (_, steered) = run("steering", "--strengths", "0", "0.5")
    assert "ocean" in steered
    assert "ocean" not in plain


@pytest.mark.slow
def test_contrastive_decoding_repeats_less(run):
    words = {name: ast.literal_eval(text).split() for name, text in run("contrastive")}
    assert len(set(words["contrastive"])) > len(set(words["greedy"]))


@pytest.mark.slow
def test_dola_follows_its_formula_on_the_states_of_transformers(run):
    name, prompt = "openai-community/gpt2", "The largest planet in the solar system is"
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    ids = tokenizer.encode(prompt)
    for _ in range(8):
        states = theirs(torch.tensor([ids]), output_hidden_states=True).hidden_states
        late, *early = (theirs.lm_head(states[i][0, -1]).log_softmax(-1).detach().numpy() for i in (-1, 2, 4, 6))
        furthest = max(early, key=lambda logprobs: jensenshannon(np.exp(logprobs), np.exp(late)))
        ids.append(int(np.where(late >= late.max() + np.log(0.1), late - furthest, -np.inf).argmax()))
    texts = dict(run("dola", "--prompts", prompt))
    assert texts["greedy"] != texts["DoLa"] == repr(tokenizer.decode(ids))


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
