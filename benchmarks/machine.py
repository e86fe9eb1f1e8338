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
    return {"device": device, "versions": versions, "bytes_per_second": _bandwidth()}


def _bandwidth() -> float:
    """The fastest of two ways to read 1 GiB once: XLA's product with a vector and, on a CPU, the BLAS one."""
    import jax
    import numpy as np

    matrix, vector = np.ones((2**16, 2**12), np.float32), np.ones(2**12, np.float32)
    on_device, product = jax.device_put(matrix), jax.jit(jax.numpy.matmul)
    readers = [lambda: product(on_device, vector).block_until_ready()]
    readers += [lambda: matrix @ vector] * (jax.default_backend() == "cpu")
    return matrix.nbytes / min(timed(read)[0] for read in readers for _ in range(12))
