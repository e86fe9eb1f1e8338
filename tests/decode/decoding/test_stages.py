"""A long run's cache grows in stages, so that a step reads about the tokens that it holds."""

import functools
import re

import jax
import numpy as np
import pytest
from support import toys

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen._core import memory
from jaxgen.decode._decoding import loop
from jaxgen.decode._request import footprint, shapes

MODEL = toys.transformer(num_hidden_layers=1, max_position_embeddings=2**17)
WINDOWED = {"model_type": "gemma2", "sliding_window": 48, "head_dim": 8, "query_pre_attn_scalar": 8}
PROMPTS = [[5, 6, 7], [8] * 9]
CASES = {
    "sample": ({}, {"strategy": decode.Sample(), "transform": tx.repetition_penalty(1.5), "return_prefix": True}),
    "beams": ({}, {"strategy": decode.Beam(2), "top_logprobs": 1}),
    "window and draft": (WINDOWED, {"draft": decode.PromptLookup(2), "transform": lambda logits, context: logits}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_jitted", [False, True], ids=["python", "jit"])
def test_stages_change_no_result(case, is_jitted, monkeypatch):
    model, options = (
        toys.transformer(**{"num_hidden_layers": 1 + bool(CASES[case][0]), **CASES[case][0]}),
        CASES[case][1],
    )
    run = functools.partial(decode.generate, max_new_tokens=100, eos_token_id=(), key=jax.random.key(0), **options)
    expected, grown, original = run(model, PROMPTS), [], loop._next_stage
    for name, size in {"FIRST_STAGE": 32, "_SNUG": 4, "ROOMY": 16}.items():
        monkeypatch.setattr(shapes, name, size)
    monkeypatch.setattr(loop, "_next_stage", lambda *given: grown.append(given) or original(*given))
    staged = (jax.jit(run) if is_jitted else run)(model, **toys.padded(PROMPTS))
    assert len(grown) >= 2
    toys.assert_same(staged.replace(prefix=None), expected.replace(prefix=None))
    if staged.prefix is not None:
        toys.assert_same(*(decode.generate(model, prefix=out.prefix, max_new_tokens=2) for out in (staged, expected)))


def test_under_jit_each_loop_has_twice_the_slots_of_the_last():
    def slots(budget):
        run = jax.jit(functools.partial(decode.generate, max_new_tokens=budget))
        text = run.trace(MODEL, np.ones((3, 16), np.int32)).lower(lowering_platforms=("cuda",)).as_text()
        loops = [line for line in text.splitlines() if "stablehlo.while" in line]
        return [int(found[1]) for line in loops if (found := re.search(r"tensor<3x2x1x(\d+)x8xf32>", line))]

    assert slots(500) == [528]
    assert slots(6000) == [1024, 2048, 4096, 6160]


def test_a_checkpoints_huge_length_costs_nothing_until_it_is_used(tmp_path, monkeypatch):
    jaxgen.save_model(toys.transformer(num_hidden_layers=1, head_dim=256, max_position_embeddings=2**17), tmp_path)
    (tmp_path / "generation_config.json").write_text('{"max_length": 131072}')
    model, held, original = jaxgen.load_model(tmp_path), [], loop.run_pass
    monkeypatch.setattr(
        loop, "run_pass", lambda *given: held.append(jax.tree.leaves(given[3])[0].shape[3]) or original(*given)
    )
    options = {"generation_config": {}, "eos_token_id": (), "stop_when": lambda context: context.num_generated >= 3}
    monkeypatch.setattr(memory, "device_memory", lambda devices=None: 2**28)
    monkeypatch.setattr(footprint, "device_memory", lambda devices=None: 2**28)
    assert decode.generate(model, [[5]], **options).lengths.item() == 3
    assert held == [1024] * 3
    with pytest.raises(ValueError, match="would need at least"):
        decode.generate(model, [[5]], **options, max_length=131072)


def test_running_ahead_costs_one_idle_step_and_changes_no_result(monkeypatch):
    passes, original = [], loop.run_pass
    monkeypatch.setattr(loop, "run_pass", lambda *arguments: passes.append(1) or original(*arguments))

    def run(ahead_from, budget):
        passes.clear()
        monkeypatch.setattr(loop, "_steps_before_running_ahead", lambda: ahead_from)
        options = {"strategy": decode.Beam(2), "eos_token_id": (), "stop_when": after_five}
        return decode.generate(MODEL, PROMPTS, max_new_tokens=budget, **options), len(passes)

    (expected, needed), (ahead, taken) = run(99, 20), run(0, 20)
    toys.assert_same(ahead, expected, atol=0)
    assert (needed, taken, run(0, 4)[1]) == (5, 6, 4)


def after_five(context):
    return context.num_generated >= 5
