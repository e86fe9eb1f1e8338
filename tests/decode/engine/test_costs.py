"""What the engine asks of a device: passes, memory, compilations, dispatches and collectives."""

import copy
import re

import jax
import numpy as np
import pytest
from support import toys
from support.own_models import Counting, count_fed, mixer
from support.requests import assert_as_alone, result_of, run

from jaxgen import decode, models
from jaxgen import transforms as tx
from jaxgen._core import memory, programs
from jaxgen.decode._engine import footprint, prefill, weights
from jaxgen.decode._engine.runner import Runner
from jaxgen.decode._request.inputs import PromptArguments
from jaxgen.decode._request.plan import make_plan
from jaxgen.models._checkpoints.random import random_model

THIN = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "max_position_embeddings": 16384}
DEEP = toys.transformer(num_hidden_layers=8, **THIN)
SHALLOW = toys.transformer(num_hidden_layers=1, **THIN)


def ids(length, seed=0):
    return np.random.default_rng([seed, length]).integers(4, toys.VOCAB, length).tolist()


def request(prompt, budget, seed=0, **options):
    return {"input_ids": prompt, "max_new_tokens": budget, "key": jax.random.key(seed), "eos_token_id": (), **options}


def rollouts(seed=0, budget=200):
    """32 of uneven lengths, after four prompts of 1,050 that share 700."""
    prompts = [ids(700, seed) + ids(350, 10 * seed + n) for n in range(4)]
    budgets = [budget, *np.random.default_rng(seed).integers(budget // 10, budget, 31).tolist()]
    return [request(prompts[n // 8], budget, n, strategy=decode.Sample()) for n, budget in enumerate(budgets)]


def finish_compiling():
    programs.wait_for_compilations()


@pytest.fixture(params=[32, 128], ids=["pages of a CPU", "pages of an accelerator"])
def page(request, monkeypatch):
    for module in (footprint, prefill):
        monkeypatch.setattr(module, "page_size", lambda: request.param)
    return request.param


def test_a_deep_model_takes_the_path_of_real_ones():
    assert not weights.Weights(DEEP).compiles_at_once


def test_rollouts_cost_what_their_distinct_tokens_cost(page):
    engine, asked = decode.Engine(DEEP, batch_size=32, cache_tokens=12_000), rollouts()
    held, needed = [], []

    def check_memory(step):
        sequences = [one for job in engine._runner.running for one in job.sequences]
        prompts = {tuple(one.tokens[:1050]) for one in sequences}
        distinct = 700 + 350 * len(prompts) + sum(len(one.tokens) - 1050 for one in sequences)
        held.append(engine.stats().used_tokens)
        needed.append(distinct + page * len(sequences))
        # At worst, a row has both a copy of its prompt's last page and a page that it has just begun.
        assert held[-1] <= needed[-1] + page * len(sequences)

    updates = run(engine, asked, each_step=check_memory)
    stats = engine.stats()
    assert sum(held) <= 1.05 * sum(needed)
    assert stats.passes <= 1.25 * 210
    assert (stats.prompt_tokens, stats.preemptions) == (32 * 1050, 0)
    assert stats.prompt_tokens - stats.cached_tokens <= 700 + 4 * 350
    assert stats.generated_tokens == sum(one["max_new_tokens"] for one in asked)
    assert_as_alone(DEEP, asked[:1], updates[:1])


def test_samples_beams_and_guidance_share_a_pass(page):
    asked = [request(ids(length), 120, strategy=decode.Sample(4)) for length in (100, 600, 1100, 2100)]
    asked += [request(ids(40, width), 120, strategy=decode.Beam(width)) for width in (2, 5)]
    asked += [request(ids(50), 120, generation_config={"guidance_scale": 1.5}), request(ids(60), 120)]
    engine = decode.Engine(DEEP, batch_size=8, cache_tokens=12_000)
    updates = run(engine, asked)
    assert engine.stats().passes <= 1.25 * 135
    assert_as_alone(DEEP, asked[5:6], updates[5:6])


def test_a_third_job_compiles_nothing(compilations):
    engine = decode.Engine(DEEP, batch_size=32, cache_tokens=12_000)
    for seed in range(3):
        finish_compiling()
        compilations.clear()
        run(engine, rollouts(seed, 50))
    finish_compiling()
    assert not compilations


WARM = {
    "samples": (SHALLOW, lambda x: {"strategy": decode.Sample(2), "transform": tx.top_p(x)}),
    "deep": (DEEP, lambda x: {}),
    "beams": (SHALLOW, lambda x: {"strategy": decode.Beam(2, length_penalty=x)}),
    "draft": (SHALLOW, lambda x: {"draft": decode.PromptLookup(2)}),
    "window": (toys.transformer(model_type="gemma2", sliding_window=12, head_dim=8), lambda x: {}),
    "encoder-decoder": (toys.transformer("t5", num_layers=1), lambda x: {}),
}


@pytest.mark.parametrize(
    "kind", [*list(WARM)[:3], *(pytest.param(kind, marks=pytest.mark.slow) for kind in list(WARM)[3:])]
)
def test_nothing_compiles_after_warm_up(kind, compilations):
    (model, options), rng = WARM[kind], np.random.default_rng(0)
    engine = decode.Engine(model, batch_size=3, cache_tokens=1200 if model.is_encoder_decoder else 600)
    asked = [
        request(ids(30)[: rng.integers(30)] + ids(length, n), int(rng.integers(1, 41)), n, **options(0.5 + n % 2 / 4))
        for n, length in enumerate([1, 300, 20, 70, 140, 3, 200, 200])
    ]
    engine.warm_up(max_new_tokens=40, eos_token_id=(), key=jax.random.key(0), **options(0.9))
    before = engine.stats()
    assert before.compilations
    assert before.compile_seconds
    compilations.clear()
    updates = run(engine, asked, [0, 2, 2, 5, 9, 30, 31, 31], {3: 4})
    finish_compiling()
    assert not compilations
    assert engine.stats().compilations == before.compilations
    assert_as_alone(model, asked[-1:], updates[-1:])


@pytest.mark.parametrize("rows", [4, 256])
def test_a_step_dispatches_two_programs_once_the_whole_pass_is_compiled(rows, monkeypatch, compilations):
    engine = decode.Engine(DEEP, batch_size=rows, cache_tokens=64 * 256)
    for n in range(rows):
        engine.submit(ids(3, n), max_new_tokens=60, eos_token_id=())
    while engine.stats().generated_tokens < 30 * rows:
        engine.step()
    finish_compiling()
    compilations.clear()
    called, call = [], programs.Program.__call__
    monkeypatch.setattr(programs.Program, "__call__", lambda *a, **k: called.append(a[0]) or call(*a, **k))
    for _ in range(8):
        engine.step()
    assert len(called) == 2 * 8
    assert not compilations


def test_a_pipeline_compiles_a_whole_pass_only_for_a_shape_that_it_keeps_using(monkeypatch):
    monkeypatch.setattr(weights, "_SHORT_JOB", 24)
    history = weights.History()
    monkeypatch.setattr(weights, "_history", lambda maker: history)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    queued, whole = [], programs.Program(weights.paged_pass)
    monkeypatch.setattr(whole, "compile_in_thread", lambda *arguments, **static: queued.append(arguments[2].tree.shape))
    monkeypatch.setattr(weights, "run_paged_pass", whole)

    def call(*prompts):
        runner = Runner(DEEP, len(prompts), is_lasting=False)
        plan = make_plan(DEEP, max_new_tokens=16, eos_token_id=())
        list(runner.completed((runner.make_job(plan, PromptArguments([one])) for one in prompts), 4, id))
        return runner.weights.history

    call(ids(5))
    assert not call(ids(5), ids(6), ids(7)).has_tiles
    assert not queued
    call(ids(5))
    assert set(queued) == {(1, 3)}
    assert call(*(ids(200) + ids(3, n) for n in range(3))).has_tiles


def test_a_short_prompt_does_not_wait_for_a_long_one():
    engine = decode.Engine(SHALLOW, batch_size=2)
    engine.submit(ids(9000), max_new_tokens=1)
    engine.step()
    ticket = engine.submit(ids(5), max_new_tokens=4, eos_token_id=())
    assert ticket in [update.ticket for _ in range(3) for update in engine.step()]


def test_no_collective_crosses_the_data_axis_in_a_pass(tmp_path, monkeypatch):
    models.save_model(toys.transformer(), tmp_path)
    model, texts = models.load_model(tmp_path, mesh=jax.make_mesh((4, 1), ("data", "model"))), []

    def run_and_read(*arguments, **static):
        form, leaves = run_pass._form(arguments, static)
        texts.append(form.jitted.lower(*leaves).compile().as_text())
        return run_pass(*arguments, **static)

    run_pass = weights.run_paged_pass
    monkeypatch.setattr(weights, "run_paged_pass", run_and_read)
    run(decode.Engine(model, batch_size=8), [request(ids(5, n), 1) for n in range(8)])
    assert len(texts) >= 2
    assert not re.findall(r"all-gather|all-to-all|all-reduce|collective-permute", "".join(texts))


@pytest.mark.parametrize("kinds", [("full",), ("window", "recurrent")], ids=["attention", "window and state"])
def test_a_later_turn_or_sample_is_fed_only_what_is_new_whichever_request_came_between(kinds):
    model = Counting(mixer(*kinds))
    engine, first = decode.Engine(model, batch_size=2), request(ids(60), 4)
    answer = result_of(run(engine, [first, request(ids(50), 4)])[0]).tolist()[0][0]
    for asked, new in ((request(ids(60) + answer + [9, 9], 4), 2), (first, 0)):
        updates, fed = count_fed(lambda asked=asked: run(engine, [asked]))
        assert fed == new + 4
        assert_as_alone(model, [asked], updates)


def held_tokens(engine):
    """By the arrays on the device, and not by the engine's own count."""
    admission = engine._runner._admission
    arrays = admission.pool.layers, [batch.arrays[0] for batch in admission.batches.values()]
    return (
        footprint._bytes([arrays, [kept.state for kept in admission.pool.snapshots]]) / admission._footprint.token_bytes
    )


@pytest.mark.parametrize("kind", ["beams", "sources"])
def test_the_bound_holds(kind):
    if kind == "beams":
        model, bound = SHALLOW, 4096
        asked = [request(ids(9, n), 8 if n else 500, strategy=decode.Beam(2)) for n in range(64)]
    else:
        model, bound, asked = WARM["encoder-decoder"][0], 1024, [request(ids(1000, n), 4) for n in range(16)]
    engine, held = decode.Engine(model, batch_size=64, cache_tokens=bound), []
    updates = run(engine, asked, each_step=lambda step: held.append(held_tokens(engine)))
    assert bound / 2 < max(held) <= bound
    assert_as_alone(model, asked[-1:], updates[-1:])


def test_a_recurrent_state_is_charged_what_it_takes():
    layers = ["linear_attention", "full_attention"]
    model = random_model(toys.config("llama", model_type="qwen3_5_text", head_dim=8, layer_types=layers))
    engine, asked = decode.Engine(model, batch_size=2), [request(ids(40) + ids(n), 8) for n in (3, 20)]
    engine.submit(**asked[0])
    engine.step()
    one, two = (footprint._bytes(jax.eval_shape(lambda n=n: model.init_cache(1, n))) for n in (63, 64))
    assert engine.stats().used_tokens == round(two / (two - one)) > 1000
    while engine.pending:
        engine.step()
    assert_as_alone(model, asked, run(engine, asked))


def test_without_a_mesh_the_default_bound_is_that_of_one_device(monkeypatch):
    class Device:
        def memory_stats(self):
            return {"bytes_limit": 2**30}

    monkeypatch.setattr(jax, "local_devices", lambda: [Device()] * 8)
    monkeypatch.setattr("jaxgen.decode._request.footprint.device_memory", memory.device_memory.__wrapped__)
    token = 2 * 2 * 4 * 4  # Keys and values, of two heads of four floats.
    assert decode.Engine(SHALLOW, batch_size=1).stats().cache_tokens == pytest.approx(0.75 * 2**30 / token, rel=0.01)


def test_requests_that_are_cancelled_while_they_wait_cost_nothing(compilations):
    engine, one = decode.Engine(SHALLOW, batch_size=2), request(ids(5), 4)
    engine.cancel(engine.submit(**one))
    compilations.clear()
    for _ in range(511):
        engine.cancel(engine.submit(**one))
    assert [update.result.tolist() for update in engine.step()] == [[[[]]]] * 512
    assert (compilations, engine.stats().passes, engine._runner._admission.pool.layers) == ([], 0, [])


def test_latent_attention_with_an_8_bit_cache_in_four_rows():
    sizes = {"kv_lora_rank": 16, "q_lora_rank": None, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
    model = copy.copy(
        toys.transformer(model_type="deepseek_v3", num_key_value_heads=4, first_k_dense_replace=2, **sizes)
    )
    model.cache_dtype = "int8"
    asked = [request(ids(5 + n), 8) for n in range(4)]
    for one, own in zip(asked, run(decode.Engine(model, batch_size=4), asked), strict=True):
        assert result_of(own).tolist() == decode.generate(model, **one).tolist()
