"""The recipes with tools and rewards, on tiny models. The slow tests run them as they are."""

import random
import re
import runpy
import threading
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import tokenizers
import transformers
from support import toys

import jaxgen

EXAMPLES = Path(__file__).parents[2] / "examples"


def recipe(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def guessing_pipeline():
    """So few words that a random model calls the calculator, and sometimes answers rightly."""
    words = ["?", "<calc>6*7</calc>", "1", "<end>", "42", "2"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tok = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tok.chat_template = (
        "{% for m in messages[5:] %}{{ m.role }}\n{{ m.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    return jaxgen.Pipeline(
        jaxgen.models.add_lora(toys.transformer(vocab_size=len(words)), 4, key=jax.random.key(0)), tok
    )


def with_a_slow_first_call(names, width):
    """Makes the first call of the tool wait until all the other episodes of its step are over."""
    play, tool, ended, first = names["play"], names["calculator"], threading.Semaphore(0), threading.Lock()

    def counted(*arguments):
        episode = play(*arguments)
        ended.release()
        return episode

    def slow(expression):
        if first.acquire(blocking=False):
            assert all(ended.acquire(timeout=300) for _ in range(width - 1)), "an episode waits for another's tool"
        return tool(expression)

    names.update(play=counted, calculator=slow)


def test_the_calculator_loop_learns_with_no_waiting_and_no_recompiling(compilations):
    calculator, pipe = recipe("calculator"), guessing_pipeline()
    with_a_slow_first_call(calculator["train"].__globals__, 16)
    rewards, turns, compiled = [], set(), []
    with pipe.engine(batch_size=4) as engine:
        steps = calculator["train"](
            pipe, engine, [(6, 7)] * 12, optax.adam(0.02), width=16, length=48, rng=random.Random(0)
        )
        for episodes, each in steps:
            rewards.append(each.mean())
            turns |= {sum(m["role"] == "assistant" for m in episode.messages[5:]) for episode in episodes}
            compiled.append(len(compilations))
        assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3
        assert len(turns) > 1
        assert compilations.count("jit(update)") == 1
        # Which batch sizes the engine meets depends on the threads, so a late step may still bring a new one.
        assert any(0 < reward < 1 and not new for reward, new in zip(rewards[:-1], np.diff(compiled), strict=True))


@pytest.mark.slow
def test_a_chat_model_learns_to_use_the_calculator(capsys):
    recipe("calculator")["main"](["--steps", "4"])
    steps = re.findall(r"reward (\S+), turns \[(.*?)\]", capsys.readouterr().out)
    assert float(steps[0][0]) + 0.4 < min(float(reward) for reward, _ in steps[-2:])
    assert {"1", "2"} <= set(steps[0][1].split(", "))


def test_the_tree_search_takes_the_best_node_and_its_caches_hold_the_whole_text():
    policy, prompt = toys.transformer(), [5, 6, 7]
    judge = jaxgen.models.add_head(toys.transformer(seed=1))
    judge.classifier.weight[...] = np.random.default_rng(0).standard_normal((1, 32), np.float32)
    keys, nodes, waiting = jax.random.split(jax.random.key(0), 5), [], []
    for node, children in recipe("tree_search")["search"](
        policy, judge, prompt, keys, depth=3, width=3, max_new_tokens=4
    ):
        assert all(node.reward >= other.reward for other in waiting)
        waiting = [other for other in waiting + children if other is not node and len(other.steps) < 3]
        nodes += children
    texts = [prompt + [token for step in node.steps for token in step] for node in nodes]
    assert {len(node.steps) for node in nodes} == {1, 2, 3}
    assert [node.of_policy.tokens[0, : node.of_policy.lengths[0]].tolist() for node in nodes] == texts
    np.testing.assert_allclose([node.reward for node in nodes], jaxgen.decode.classify(judge, texts)[:, 0], atol=1e-4)


@pytest.mark.slow
def test_the_stand_in_judge_learns_its_pairs_and_serves_as_a_saved_reward_model(capsys, tmp_path):
    names, pipe = recipe("tree_search"), jaxgen.Pipeline.from_pretrained("distilbert/distilgpt2")
    judge = names["cheerful_judge"](pipe.model, pipe.tokenizer, pipe.tokenizer.encode("So."))
    rewards = jaxgen.Pipeline(judge, pipe.tokenizer).classify(
        [f"So.{text}" for pair in names["PAIRS"] for text in pair]
    )
    assert (rewards[::2] > rewards[1::2]).all()
    jaxgen.save_model(judge, tmp_path)
    flags, shown = ["--model", "distilbert/distilgpt2", "--prompt", "So.", "--expansions", "2"], []
    for more in ([], ["--reward-model", str(tmp_path)]):
        names["main"](flags + more)
        shown.append(capsys.readouterr().out)
    assert shown[0] == shown[1]
    assert [line.split()[0] for line in shown[0].splitlines()] == ["expanded", "expanded", "best"]
