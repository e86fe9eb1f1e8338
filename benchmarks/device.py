"""Checks a GPU or a TPU against the CPU, and then times it beside transformers. It needs no network."""

import argparse
import dataclasses
import importlib.util
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks import machine, report
from benchmarks.compare import weights_read
from benchmarks.engines import Run, jaxgen_run, transformers_run
from benchmarks.processes import isolated, timed
from benchmarks.workloads import CONFIGS, LARGE_WORKLOADS, LLAMA_8B, SMOLLM2, Workload

_LEAST_DEVICE_BYTES = 20e9


def _check(only: str) -> list[str]:
    """Prints each finding, and returns the names of those that fail."""
    from benchmarks import agreement

    print(f"Attention over a prompt is {'fused by cuDNN' if agreement.uses_cudnn() else 'not fused'} here.\n")
    print(report.table(["Against the CPU", "Largest difference", "Bound", ""], []), end="")
    found = []
    for finding in agreement.findings(only):
        figures = f"{finding.difference:.1e}", f"{finding.bound:.1e}", "" if finding.holds else "**differs**"
        print(report.line([finding.name, *figures]), end="", flush=True)
        found.append(finding)
    return [finding.name for finding in found if not finding.holds] if found else [f"no check is named {only!r}"]


def _rates(workloads: list[Workload], make: Callable[[Workload], Run]) -> list[float]:
    runs = zip(workloads, map(make, workloads), strict=True)
    return [workload.tokens / min(timed(run)[0] for _ in range(3)) for workload, run in runs]


def _jaxgen_rates(shape: str, dtype: str, workloads: list[Workload]) -> tuple[list[float], float, int]:
    """The rates, the engine's, and the number of devices. The weights are split if one is too small for them."""
    import jax
    import numpy as np

    from benchmarks.rollouts import many, uneven
    from jaxgen.models._checkpoints.blueprint import blueprint
    from jaxgen.models._checkpoints.placement import sharding_of

    devices = jax.local_devices()
    is_split = (devices[0].memory_stats() or {}).get("bytes_limit", np.inf) < _LEAST_DEVICE_BYTES and len(devices) > 1
    mesh = jax.sharding.Mesh(np.array(devices), ("model",))

    def draw(weight: Any) -> jax.Array:
        values = 0.02 * jax.random.normal(jax.random.key(0), weight.shape, dtype)
        return jax.device_put(values, sharding_of(weight, mesh)) if is_split else values

    model = jax.tree.map(draw, blueprint(CONFIGS[shape]))
    is_small = shape == SMOLLM2
    prompts, budgets = uneven(*((12, 10, 60) if is_small else (192, 100, 1000)), 30000)
    seconds = min(timed(lambda: many(model, prompts, budgets, 4 if is_small else 64))[0] for _ in range(2))
    rates = _rates(workloads, lambda workload: jaxgen_run(workload, model))
    return rates, sum(budgets) / seconds, len(devices) if is_split else 1


def _transformers_rates(shape: str, dtype: str, workloads: list[Workload]) -> list[float] | None:
    """None without a PyTorch that can hold the model on a device."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch
    import transformers

    if shape == LLAMA_8B and not torch.cuda.is_available():
        return None
    transformers.logging.set_verbosity_error()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**CONFIGS[shape]), dtype=getattr(torch, dtype)
        )
    return _rates(workloads, lambda workload: transformers_run(workload, model))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--small", action="store_true", help="time SmolLM2-135M's shape in float32, as a CPU can")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the checks whose name holds this")
    arguments, start = parser.parse_args(), time.monotonic()
    shape, dtype = (SMOLLM2, "float32") if arguments.small else (LLAMA_8B, "bfloat16")

    # Each stage has a process, and so the device's memory, to itself.
    described = isolated(machine.describe)
    if described["platform"] == "cpu" and not arguments.small:
        parser.error("JAX sees no GPU or TPU: install jaxgen's `cuda` or `tpu` extra, or pass --small")
    print(report.machine_line(described), flush=True)
    faults = isolated(_check, arguments.only)

    workloads = [dataclasses.replace(workload, model=shape) for workload in LARGE_WORKLOADS]
    ours, engine, devices = isolated(_jaxgen_rates, shape, dtype, workloads)
    theirs = isolated(_transformers_rates, shape, dtype, workloads)
    rows = [[f"{w.method}, {w.batch} x {w.length}", f"{rate:.1f}"] for w, rate in zip(workloads, ours, strict=True)]
    for index, row in enumerate(rows):
        row += [f"{theirs[index]:.1f}", f"{ours[index] / theirs[index]:.2f}"] if theirs else ["no PyTorch device", ""]
    rows.append(["the engine, uneven rollouts", f"{engine:.1f}", "", ""])
    print("\n" + report.table([f"Tokens per second; {shape} in {dtype}", "jaxgen", "transformers", "Ratio"], rows))
    read = isolated(weights_read, shape) * (4 if dtype == "float32" else 2) * ours[0] / devices
    print(f"One prompt reads weights at {read / 1e9:.0f} GB/s on each of {devices} device(s):", end=" ")
    print(f"{read / described['bytes_per_second']:.0%} of the bandwidth measured above.")
    print(f"This took {time.monotonic() - start:.0f} s.")
    sys.exit(f"Failed: {', '.join(faults)}" if faults else None)


if __name__ == "__main__":
    main()
