"""The recipes for changed models and for rules. Those on real models take a while, so they are slow tests."""

import itertools
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.stats
from support import toys


def recipe(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


@pytest.fixture
def printed(capsys):
    def run(name, *flags):
        recipe(name)["main"](list(map(str, flags)))
        return capsys.readouterr().out

    return run


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def test_power_sampling_draws_from_the_whole_texts_power():
    table, chains = toys.trigram_table(3, scale=1.0), 4000
    texts = list(itertools.product(range(3), repeat=3))
    logprobs = [sum(table[window] for window in zip((0, 1, *x), (1, *x), x, strict=False)) for x in texts]
    expected = chains * jax.nn.softmax(2 * np.float64(logprobs))

    def p_value(steps):
        state = recipe("power_sampling")["power_samples"](
            toys.trigram(table), [1], 2.0, 3, chains, steps, jax.random.key(0)
        )
        counts = np.bincount(np.asarray(state.prefix.tokens[:, 1:4]) @ [9, 3, 1], minlength=27)
        rare = np.asarray(expected) < 5
        seen, due = (np.append(x[~rare], x[rare].sum()) for x in (counts, np.float64(expected)))
        return scipy.stats.chisquare(seen, due * chains / due.sum()).pvalue

    assert p_value(60) > 0.01
    assert p_value(0) < 1e-6  # A low temperature alone is another distribution.


def test_the_watermark_is_found_only_with_its_secret(printed):
    plain, marked, other = (float(z) for z in re.findall(r"z = (\S+)", printed("watermark")))
    assert marked > 4 > max(abs(plain), abs(other))


@pytest.mark.slow
def test_evolution_is_the_same_under_vmap_and_on_the_engine(printed):
    out = printed("evolution", "--rounds", 2, "--pairs", 2)
    assert len(numbers(out)) >= 2
    assert out == printed("evolution", "--rounds", 2, "--pairs", 2, "--engine")


@pytest.mark.slow
def test_eviction_needs_the_first_tokens_and_is_exact_with_room_for_all(printed, tmp_path):
    out = printed("eviction", "--tokens", 96, "--slots", 32, 96, "--plot", tmp_path / "plot.png")
    whole, window, window_all, streaming, streaming_all, h2o, h2o_all = numbers(out)
    assert window_all == streaming_all == h2o_all == whole
    assert window > 3 * max(streaming, h2o)


@pytest.mark.slow
def test_self_consistency_saves_tokens_and_keeps_the_vote(printed):
    out = printed("self_consistency")
    assert re.findall(r"the vote is (\S+)", out) == ["8", "8"]
    assert int(re.search(r"saved: (\d+)", out)[1]) > 0


@pytest.mark.slow
def test_sqlite_runs_every_query_of_the_grammar(printed):
    lines = printed("sql").splitlines()
    assert len(lines) == 3
    assert all(re.fullmatch(r"SELECT .*: \[.*\]", line) for line in lines)
