"""Generates with one model spread over the devices of several hosts. Start the same command on each of them.

    python examples/several_hosts.py MODEL --coordinator HOST:PORT --hosts 2 --host 0

On Cloud TPU and under Slurm, JAX finds the last three by itself. Each host prints the results for its own prompts.
"""

import argparse
import json

import jax
import numpy as np

import jaxgen
from jaxgen import decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--coordinator")
    parser.add_argument("--hosts", type=int)
    parser.add_argument("--host", type=int)
    arguments = parser.parse_args()
    jax.distributed.initialize(
        arguments.coordinator, arguments.hosts, arguments.host, coordinator_bind_address=arguments.coordinator
    )

    # Each host takes a share of the prompts, and splits the model among its own devices.
    devices = np.reshape(jax.devices(), (jax.process_count(), -1))
    mesh = jax.sharding.Mesh(devices, ("data", "model"))
    model = jaxgen.load_model(arguments.model, mesh=mesh)

    # Every host must bring the same number of prompts, padded to the same width.
    own = np.array([[5, 6, 7, 8], [9, 10, 11, 12]]) + jax.process_index()
    input_ids = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("data")), own)
    result = decode.generate(model, input_ids, max_new_tokens=8, strategy=decode.Sample(), key=jax.random.key(0))

    start = len(own) * jax.process_index()
    for prompt, samples in zip(own.tolist(), result.tolist()[start : start + len(own)], strict=True):
        print(json.dumps({"prompt": prompt, "tokens": samples[0]}))


if __name__ == "__main__":
    main()
