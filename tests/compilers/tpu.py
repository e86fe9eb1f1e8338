"""`make check-tpu`: compiles for a mesh of four TPU v5e chips."""

import jax
import numpy as np
from jax.experimental import topologies

from compilers.cases import CASES, check
from jaxgen.models._checkpoints.placement import sharding_of
from jaxgen.models._kernels.paged import tpu

DATA, MODEL = 2, 2

if __name__ == "__main__":
    devices = topologies.get_topology_desc(topology_name="v5e:2x2", platform="tpu").devices
    mesh = jax.sharding.Mesh(np.reshape(devices, (DATA, MODEL)), ("data", "model"))

    def placed(weight, rank):
        return jax.NamedSharding(mesh, jax.P(*tuple(sharding_of(weight, mesh).spec)[:rank]))

    check(
        f"Each chip of a {devices[0].device_kind} 2x2",
        CASES,
        placed,
        tpu,
        device_bytes=16e9,
        data=DATA,
        model_axis=MODEL,
    )
