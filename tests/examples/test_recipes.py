"""Runs each recipe at a reduced size, and checks what it prints against transformers."""

import ast
import functools
import itertools
import re
import runpy
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch
from support.oracle import generate_alone
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"
GPT2, T5 = "distilbert/distilgpt2", "google/flan-t5-small"


@pytest.fixture
def run(capsys):
    """Calls a recipe's `main` with flags, and returns what it printed."""

    def run(recipe, **flags):
        argv = []
        for name, value in flags.items():
            argv += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, list) else [value])]
        runpy.run_path(str(EXAMPLES / f"{recipe}.py"))["main"](argv)
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def gpt2():
    return AutoModelForCausalLM.from_pretrained(GPT2).eval()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GPT2)


def found(pattern, text):
    """The groups of each line that matches, with numbers and quoted strings evaluated."""
    rows = [match.groups() for match in re.finditer(f"^{pattern}$", text, re.MULTILINE)]
    return [tuple(ast.literal_eval(group) if group[0] in "-0123456789'\"" else group for group in row) for row in rows]


@torch.no_grad()
def logprobs(model, prompt, continuation):
    logits = model(torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(continuation)), continuation].numpy()


def test_beams_extend_their_parents_and_the_winner_is_that_of_transformers(run, gpt2, tokenizer):
    prompt = "The best thing about the sea is"
    shown = run("watch_beams", prompt=prompt, num_beams=3, max_new_tokens=5)

    beams = found(r"  beam \d from (\d) +(\S+)  (.*)", shown)
    steps = [beams[start : start + 3] for start in range(0, len(beams), 3)]
    assert len(steps) == 5
    for before, after in itertools.pairwise(steps):
        assert all(text.startswith(before[parent][2].rstrip("\N{REPLACEMENT CHARACTER}")) for parent, _, text in after)
    assert any(len({parent for parent, _, _ in step}) < 3 for step in steps[1:]), "no beam was ever dropped"

    (best,) = generate_alone(gpt2, tokenizer.encode(prompt), num_beams=3, max_new_tokens=5)
    winner = tokenizer.decode(best.tokens)
    assert found("winner: (.*)", shown) == [(winner,)]
    assert steps[-1][0][1:] == (pytest.approx(best.logprobs.sum(), abs=2e-3), winner)
    settled = [text for (text,) in found(r"step \d, settled: (.*)", shown)]
    assert settled[-2] and all(winner.startswith(text) for text in settled)


def test_the_rule_forces_its_token_and_new_ids_do_not_recompile(run, gpt2, tokenizer, compilations):
    prompt = "Yesterday I walked from"
    shown = run("custom_rule", prompt=prompt, after=" the", force=[" purple", " ancient"], max_new_tokens=6)
    texts = dict(found(r"(.*?): perplexity \S+ (.*)", shown))

    ids, the = tokenizer.encode(prompt), tokenizer.encode(" the")
    for word in ("purple", "ancient"):
        bias = [[the + tokenizer.encode(f" {word}"), 1e4]]
        (expected,) = generate_alone(gpt2, ids, max_new_tokens=6, repetition_penalty=1.1, sequence_bias=bias)
        assert texts[word] == prompt + tokenizer.decode(expected.tokens)
        assert f" the {word}" in texts[word]
        assert word not in texts["no rule"]
    assert compilations.count("jit(_choose_tokens)") == 2, "one choice without a rule, and one for both rules"
    assert compilations.count("jit(_pass)") == 1


def test_the_rule_refuses_a_word_of_several_tokens(run, capsys):
    with pytest.raises(SystemExit):
        run("custom_rule", force=" heliotrope")
    assert "' heliotrope' is 4 tokens" in capsys.readouterr().err


def test_confidence_shows_the_models_probabilities_and_plots_perplexity(run, gpt2, tokenizer, tmp_path):
    question, gold, image = "The Statue of Liberty stands in New", " York Harbor.", tmp_path / "plot.png"
    shown = run("confidence", question=question, gold=gold, num_prompts=2, max_new_tokens=8, output=image)

    (own,) = generate_alone(gpt2, tokenizer.encode(question), max_new_tokens=8)
    percentages, texts = zip(*found(r" +(\S+)% (.*)", shown), strict=True)
    assert list(texts) == [tokenizer.decode(token) for token in own.tokens]
    np.testing.assert_allclose(percentages, 100 * np.exp(own.logprobs), atol=0.06)

    sure = np.argmax(np.exp(own.logprobs) < 0.5)
    assert sure > 0
    assert found("while at least 50% sure: (.*)", shown) == [(tokenizer.decode(own.tokens[:sure]),)]

    expected = logprobs(gpt2, tokenizer.encode(question), tokenizer.encode(gold)).sum()
    totals = dict(found(r"(\w+) answer: log-probability (\S+),.*", shown))
    assert totals == pytest.approx({"own": own.logprobs.sum(), "gold": expected}, abs=0.006)

    medians = dict(found(r"(.*): median perplexity (\S+)", shown))
    assert len(medians) == 6
    assert max(medians["beam 4"], medians["greedy"]) < min(medians["top-p 0.9"], medians["pure sampling"])
    assert matplotlib.image.imread(image).std() > 0


def test_the_noisy_channel_has_the_scores_of_transformers_and_changes_the_winner(run, gpt2, tokenizer):
    source = "Wir müssen dieses Problem heute lösen."
    shown = run("noisy_channel", source=source, num_beams=4, max_new_tokens=12, weight=0.5)
    rows = found(r" +(\d) +(\S+) +(\S+) +(\S+) +(\S+)  (.*)", shown)

    t5, pieces = (
        AutoModelForSeq2SeqLM.from_pretrained(T5).eval().requires_grad_(False),
        AutoTokenizer.from_pretrained(T5),
    )
    encode = functools.partial(pieces.encode, return_tensors="pt")
    settings = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 12}
    expected = []
    for beam, result in enumerate(
        generate_alone(t5, pieces.encode(f"translate German to English: {source}"), **settings)
    ):
        text = pieces.decode(result.tokens, skip_special_tokens=True)
        reverse = -t5(encode(f"translate English to German: {text}"), labels=encode(source)).loss.item()
        language = logprobs(gpt2, [tokenizer.bos_token_id], tokenizer.encode(text)).mean()
        expected.append((beam, result.score, reverse, language, result.score + 0.5 * (reverse + language), text))

    assert rows == [pytest.approx(row, abs=1e-3) for row in sorted(expected, key=lambda row: -row[4])]
    assert rows[0][0] != 0


def test_policy_gradient_raises_the_reward_without_recompiling(run, compilations, tmp_path):
    shown = run("policy_gradient", max_new_tokens=4, steps=10, output=tmp_path)
    steps = found(r"step +\d+: reward (\S+), KL (\S+), entropy \S+, ratio (\S+)  .* \(\d+ letters\).*", shown)
    rewards, divergences, ratios = zip(*steps, strict=True)
    assert len(rewards) == 10
    assert min(rewards[-3:]) > max(rewards[:3])
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 1
    assert divergences[0] == 0 < divergences[-1]
    assert set(ratios) == {1}  # Two turns on a kept prefix, scored as one row.
    assert compilations[compilations.index("jit(update)") :] == ["jit(update)"]
    assert (tmp_path / "adapter_model.safetensors").is_file()
