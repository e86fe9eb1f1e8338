"""Warm cases that are timed beside the jaxgen of another checkout. Each has a process, and they take turns."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.engines import use_baseline
from benchmarks.processes import fresh_process, timed
from benchmarks.workloads import CONFIGS, SMOLLM2, THIN

HEADER = ["Case", "jaxgen", "baseline", "Ratio", "Equal tokens"]
Case = Callable[[], list[Any]]

_made: dict[str, Case] = {}


def _drained(engine: Any) -> list[Any]:
    results = {}
    while engine.pending:
        results |= {update.ticket: update.result for update in engine.step() if update.result is not None}
    return [tokens for ticket in sorted(results) for tokens in results[ticket].tolist()[0]]


def groups() -> Case:
    """SmolLM2-135M: 8 samples each for 4 prompts of 600 to 1,200 tokens that share 512; 32 new tokens of 2,048"""
    import jax

    import jaxgen
    from jaxgen import decode

    model, rng = jaxgen.load_model(SMOLLM2), np.random.default_rng(0)
    start = rng.integers(4000, 30000, 512).tolist()
    prompts = [start + rng.integers(4000, 30000, length - 512).tolist() for length in (600, 800, 1000, 1200)]

    def has_enough(context: Any) -> Any:
        return context.num_generated >= 32

    def run() -> list[Any]:
        engine = decode.Engine(model, batch_size=4)
        for index, prompt in enumerate(prompts):
            options = {"strategy": decode.Sample(8), "key": jax.random.key(index), "stop_when": has_enough}
            engine.submit(prompt, max_new_tokens=2048, eos_token_id=(), **options)
        return _drained(engine)

    return run


def uneven() -> Case:
    """SmolLM2-135M: 48 uneven rollouts with nothing in common, 16 at a time"""
    import jaxgen
    from benchmarks import rollouts

    model = jaxgen.load_model(SMOLLM2)
    return lambda: rollouts.many(model, *rollouts.uneven(48, 30, 500, 30000))


def _thin(layers: int) -> Any:
    """A model that costs the device next to nothing, so that the host's time is all that counts."""
    from jaxgen.models._checkpoints.random import random_model

    return random_model({**CONFIGS[THIN], "num_hidden_layers": layers}, scale=0.5)


def _engine(layers: int, rows: int) -> Case:
    from jaxgen import decode

    model = _thin(layers)

    def run() -> list[Any]:
        engine = decode.Engine(model, batch_size=rows)
        for row in range(rows):
            engine.submit([4, 5, 6 + row % 50], max_new_tokens=100, eos_token_id=())
        return _drained(engine)

    return run


def host_deep() -> Case:
    """The host: the engine with 4 rows of a thin model of 32 layers, 100 tokens each"""
    return _engine(32, 4)


def host_wide() -> Case:
    """The host: the engine with 256 rows of a thin model of 1 layer, 100 tokens each"""
    return _engine(1, 256)


def _generating(tokens: int, calls: int) -> Case:
    from jaxgen import decode

    model, options = _thin(32), {"max_new_tokens": tokens, "eos_token_id": ()}
    return lambda: [decode.generate(model, [[4, 5, 6 + call]], **options).tolist() for call in range(calls)]


def host_call() -> Case:
    """The host: 20 calls of `generate` for one token, on 32 thin layers"""
    return _generating(1, 20)


def host_steps() -> Case:
    """The host: `generate` for 400 tokens, on 32 thin layers"""
    return _generating(400, 1)


def host_stream() -> Case:
    """The host: `stream` for 400 tokens, on 32 thin layers"""
    from jaxgen import decode

    model = _thin(32)
    return lambda: [[step.tokens.item() for step in decode.stream(model, [4, 5], max_new_tokens=400, eos_token_id=())]]


CASES: dict[str, Callable[[], Case]] = {
    case.__name__.replace("_", "-"): case
    for case in (groups, uneven, host_deep, host_wide, host_call, host_steps, host_stream)
}


def compare(name: str, rounds: int) -> list[str]:
    """A row of the table. Each is credited with its best run after the first."""
    rounds += 8 * name.startswith("host")  # They are short, and some programs are compiled only after many steps.
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(fresh_process()) for _ in range(2)]
        processes[1].submit(use_baseline).result()
        turns = [[process.submit(_run, name).result() for process in processes] for _ in range(1 + rounds)]
    ours, theirs = (min(seconds for seconds, _ in runs[1:]) for runs in zip(*turns, strict=True))
    pairs = list(zip(turns[-1][0][1], turns[-1][1][1], strict=True))
    figures = f"{ours:.3g} s", f"{theirs:.3g} s", f"{theirs / ours:.2f}"
    return [str(CASES[name].__doc__), *figures, f"{sum(a == b for a, b in pairs)} of {len(pairs)}"]


def _run(name: str) -> tuple[float, list[Any]]:
    if name not in _made:
        _made[name] = CASES[name]()
    return timed(_made[name])
