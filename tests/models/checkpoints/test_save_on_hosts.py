"""Saving weights that are sharded over two real processes."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
from flax import nnx
from support import toys
from support.checkpoints import assert_same_weights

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
"""


def test_two_processes_write_one_whole_checkpoint(tmp_path):
    jaxgen.save_model(model := toys.transformer(num_hidden_layers=1), tmp_path / "base")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = {"env": {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}, "stdout": subprocess.PIPE}
    hosts = [subprocess.Popen([sys.executable, "-c", HOST, address, i, tmp_path], text=True, **options) for i in "01"]
    try:
        outputs = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]

    assert_same_weights(jaxgen.load_model(tmp_path / "saved"), model)
    replicated = jaxgen.load_model(tmp_path / "replicated")
    assert_same_weights(jaxgen.load_model(tmp_path / "sharded"), replicated)
    assert any(np.any(factor) for factor in jax.tree.leaves(nnx.state(replicated, nnx.LoRAParam)))
    assert "below a file" in outputs[0]
    assert "raised: saving failed on host 0" in outputs[1]
