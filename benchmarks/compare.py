"""Times each workload on each engine."""

import contextlib
import math
import os
import sys
import tempfile
from typing import Any

from benchmarks.engines import ENGINES, convert_for_ctranslate2
from benchmarks.processes import fresh_process, isolated, resident_bytes, timed
from benchmarks.workloads import CONFIGS, NEW_TOKENS, Workload

_loaded: dict[str, Any] = {}


def compare(
    workloads: list[Workload], engines: list[str], dtype: str, rounds: int, random: bool
) -> list[dict[str, Any]]:
    # Several engines share an accelerator, so JAX must not claim most of its memory at the start.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for workload in workloads:
            print(f"{workload.name} ...", file=sys.stderr, flush=True)
            checkpoint = os.path.join(scratch, workload.model) if random else workload.model
            if random and not os.path.exists(checkpoint):
                isolated(_save_random, workload.model, checkpoint, dtype)
            if any(engine.startswith("ctranslate2") for engine in engines):
                isolated(convert_for_ctranslate2, checkpoint)
            rows.append(_measure(workload, checkpoint, engines, dtype, rounds))
    return rows


def _measure(workload: Workload, checkpoint: str, engines: list[str], dtype: str, rounds: int) -> dict[str, Any]:
    """Engines take turns, so that a slow spell of the machine falls on them all. Each is credited with its best run."""
    with contextlib.ExitStack() as stack:
        processes = {engine: stack.enter_context(fresh_process()) for engine in engines}
        for loading in [
            process.submit(_load, name, workload, checkpoint, dtype) for name, process in processes.items()
        ]:
            loading.result()
        turns = [
            {name: process.submit(_run).result() for name, process in processes.items()} for _ in range(1 + rounds)
        ]
        peaks = {name: process.submit(resident_bytes).result() for name, process in processes.items()}
    figures = {
        name: {
            "tokens_per_second": workload.tokens / min(turn[name][0] for turn in turns[1:]),
            "first_call_seconds": turns[0][name][0],
            "peak_bytes": peaks[name],
            "agrees": _agrees(workload, name, turns[0][name][1], turns[0][engines[0]][1]),
        }
        for name in engines
    }
    weights = isolated(weights_read, workload.model) if workload.method == "greedy" else None
    return {
        "name": workload.name,
        "shape": f"{workload.batch} x {workload.length}",
        "weights": weights,
        **figures,
    }


def _agrees(workload: Workload, engine: str, output: list[Any], reference: list[Any]) -> float | None:
    """The share of rows with the same tokens or the same score as the first engine. Samples cannot be compared."""
    if workload.method == "score":
        return sum(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(output, reference, strict=True)) / len(output)
    if [len(row) for row in output] != [NEW_TOKENS] * workload.batch:
        raise RuntimeError(f"{engine} made {[len(row) for row in output]} tokens in {workload.name}")
    return (
        None
        if workload.method == "top-p"
        else sum(a == b for a, b in zip(output, reference, strict=True)) / len(output)
    )


def _load(engine: str, workload: Workload, checkpoint: str, dtype: str) -> None:
    _loaded["run"] = ENGINES[engine](workload, checkpoint, dtype)


def _run() -> tuple[float, Any]:
    return timed(_loaded["run"])


def _save_random(name: str, folder: str, dtype: str) -> None:
    import jaxgen
    from jaxgen.models._checkpoints.random import random_model

    jaxgen.save_model(random_model(CONFIGS[name], dtype=dtype), folder)


def weights_read(name: str) -> int:
    """How many one step must read: the projections and the output head, but not a table that is only looked up in."""
    import jax

    from jaxgen.models._checkpoints.blueprint import blueprint

    model = blueprint(CONFIGS[name])
    read = jax.tree.leaves((model.decoder.blocks, model.embedding if model.head is None else model.head))
    return sum(math.prod(weight.shape) for weight in read)
