"""`Engine`: each request gets what `generate` gives it alone, whatever runs beside it."""

import gc
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import toys
from support.checkpoints import tuned
from support.oracles.searches import STRATEGIES
from support.own_models import mixer
from support.requests import assert_as_alone, result_of, run

from jaxgen import decode, models
from jaxgen import transforms as tx
from jaxgen.decode._engine import footprint

MODEL = toys.transformer(num_hidden_layers=1)
TRIGRAM = toys.trigram(toys.trigram_table(8))
ENDLESS = {"eos_token_id": ()}


def ids(length, seed=0):
    return np.random.default_rng([seed, length]).integers(4, toys.VOCAB, length).tolist()


def request(length, budget, seed=0, **options):
    return {"input_ids": ids(length, seed), "max_new_tokens": budget, "key": jax.random.key(seed), **options}


@pytest.fixture(autouse=True, scope="module")
def _small_pages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(footprint, "page_size", lambda: 8)
        yield


SETTINGS = [
    lambda x: ENDLESS,
    lambda x: {
        "strategy": decode.Sample(2),
        "transform": tx.chain(tx.repetition_penalty(1 + x), tx.temperature(0.5 + x)),
    },
    lambda x: {"strategy": decode.Beam(2, length_penalty=x)},
    lambda x: {"draft": decode.PromptLookup(2), **ENDLESS},
    lambda x: {"generation_config": {"guidance_scale": 1 + x}, **ENDLESS},
]


@st.composite
def requests(draw, settings=SETTINGS):
    options = draw(st.sampled_from(settings))(draw(st.sampled_from([0.25, 1.0])))
    start, rest = (
        ids(24)[: draw(st.sampled_from([0, 16, 19, 24]))],
        ids(draw(st.integers(0, 9)), draw(st.integers(0, 1))),
    )
    return request(0, draw(st.integers(0, 24)), draw(st.integers(0, 2)), **options) | {"input_ids": start + rest or [5]}


def scenarios(settings=SETTINGS):
    return st.tuples(
        st.lists(requests(settings), min_size=3, max_size=7),
        st.lists(st.integers(0, 12), min_size=7, max_size=7),
        st.dictionaries(st.integers(0, 6), st.integers(0, 10), max_size=2),
        st.integers(0, 40),
    )


def check_scenario(model, engine, scenario):
    """The update on the way brings equal weights, so that it drops every kept page and changes no result."""
    asked, arrivals, cancellations, updated_at = scenario
    updates = run(
        engine, asked, arrivals, cancellations, lambda step: step == updated_at and engine.update_weights(model)
    )
    for index, (one, own) in enumerate(zip(asked, updates, strict=True)):
        if index not in cancellations:
            assert_as_alone(model, [one], [own])
            continue
        steps = decode.stream(model, **one)
        for _ in zip(range(int(np.max(result_of(own).lengths))), steps, strict=False):
            pass
        steps.close()
        # Beams that had ended may be shorter than the search, so only their own updates can be compared.
        assert isinstance(one.get("strategy"), decode.Beam) or result_of(own).tolist() == steps.result().tolist()
    answers = [result_of(own).tolist()[0][0] for own in updates]
    turns = [
        one | {"input_ids": (one["input_ids"] + new + [7])[:36]}
        for one, new in zip(asked[-2:], answers[-2:], strict=True)
    ]
    assert_as_alone(model, turns, run(engine, turns))
    engine.update_weights(new := tuned(model))
    assert engine.stats().kept_tokens == 0
    assert_as_alone(new, turns, run(engine, turns))


@settings(max_examples=15)
@given(scenarios())
def test_any_requests_arrivals_cancellations_turns_and_weights_in_a_small_pool(scenario):
    check_scenario(MODEL, decode.Engine(MODEL, batch_size=4, cache_tokens=104), scenario)


