"""The two properties: a row's result depends on that row alone, and there is one step function."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toys
from support.oracles.searches import STRATEGIES

from jaxgen import decode
from jaxgen import transforms as tx

CASES = [
    *(("llama", name) for name in STRATEGIES),
    *(pytest.param(*case, marks=pytest.mark.slow) for case in [("gpt2", "sample"), ("t5", "beam")]),
]
WIDTH = STEPS = 20  # In the second bucket, where a prompt alone and its budget are in the first.

prompts = st.lists(st.integers(0, toys.VOCAB - 1), min_size=1, max_size=12)
seeds = st.integers(0, 2**31 - 1)


@st.composite
def batches(draw):
    """Three prompts, each with a padding and a filler of its own."""
    rows = [draw(prompts) for _ in range(3)]
    fillers = st.sampled_from([0, toys.EOS, toys.VOCAB, -100, 10**6])
    padded = [toys.padded([row], draw(st.sampled_from(["left", "right"])), draw(fillers), WIDTH) for row in rows]
    return rows, jax.tree.map(lambda *parts: np.concatenate(parts), *padded)


def model_of(kind):
    return toys.transformer(kind, num_hidden_layers=1) if kind == "llama" else toys.transformer(kind)


def settings_of(name):
    transform = tx.chain(tx.repetition_penalty(1.3), tx.no_repeat_ngram(2))
    return {"strategy": STRATEGIES[name], "transform": transform, "top_logprobs": 2}


def keys_of(*row_seeds):
    return np.array([[0, seed] for seed in row_seeds], np.uint32)


@pytest.mark.parametrize(("kind", "name"), CASES)
@given(batches(), st.tuples(seeds, seeds, seeds), st.integers(13, 17))
def test_a_row_depends_on_that_row_alone(kind, name, batch, row_seeds, max_length):
    model, (rows, inputs) = model_of(kind), batch
    together = decode.generate(
        model, **inputs, max_new_tokens=STEPS, max_length=max_length, key=keys_of(*row_seeds), **settings_of(name)
    )
    for place, (prompt, seed) in enumerate(zip(rows, row_seeds, strict=True)):
        budget = max_length - (1 if model.is_encoder_decoder else len(prompt))
        alone = decode.generate(model, prompt, max_new_tokens=budget, key=keys_of(seed), **settings_of(name))
        assert not np.asarray(together.mask)[place, :, budget:].any()
        within = jax.tree.map(lambda x, n=budget: x[:, :, :n] if x.ndim > 2 else x, toys.row(together, place))
        toys.assert_same(within, alone)


@jax.jit
def scanned(model, state):
    return jax.lax.scan(lambda state, _: decode.step(model, state), state, length=STEPS + 3)


@pytest.mark.parametrize(("kind", "name"), CASES)
@given(batches(), st.tuples(seeds, seeds, seeds), st.integers(13, 30))
def test_generate_stream_and_scan_agree(kind, name, batch, row_seeds, max_length):
    model = model_of(kind)
    lengths = {"max_new_tokens": STEPS, "max_length": max_length}
    arguments = {**batch[1], **lengths, "key": keys_of(*row_seeds), **settings_of(name)}
    expected = decode.generate(model, **arguments)

    run = decode.stream(model, **arguments)
    steps = list(run)
    toys.assert_same(run.result(), expected)

    first = decode.init(model, **arguments)
    assert not first.done
    last, infos = scanned(model, first)
    assert last.done
    toys.assert_same(decode.finalize(last), expected)
    infos = jax.device_get(infos)
    assert not infos.mask[len(steps) :].any()
    for step in steps:
        info = decode.StepInfo(**{field: getattr(step, field) for field in vars(infos)})
        toys.assert_same(jax.tree.map(lambda field, index=step.index: field[index], infos), info)

    for state in (first, last):
        toys.assert_same(decode.finalize(scanned(model, state)[0]), expected)


def test_a_step_from_python_keeps_every_shape_and_the_old_state():
    model = toys.trigram(toys.trigram_table(8))
    step = functools.partial(decode.step, model)
    states = [decode.init(model, [[5, 6], [7]], max_new_tokens=4, strategy=decode.Beam(2), eos_token_id=())]
    while not states[-1].done:
        states.append(step(states[-1])[0])
    assert len(states) == 5
    for made, state in enumerate(states):
        assert jax.tree.map(jax.typeof, jax.tree.leaves(state)) == jax.tree.map(jax.typeof, jax.tree.leaves(states[0]))
        so_far = decode.finalize(state)
        assert so_far.lengths.tolist() == [[made]] * 2
        assert so_far.finish_reason.tolist() == [[decode.FinishReason.LENGTH]] * 2
    toys.assert_same(decode.finalize(step(states[1])[0]), decode.finalize(states[2]), atol=0)
