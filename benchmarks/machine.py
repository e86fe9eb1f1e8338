"""The hardware and the versions that a run's figures belong to."""

import contextlib
import importlib.metadata
import platform
import re
from pathlib import Path
from typing import Any

from benchmarks.engines import CORES
from benchmarks.processes import timed


def describe() -> dict[str, Any]:
    import jax

    device = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        info = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
        device = f"{names[0] if names else platform.processor()}, {CORES} cores"
    versions = {"Python": platform.python_version()}
    for package in ("jax", "torch", "transformers", "ctranslate2"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"platform": jax.default_backend(), "device": device, "versions": versions, "bytes_per_second": _bandwidth()}


def _bandwidth() -> float:
    """The fastest of two ways to read 1 GiB once: XLA's product with a vector and, on a CPU, the BLAS one."""
    import jax
    import numpy as np

    shape, on_cpu = (2**16, 2**12), jax.default_backend() == "cpu"
    matrix, vector, product = jax.numpy.ones(shape), jax.numpy.ones(shape[1]), jax.jit(jax.numpy.matmul)
    repeats = 1 if on_cpu else 50  # An accelerator would otherwise be timed waiting for the host.
    readers = [lambda: jax.block_until_ready([product(matrix, vector) for _ in range(repeats)])]
    readers += [lambda: np.asarray(matrix) @ np.asarray(vector)] * on_cpu
    return repeats * matrix.nbytes / min(timed(read)[0] for read in readers for _ in range(12))
