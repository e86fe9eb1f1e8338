"""`submit(model=)`: each request gets what `generate` gives on its own model, and the variants share their passes."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.tree_util import Partial
from support import toys
from support.grids import grid
from support.requests import result_of, run

import jaxgen
from benchmarks.tiny import TINY
from jaxgen import decode, models
from jaxgen.decode._engine import variants
from jaxgen.models._checkpoints.random import random_model

MODEL = toys.transformer()
START = (np.arange(40) % 19 + 4).tolist()


def adapted(model, seed, rank=2, targets=None):
    fresh = models.add_lora(model, rank, key=jax.random.key(seed), targets=targets, alpha=3)
    graph, factors, frozen = nnx.split(fresh, nnx.LoRAParam, ...)
    rng = np.random.default_rng(seed)
    return nnx.merge(graph, jax.tree.map(lambda x: jax.device_put(rng.normal(0, 0.1, x.shape)), factors), frozen)


def steer(vector, strength, hidden, layer, positions):
    return hidden + strength * vector * (positions[..., None] % 2)


def steered(model, seed, **options):
    vector = np.random.default_rng(seed).standard_normal(model.hidden_state_widths[0], np.float32)
    return models.intervene(model, Partial(steer, vector, 1.0 + seed), layers=[0], **options)


VARIANTS = [
    lambda model, seed: model,
    lambda model, seed: adapted(model, seed, 2, ["q_proj", "v_proj"]),
    lambda model, seed: adapted(model, seed, 3),
    steered,
    lambda model, seed: steered(adapted(model, seed, 3), seed),
]
RULES = [{}, {"strategy": decode.Beam(2)}, {"generation_config": {"guidance_scale": 1.5}}]


def request(model, length=40, **options):
    return {"model": model, "input_ids": START[:length], "max_new_tokens": 4, "eos_token_id": (), **options}


def assert_as_alone(asked, updates):
    for one, own in zip(asked, updates, strict=True):
        toys.assert_same(result_of(own).replace(prefix=None), decode.generate(**one).replace(prefix=None))


@settings(max_examples=5)
@given(
    st.lists(st.tuples(*map(st.sampled_from, (range(5), range(2), RULES, (20, 40)))), min_size=4, max_size=6),
    st.lists(st.integers(0, 4), min_size=6, max_size=6),
)
def test_random_variants_with_one_start(drawn, arrivals):
    made = {(kind, seed): VARIANTS[kind](MODEL, seed) for kind, seed, _, _ in drawn}
    asked = [request(made[kind, seed], length, **rules) for kind, seed, rules, length in drawn]
    assert_as_alone(asked, run(decode.Engine(MODEL, batch_size=2, cache_tokens=512), asked, arrivals))


@pytest.mark.parametrize("kinds", [(0, 1, 2, 2), (3, 3, 4, 4)], ids=["adapters", "interventions"])
def test_variants_share_their_passes_and_no_page(kinds):
    engine, plain = decode.Engine(MODEL, batch_size=4), decode.Engine(MODEL, batch_size=4)
    asked = [request(VARIANTS[kind](MODEL, seed), 20) for seed, kind in enumerate(kinds)]
    assert_as_alone(asked, run(engine, asked))
    run(plain, [request(None) | {"input_ids": [seed + 4, *START[:19]]} for seed in range(4)])
    assert (engine.stats().passes, engine.stats().cached_tokens) == (plain.stats().passes, 0)
    assert_as_alone(asked[-1:], run(engine, asked[-1:]))
    assert engine.stats().cached_tokens >= 19


def test_a_new_variant_compiles_nothing_and_a_finished_one_is_freed(compilations):
    engine = decode.Engine(MODEL, batch_size=2, cache_tokens=512)
    run(engine, [request(steered(adapted(MODEL, seed, 3), seed)) for seed in range(3)])
    asked = [request(steered(adapted(MODEL, seed, 3), seed)) for seed in range(3, 9)]
    held, sizes = weakref.ref(jax.tree.leaves(nnx.state(asked[0]["model"].model, nnx.LoRAParam))[0]), set()
    compilations.clear()
    banks = engine._runner._variants._banks.values()
    run(engine, asked, each_step=lambda step: sizes.update(len(x) for bank in banks for x in bank.arrays.values()))
    assert not compilations and sizes == {3}  # A slot for each running request, and one of zeros.
    del asked
    gc.collect()
    assert held() is None and not any(bank.arrays for bank in banks) and not engine._runner.weights.variants


def test_requests_wait_for_a_slot_in_a_full_bank(monkeypatch):
    monkeypatch.setattr(variants, "_SHARE_OF_MEMORY", 0)
    engine, running = decode.Engine(MODEL, batch_size=2), []
    asked = [request(adapted(MODEL, seed, 3)) for seed in range(2)]
    assert_as_alone(asked, run(engine, asked, each_step=lambda step: running.append(engine.stats().running)))
    assert max(running) == 1


def test_a_vector_that_is_changed_in_place_is_a_new_variant():
    vector, engine = np.ones(32, np.float32), decode.Engine(MODEL, batch_size=2)
    asked = [request(models.intervene(MODEL, Partial(steer, vector, 1.0), layers=[0]))]
    run(engine, asked)
    vector[::2] = -3
    assert_as_alone(asked, run(engine, asked))


def test_new_weights_go_under_waiting_variants_and_old_ones_are_refused():
    new, engine = toys.transformer(seed=1), decode.Engine(MODEL, batch_size=2)
    asked = [request(adapted(MODEL, 0, 3))]
    updates = run(engine, asked, each_step=lambda step: step or engine.update_weights(new))
    assert_as_alone([request(adapted(new, 0, 3))], updates)
    with pytest.raises(ValueError, match="does not share the engine's current weights"):
        engine.submit(**asked[0])


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: toys.transformer(seed=1), ValueError, "does not share"),
        (lambda: models.with_attention(MODEL, mask=lambda *at: at[3] > 0), ValueError, "differs in another way"),
        (lambda: models.intervene(MODEL, lambda x, *_: x, rows=jnp.ones(2)), ValueError, "give it one row"),
        (lambda: "adapter", TypeError, "must be a decode.Model"),
    ],
)
def test_other_models_are_refused(make, error, cause):
    with pytest.raises(error, match=cause):
        decode.Engine(MODEL, batch_size=2).submit(**request(make()))


def test_the_prefix_of_a_beam_search_is_the_variants():
    model = steered(adapted(MODEL, 0, 3), 0)
    asked = request(model, 9, strategy=decode.Beam(2), prefix=decode.prefill(model, START[:5]), return_prefix=True)
    (updates,) = run(decode.Engine(MODEL, batch_size=2), [asked])
    prefixes = result_of(updates).prefix, decode.generate(**asked).prefix
    toys.assert_same(*(decode.generate(asked["model"], prefix=each, max_new_tokens=2) for each in prefixes))


def test_quantised_weights_on_a_mesh(tmp_path):
    jaxgen.save_model(toys.transformer(num_hidden_layers=1), tmp_path)
    model = jaxgen.load_model(tmp_path, quantize="int8", mesh=jax.make_mesh((2, 2), ("data", "model")))
    alone = jaxgen.load_model(tmp_path, quantize="int8")
    asked, expected = ([request(steered(adapted(each, n), n), 9) for n in range(3)] for each in (model, alone))
    assert_as_alone(expected, run(decode.Engine(model, batch_size=4), asked))


@pytest.mark.parametrize("name", grid([name for name in TINY if name != "whisper"], ["deepseek_v3", "t5"]))
def test_each_family(name):
    kind, fields = TINY[name]
    model = random_model({"model_type": kind, "vocab_size": toys.VOCAB, "eos_token_id": 3, **fields}, scale=0.25)
    asked = [request(adapted(model, seed), 9) for seed in range(2)]
    assert_as_alone(asked, run(decode.Engine(model, batch_size=2), asked))


def test_a_deep_model_by_blocks_and_after_warm_up(compilations):
    model = toys.transformer(num_hidden_layers=8, hidden_size=8, intermediate_size=8, num_attention_heads=2)
    asked, engine = (
        [request(adapted(model, seed)) for seed in range(2)],
        decode.Engine(model, batch_size=1, cache_tokens=64),
    )
    assert_as_alone(asked[:1], run(engine, asked[:1]))
    engine.warm_up(model=asked[0]["model"], max_new_tokens=4, eos_token_id=())
    jaxgen._core.programs.wait_for_compilations()
    compilations.clear()
    updates = run(engine, asked[1:])
    assert not compilations
    assert_as_alone(asked[1:], updates)
