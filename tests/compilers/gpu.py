"""`make check-gpu`: compiles for one H100, with no autotuning."""

import os
import re
import tempfile
from pathlib import Path

import jax
from jax.experimental import topologies

from compilers.cases import CASES, GPU_CASES, check
from jaxgen.models._kernels.paged import choice, hopper

# What XLA would learn from the card, as the text of its `GpuTargetConfigProto`.
DEVICE = {
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "cuda_compute_capability": "{major: 9}",
    "device_memory_size": 84_929_347_584,
    "fpus_per_core": 128,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "threads_per_warp": 32,
}
TARGET = {
    "device_description_str": '"NVIDIA H100 80GB HBM3"',
    "dnn_version_info": "{major: 9 minor: 12}",
    "platform_name": '"CUDA"',
    "runtime_version": "{major: 13}",
}


def as_text(fields):
    return " ".join(f"{name}: {value}" for name, value in fields.items())


def spills(folder, sharding):
    """Compiles the kernel for its other sizes too, and reads what the assembler has said of all of them."""
    for case in (choice.Case("float16", 8, 1, 64, 128, 1), choice.Case("bfloat16", 8, 4, 256, 128, 128, 512, 50.0)):
        example = choice.example(hopper, case, [300, 400])
        arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), example)
        jax.jit(hopper.attend).lower(*arguments).compile()
    report = "".join(path.read_text() for path in Path(folder).glob("*ptxas*"))
    registers, spilled = (
        list(map(int, re.findall(form, report))) for form in (r"(\d+) registers", r"(\d+) bytes spill")
    )
    print(f"\nThe kernel takes {min(registers)} to {max(registers)} registers, and spills {sum(spilled)} bytes.")
    return ["the kernel spills registers"] if any(spilled) else []


if __name__ == "__main__":
    dumps = tempfile.TemporaryDirectory()
    os.environ.update(MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_TO=dumps.name)
    jax.devices()  # Loads the plugin.
    target = as_text({**TARGET, "gpu_device_info": f"{{{as_text(DEVICE)}}}"})
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
    print("cuDNN's attention cannot be compiled without a device, so this checks what runs under JAXGEN_CUDNN=0.")
    only = jax.sharding.SingleDeviceSharding(device)
    claimed = 0.75 * DEVICE["device_memory_size"]  # By JAX.
    options = {"device_bytes": claimed, "counts_kernels": True, "more": lambda: spills(dumps.name, only)}
    check(device.device_kind, CASES + GPU_CASES, lambda *_: only, hopper, **options)
