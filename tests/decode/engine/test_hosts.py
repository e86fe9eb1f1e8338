"""Two real processes that share a mesh agree on all that the host decides."""

import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import requests, toys
from support.hosts import run_on_two_hosts
from support.text import spelling

import jaxgen
from jaxgen import decode

ASKED = [([5, 6, 7] * (1 + 4 * n), 12 - 3 * n) for n in range(3)]


def sampled(model):
    engine, options = decode.Engine(model, batch_size=2), {"strategy": decode.Sample(), "key": jax.random.key(0)}
    asked = [{"input_ids": ids, "max_new_tokens": budget, **options} for ids, budget in ASKED]
    return [requests.result_of(own).tolist() for own in requests.run(engine, asked, [0, 1, 1])]


def host(folder, address, index):
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    model = jaxgen.load_model(folder, mesh=jax.sharding.Mesh(np.reshape(jax.devices(), (2, 1)), ("model", "data")))
    pipe = jaxgen.Pipeline(model, spelling.tokenizer("small"))
    with pytest.raises(ValueError, match="several hosts"):
        pipe.engine()
    (unseeded,) = pipe([5, 6, 7], do_sample=True, top_k=0, max_new_tokens=8, eos_token_id=[]).generations[0]
    print(json.dumps({"engine": sampled(model), "tokens": unseeded.tokens, "logprobs": unseeded.logprobs}))


def test_an_engine_gives_the_results_of_one_process_and_sampling_needs_no_seed(tmp_path, monkeypatch):
    jaxgen.save_model(model := toys.transformer(num_hidden_layers=1), tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    outputs = run_on_two_hosts(lambda address, index: [__file__, tmp_path, address, index], devices=1)
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert first["engine"] == sampled(model)
    np.testing.assert_allclose(
        first["logprobs"], decode.score(model, [[5, 6, 7]], [first["tokens"]]).logprobs[0], atol=1e-4
    )


if __name__ == "__main__":
    host(*sys.argv[1:])
