"""Checks what the default device computes against the CPU, on tiny random models."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from benchmarks.device.stages import FAILED, Rows, guarded
from benchmarks.engines import CORES
from benchmarks.tiny import TINY
from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._checkpoints.random import random_model
from jaxgen.models._formats import QUANTIZERS
from jaxgen.models._formats.stored import Stored

VOCAB, NEW_TOKENS = 96, 8
TOLERANCE = 1e-3
HALF_TOLERANCE = 4
"""In half precision, the device may be so many times as far from float32 as the CPU is."""

SEARCHES: dict[str, dict[str, Any]] = {
    "Greedy": {"strategy": decode.Greedy()},
    "Sample": {"strategy": decode.Sample(3), "transform": tx.chain(tx.top_k(20), tx.top_p(0.9))},
    "Beam": {"strategy": decode.Beam(3, num_return_sequences=2)},
    "wide Beam": {"strategy": decode.Beam(12)},
    "DiverseBeam": {"strategy": decode.DiverseBeam(4, 2, 0.7)},
    "StochasticBeam": {"strategy": decode.StochasticBeam(3)},
    "Particles": {"strategy": decode.Particles(4), "transform": tx.top_k(8)},
    "PromptLookup": {"draft": decode.PromptLookup(3)},
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """The largest difference in a log-probability, and its bound. It is infinite if a token differs."""

    difference: float
    bound: float = TOLERANCE

    @property
    def holds(self) -> bool:
        return self.difference <= self.bound


def _config(name: str) -> dict[str, Any]:
    kind, settings = TINY[name]
    return {"model_type": kind, "vocab_size": VOCAB, "eos_token_id": 3, "pad_token_id": 0, **settings}


def _model(name: str, dtype: str = "float32") -> decode.Model:
    return random_model(_config(name), scale=0.25, dtype=dtype)


def _quantized(quantize: str, name: str) -> decode.Model:
    def weight(stored: Stored, values: jax.Array) -> object:
        return QUANTIZERS[quantize](np.asarray(values)).replace(dtype=values.dtype) if stored.is_projection else values

    return jax.tree.map(weight, blueprint(_config(name)), _model(name))


def _prompts(name: str, rows: int) -> dict[str, Any]:
    rng, config = np.random.default_rng(0), _config(name)
    if "num_mel_bins" in config:
        return {"source": rng.standard_normal((rows, config["num_mel_bins"], 2 * config["max_source_positions"]), "f4")}
    return {"input_ids": [rng.integers(4, VOCAB, 11 - 3 * row).tolist() for row in range(rows)]}


def on_device(run: Callable[[decode.Model], Any], model: decode.Model, platform: str | None = None) -> Any:
    device = jax.local_devices(backend=platform)[0]
    with jax.default_device(device):
        return jax.device_get(run(jax.device_put(model, device)))


def _generating(name: str, rows: int, make: Callable[[str], Any] = _model, **options: Any) -> Finding:
    def run(model: decode.Model) -> decode.Generation:
        with jax.default_matmul_precision("highest"):
            return decode.generate(
                model, **_prompts(name, rows), max_new_tokens=NEW_TOKENS, key=jax.random.key(0), **options
            )

    model = make(name)
    ours, expected = on_device(run, model), on_device(run, model, "cpu")
    is_same = np.array_equal(ours.tokens, expected.tokens) and np.allclose(ours.scores, expected.scores, atol=TOLERANCE)
    return Finding(float(np.abs(ours.logprobs - expected.logprobs).max()) if is_same else np.inf)


def _through_the_engine() -> Finding:
    """Requests of uneven length and with their own temperatures, over several pages, against `generate` on the CPU."""
    rng = np.random.default_rng(0)
    requests = [
        {"input_ids": rng.integers(4, VOCAB, length), "max_new_tokens": NEW_TOKENS + n, "key": jax.random.key(n)}
        | {"strategy": decode.Sample(), "transform": tx.temperature(0.5 + n / 4)}
        for n, length in enumerate([5, 300, 125, 40, 9])
    ]

    @jax.default_matmul_precision("highest")
    def together(model: decode.Model) -> list[decode.Generation]:
        engine, results = decode.Engine(model, batch_size=4), {}
        tickets = [engine.submit(**request) for request in requests]
        while engine.pending:
            results |= {update.ticket: update.result for update in engine.step()}
        return [results[ticket] for ticket in tickets]

    model = _model("llama")
    expected = on_device(lambda model: [decode.generate(model, **request) for request in requests], model, "cpu")
    errors = [
        np.abs(ours.logprobs - theirs.logprobs).max() if np.array_equal(ours.tokens, theirs.tokens) else np.inf
        for ours, theirs in zip(on_device(together, model), expected, strict=True)
    ]
    return Finding(float(np.max(errors)))


def _in_half_precision(name: str, dtype: str) -> Finding:
    """Near ties may fall either way, so the CPU scores the device's tokens. cuDNN, if any, prefills the prompt."""
    half, ids = _model(name, dtype), np.random.default_rng(0).integers(4, VOCAB, (1, 32))
    exact = jax.tree.map(lambda weight: weight.astype("float32"), half)
    made = on_device(lambda model: decode.generate(model, ids, max_new_tokens=32, eos_token_id=()), half)

    def score(model: decode.Model) -> jax.Array:
        return decode.score(model, ids, made.tokens).logprobs

    truth = on_device(score, exact, "cpu")
    errors = [np.abs(x - truth).max() for x in (made.logprobs, on_device(score, half), on_device(score, half, "cpu"))]
    return Finding(float(np.max(errors[:2])), HALF_TOLERANCE * float(errors[2]))


def uses_cudnn() -> bool:
    """Whether the half-precision checks go through the fused attention."""
    lowered = jax.jit(decode.score).lower(_model("llama", "bfloat16"), np.ones((1, 64), np.int32))
    return "cudnn" in lowered.as_text()


def checks() -> dict[str, Callable[[], Finding]]:
    """One prompt, a few rows and many each take other forms on a GPU, so the sizes vary."""
    cases = {name: functools.partial(_generating, name, 1) for name in TINY}
    for label, options in SEARCHES.items():
        cases[label] = functools.partial(_generating, "llama", 3, **options)
    for quantize in QUANTIZERS:
        for label, rows in ((f"{quantize}, one prompt", 1), (f"{quantize}, three prompts", 3)):
            cases[label] = functools.partial(_generating, "llama", rows, functools.partial(_quantized, quantize))
    for name, dtype in (("llama", "bfloat16"), ("llama", "float16"), ("mistral", "bfloat16")):
        cases[f"{name} in {dtype}"] = functools.partial(_in_half_precision, name, dtype)
    return cases | {"Engine": _through_the_engine}


def rows(only: str = "") -> Rows:
    """Nearly all the time goes into compiling, which threads do side by side."""

    def verdict(check: Callable[[], Finding]) -> str:
        found = check()
        return f"differs by {found.difference:.1e}, of {found.bound:.1e} allowed {'' if found.holds else FAILED}"

    yield guarded("Attention over a prompt, in `generate`", lambda: "fused by cuDNN" if uses_cudnn() else "not fused")
    chosen = {f"Against the CPU: {name}": check for name, check in checks().items() if only in name}
    with ThreadPoolExecutor(min(CORES, 12)) as pool:
        yield from pool.map(lambda name: guarded(name, verdict, chosen[name]), chosen)
