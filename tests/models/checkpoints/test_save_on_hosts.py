"""Saving weights that are sharded over two real processes."""

import jax
import numpy as np
from flax import nnx
from support import toys
from support.checkpoints import assert_same_weights
from support.hosts import run_on_two_hosts

import jaxgen

HOST = """
import sys
from pathlib import Path

import jax
import numpy as np

import jaxgen
from jaxgen.models import add_lora, save_adapter

address, host, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
jax.distributed.initialize(address, 2, host, coordinator_bind_address=address)
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",))
model = jaxgen.load_model(folder / "base", mesh=mesh)
assert not all(weight.is_fully_replicated for weight in jax.tree.leaves(model))

jaxgen.save_model(model, folder / "saved")
assert (folder / "saved" / "model.safetensors").is_file()  # No host returns before it is written.

policy = add_lora(model, 2, key=jax.random.key(0), targets="q_proj")
if host == 1:  # Replicated factors need no other host.
    save_adapter(policy, folder / "replicated")
policy = jax.jit(lambda policy: policy, out_shardings=jax.NamedSharding(mesh, jax.P("model")))(policy)
save_adapter(policy, folder / "sharded")

try:
    jaxgen.save_model(model, folder / "base" / "config.json" / "below a file")
except OSError as error:
    print("raised:", error)


def run_out_of_memory(layout, weights, *others):
    next(weights)
    raise MemoryError("after one weight")


jaxgen.models._save._tensors = run_out_of_memory
try:
    jaxgen.save_model(model, folder / "saved")
except (MemoryError, OSError) as error:
    print("raised:", error)
"""


def test_two_processes_write_one_whole_checkpoint(tmp_path):
    jaxgen.save_model(model := toys.transformer(num_hidden_layers=1), tmp_path / "base")
    outputs = run_on_two_hosts(lambda address, host: ["-c", HOST, address, host, tmp_path], devices=1)

    assert_same_weights(jaxgen.load_model(tmp_path / "saved"), model)
    replicated = jaxgen.load_model(tmp_path / "replicated")
    assert_same_weights(jaxgen.load_model(tmp_path / "sharded"), replicated)
    assert any(np.any(factor) for factor in jax.tree.leaves(nnx.state(replicated, nnx.LoRAParam)))
    assert "below a file" in outputs[0] and "after one weight" in outputs[0]
    assert outputs[1].count("raised: saving failed on host 0") == 2
