"""Compiles `generate` for Llama-3-8B's shape with the real TPU compiler, on a machine that has no TPU.

Run it with `make check-tpu`. When it starts, the TPU library asks a cloud's metadata service what it runs on. Two
safeguards prevent that: the variables below answer in its place, and the process is given no network.
"""

import os
import pathlib
import sys

if pathlib.Path("/proc/net/route").read_text().count("\n") > 1:
    sys.exit("This process can reach a network. Run it under `unshare -n`, as `make check-tpu` does.")
os.environ.update(
    JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost"
)

import functools
import math

import jax
import numpy as np
from jax.experimental import topologies
from support.hlo import Program

from benchmarks.report import table
from benchmarks.workloads import CONFIGS, LLAMA_8B
from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.models._blueprint import blueprint
from jaxgen.models._weights import sharding_of

CHIP_BYTES = 16e9
BATCH, PROMPT, NEW = 16, 512, 512
DATA, MODEL = 2, 2
CONFIG = {**CONFIGS[LLAMA_8B], "num_hidden_layers": int(os.environ.get("LAYERS", 32))}
HEAD_SIZE = CONFIG["hidden_size"] // CONFIG["num_attention_heads"]
CASES = {
    "greedy": {"strategy": decode.Greedy()},
    "top-p": {"strategy": decode.Sample(), "transform": tx.top_p(0.9)},
    "beam 4": {"strategy": decode.Beam(4)},
}


def bytes_on_a_chip(tree):
    return sum(2 * math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(tree))


def check(name, model, options):
    run = jax.jit(functools.partial(decode.generate, max_new_tokens=NEW, **options))
    compiled = run.lower(
        model, jax.ShapeDtypeStruct((BATCH, PROMPT), "int32"), key=jax.eval_shape(jax.random.key, 0)
    ).compile()
    memory, program = compiled.memory_analysis(), Program(compiled.as_text())
    used = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    assert used < CHIP_BYTES, f"{name} needs {used / 1e9:.1f} GB on each chip"

    # The cache and the weights are the only large arrays in bfloat16.
    per_position = 2 * BATCH // DATA * CONFIG["num_key_value_heads"] // MODEL * HEAD_SIZE
    moved = program.moves(dtype="bf16", least_bytes=128 * per_position)
    assert not moved, f"the loop of {name} copies or gathers {moved}"

    weights = bytes_on_a_chip((model.decoder, model.head))
    cache = 2 * CONFIG["num_hidden_layers"] * per_position * (PROMPT + options["strategy"].width * NEW)
    least, traffic = weights + cache, program.bytes_per_step()
    return [name, *(f"{size / 1e9:.2f} GB" for size in (used, traffic, least)), f"{traffic / least:.2f}"]


def main():
    devices = topologies.get_topology_desc(topology_name="v5e:2x2", platform="tpu").devices
    mesh = jax.sharding.Mesh(np.reshape(devices, (DATA, MODEL)), ("data", "model"))
    model = jax.tree.map(
        lambda w: jax.ShapeDtypeStruct(w.shape, "bfloat16", sharding=sharding_of(w, mesh)), blueprint(CONFIG)
    )
    rows = [check(name, model, options) for name, options in CASES.items()]
    print(f"Each chip of a {devices[0].device_kind} 2x2, with jax {jax.__version__}.")
    print(f"{BATCH} prompts of {PROMPT} tokens, and {NEW} new tokens.\n")
    print(table(["Strategy", "Memory", "Moved in the last step", "Least possible", "Ratio"], rows))


if __name__ == "__main__":
    main()