KINDS = {
    "window and state": lambda: mixer("full", "window", "recurrent"),
    "encoder-decoder": lambda: toys.transformer("t5", num_layers=1),
    "window": lambda: toys.transformer(model_type="gemma2", sliding_window=12, head_dim=8, query_pre_attn_scalar=8),
    "steered": lambda: models.intervene(
        MODEL, jax.tree_util.Partial(lambda hidden, layer, at: hidden + jnp.cos(at)[..., None])
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_model_and_a_request_that_is_preempted(kind):
    model, asked = KINDS[kind](), [request(3 + 5 * n, 30 - n, n, **ENDLESS) for n in range(4)]
    engine = decode.Engine(model, batch_size=4, cache_tokens=128 if kind == "encoder-decoder" else 96)
    assert_as_alone(model, asked, run(engine, asked, [0, 0, 2, 3]))
    assert bool(engine.stats().preemptions) == model.resizable_cache


@pytest.mark.parametrize("kind", ["window", "window and state"])
@settings(max_examples=6)
@given(st.data())
def test_any_scenario_with_a_state_in_rows(kind, data):
    model, scenario = KINDS[kind](), data.draw(scenarios(SETTINGS if kind == "window" else SETTINGS[:3] + SETTINGS[4:]))
    check_scenario(model, decode.Engine(model, batch_size=4, cache_tokens=200 if kind == "window" else 600), scenario)


@pytest.mark.parametrize(
    "options",
    [
        *({"strategy": STRATEGIES[name]} for name in ("diverse_beam", "stochastic_beam")),
        {"strategy": decode.Particles(3)},
        {"draft": decode.DraftModel(toys.transformer(seed=1, num_hidden_layers=1), 2), "strategy": decode.Sample()},
        {"generation_config": {"guidance_scale": 1.5}, "negative_prompt_ids": [5] * 9},
        {"return_hidden": [1], "return_logits": "raw", "stop_when": lambda context: context.num_generated > 5},
    ],
    ids=["diverse", "stochastic", "particles", "draft model", "guidance", "records"],
)
def test_every_way_to_decode_runs_beside_a_plain_request(options):
    asked = [request(6, 8, **options), request(4, 30, **ENDLESS), request(11, 7, 1, **options)]
    assert_as_alone(MODEL, asked, run(decode.Engine(MODEL, batch_size=3), asked, [0, 0, 2]))


def test_new_rules_and_numbers_share_the_pass(compilations):
    engine = decode.Engine(MODEL, batch_size=4)

    def serve(transforms):
        compilations.clear()
        run(engine, [request(5, 6, n, transform=transform, **ENDLESS) for n, transform in enumerate(transforms)])
        return list(compilations)

    serve([tx.repetition_penalty(1.1 + n / 10) for n in range(4)])
    assert not serve([tx.repetition_penalty(2.1 + n / 10) for n in range(4)])
    assert {"jit(_choose_for_group)"} <= (small := set(serve([lambda logits, context: -logits] * 4)))
    assert not small & {"jit(paged_pass)", "jit(_pass)", "jit(_run_block)"}


def test_a_returned_prefix_goes_on_and_prefixes_of_any_size_join():
    asked = [
        request(5, 4, return_prefix=True, **ENDLESS),
        request(150, 6, return_prefix=True, strategy=decode.Sample(2)),
    ]
    results = list(map(result_of, run(decode.Engine(MODEL, batch_size=2), asked)))
    rows = [one["input_ids"] + new for one, result in zip(asked, results, strict=True) for new in result.tolist()[0]]
    joined = decode.Prefix.join([decode.prefill(MODEL, [ids(600)]), *(result.prefix for result in results)])
    expected = decode.generate(MODEL, [[*row, 7] for row in [ids(600), *rows]], max_new_tokens=3)
    toys.assert_same(decode.generate(MODEL, [[7]] * 4, prefix=joined, max_new_tokens=3), expected)
    with pytest.raises(ValueError, match="different models"):
        decode.Prefix.join([joined, decode.prefill(TRIGRAM, [[1]])])


def poisoned(hidden, layer, positions):
    return jnp.where(positions[..., None] == 25, jnp.nan, hidden)


def fails(logits, context):
    raise KeyError("of its own")


def test_a_nan_or_an_exception_harms_no_other_request_nor_the_next_owner_of_its_pages():
    model = models.intervene(toys.transformer(), poisoned)
    sound = [request(3 + n, 14, n, **ENDLESS) for n in range(5)]
    broken = [request(22, 9, **ENDLESS), request(30, 9, **ENDLESS), request(4, 4, transform=fails)]
    *nans, raised, first, second, third, fourth, fifth = run(
        decode.Engine(model, batch_size=4), broken + sound, [0, 0, 1, 0, 0, 3, 6, 7]
    )
    assert [(result_of(own).finish_reason.item(), result_of(own).lengths.item()) for own in nans] == [
        (decode.FinishReason.ERROR, length) for length in (4, 0)
    ]
    assert isinstance(raised[-1].error, KeyError)
    assert_as_alone(model, sound, [first, second, third, fourth, fifth])


def test_a_nan_does_not_reach_a_request_that_shares_the_start_before_it():
    model, start = models.intervene(toys.transformer(), poisoned), ids(40)
    asked = [request(0, 2, **ENDLESS) | {"input_ids": start[:length]} for length in (40, 24, 23, 28)]
    engine = decode.Engine(model, batch_size=4)
    for _ in range(2):  # Side by side, and then from the pages that are kept.
        updates = run(engine, asked)
        assert [result_of(own).lengths.item() for own in updates] == [0, 2, 2, 0]
        assert_as_alone(model, asked[1:3], updates[1:3])


def test_new_weights_compile_nothing_and_no_old_cache_is_kept(compilations):
    new, one = tuned(MODEL), request(20, 6, **ENDLESS)
    engine = decode.Engine(MODEL, batch_size=1)
    run(engine, [one]), run(engine, [one])
    engine.submit(**one)
    updates = engine.step() + engine.step()
    compilations.clear()
    engine.update_weights(new)
    while engine.pending:
        updates += engine.step()
    assert [update.version for update in updates] == [0, 0, 1, 1, 1, 1]
    # That request's cache comes from both versions, so the next turn must not use it.
    turn = one | {"input_ids": one["input_ids"] + result_of(updates).tolist()[0][0]}
    updates = run(engine, [turn])
    assert not compilations
    assert_as_alone(new, [turn], updates)
    with pytest.raises(ValueError, match="structure, shapes and dtypes"):
        engine.update_weights(TRIGRAM)


@pytest.mark.parametrize("kind", ["pages", "window"])
def test_on_a_mesh(kind, tmp_path):
    models.save_model(MODEL if kind == "pages" else KINDS[kind](), tmp_path)
    model = models.load_model(tmp_path, mesh=jax.make_mesh((2, 2), ("data", "model")))
    asked = [
        request(0, 12 - n, n, **each(1.0)) | {"input_ids": ids(19) + ids(7 * n)} for n, each in enumerate(SETTINGS)
    ]
    asked += [request(5, 4, return_prefix=True), request(3, 4, prefix=decode.prefill(model, [ids(11)]))]
    assert_as_alone(model, asked, run(decode.Engine(model, batch_size=4), asked))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_new_tokens": 200}, ValueError, "cache of 204 tokens, and there is room for 100"),
        ({"input_ids": [[1], [2]]}, ValueError, "one sequence"),
        ({"strategy": decode.Sample(), "key": None}, ValueError, "pass key"),
        ({"temperature": 0.5}, TypeError, "unexpected argument temperature"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_leaves_nothing(arguments, error, message):
    engine = decode.Engine(MODEL, batch_size=2, cache_tokens=100)
    with pytest.raises(error, match=message):
        engine.submit(**request(3, 4) | arguments)
    assert (engine.pending, engine.step()) == (0, [])
    with pytest.raises(ValueError, match="no ticket 0"):
        engine.cancel(0)


@pytest.mark.parametrize("count", [288, pytest.param(10_008, marks=pytest.mark.slow)])
def test_memory_is_flat(count):
    engine = decode.Engine(MODEL, batch_size=8)

    def held_after(count):
        for n in range(count):
            engine.submit(ids(17 + n % 3, n), max_new_tokens=2, **ENDLESS)
            while engine.pending >= 8 or (engine.pending and n == count - 1):
                engine.step()
        sys._clear_type_cache()  # It holds the last 4,096 attribute names that were looked up.
        gc.collect()
        return len(jax.live_arrays()), tracemalloc.get_traced_memory()[0]

    held_after(48)
    tracemalloc.start()
    try:
        (arrays, size), (more_arrays, more_size) = held_after(288), held_after(count)
    finally:
        tracemalloc.stop()
    assert more_arrays == arrays
    assert more_size - size < 20_000
