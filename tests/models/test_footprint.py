"""What importing, loading and scoring cost in memory."""

import gc
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode, save_model
from jaxgen.models._checkpoints.random import random_model
from jaxgen.models._layers import stack

MEASURE = """
import json, re, sys

def heavy_modules():
    return [name for name in ("flax", "torch", "transformers") if name in sys.modules]

def memory(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

import jaxgen.decode
imported_by_decode = heavy_modules()

import jax
from jaxgen import load_model
jax.device_put(0.0).block_until_ready()
before = memory("VmRSS")
model = load_model(sys.argv[1], **json.loads(sys.argv[2]))
growth = (memory("VmHWM") - before) / sum(weight.nbytes for weight in jax.tree.leaves(model))
print(json.dumps({"decode": imported_by_decode, "load": heavy_modules(), "growth": growth}))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory from /proc")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """About 140 MB, three quarters of it in one tensor, so that a passing copy of that tensor would show."""
    config = toys.config("gpt2", n_embd=512, n_layer=3, vocab_size=50_000, tie_word_embeddings=True)
    save_model(random_model(config), folder := tmp_path_factory.mktemp("large"))
    return folder


def measure(folder, **options):
    command = [sys.executable, "-c", MEASURE, folder, json.dumps(options)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def measured(request, folder):
    return measure(folder, dtype=request.param)


def test_loading_peaks_under_one_and_a_half_times_the_weights(measured):
    assert 0.9 < measured["growth"] < 1.5


@pytest.mark.slow
def test_quantising_never_holds_the_floats(folder):
    """They take six times as much as int4, and their largest tensor over four times."""
    assert measure(folder, quantize="int4")["growth"] < 4


def test_decoding_needs_no_flax_and_loading_needs_no_torch(measured):
    assert (measured["decode"], measured["load"]) == ([], ["flax"])


@pytest.mark.parametrize("candidates", [None, 3])
def test_scoring_holds_the_new_keys_of_one_layer_at_a_time(candidates, monkeypatch):
    model, held, original = random_model(toys.config("gpt2", n_layer=12, n_positions=512)), [], stack._block_in_place
    one_layer = sum(leaf.nbytes for leaf in jax.tree.leaves(model.init_cache(2 * (candidates or 1), 400))) / 12

    def block(*arguments):
        held.append(sum(array.nbytes for array in jax.live_arrays()))
        return original(*arguments)

    monkeypatch.setattr(stack, "_block_in_place", block)
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    ids = [np.ones((2, 400), int)] if candidates is None else [np.ones((2, 3), int), np.ones((2, candidates, 400), int)]
    decode.score(model, *ids)
    assert max(held) - before < 4 * one_layer
