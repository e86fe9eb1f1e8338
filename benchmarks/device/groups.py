"""Groups of rollouts with random weights: 8 samples for each of 8 prompts that share a start, on each engine."""

import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.compare import weights_read
from benchmarks.device.stages import Rows, guarded
from benchmarks.processes import timed
from benchmarks.workloads import CONFIGS

_LEAST_DEVICE_BYTES = 30e9
"""The weights are split over all devices if one has less memory."""


class Job(NamedTuple):
    shape: str
    dtype: str
    bandwidth: float
    groups: int = 8
    samples: int = 8
    shared: int = 512
    new: int = 128

    @property
    def prompts(self) -> list[list[int]]:
        rng, vocab = np.random.default_rng(0), CONFIGS[self.shape]["vocab_size"]
        start, lengths = rng.integers(4, vocab, self.shared), np.linspace(self.shared // 8, self.shared, self.groups)
        return [[*start.tolist(), *rng.integers(4, vocab, int(length)).tolist()] for length in lengths]

    def rate(self, run: Callable[[], int], step_bytes: float | None = None) -> str:
        """Times a second run, prefill included. `run` returns how many tokens it has made."""
        first, (seconds, tokens) = timed(run)[0], timed(run)
        if tokens % self.new or not tokens:
            raise RuntimeError(f"it made {tokens} tokens")
        share = f", {step_bytes * self.new / seconds / self.bandwidth:.0%} of the bandwidth" if step_bytes else ""
        return f"{tokens / seconds:,.0f} tokens/s{share}; the first run took {first:.0f} s"


def jaxgen(job: Job) -> Rows:
    import jax

    from jaxgen import decode
    from jaxgen._core.memory import size_of
    from jaxgen._core.programs import wait_for_compilations

    model, devices = _random_model(job)
    weights = weights_read(job.shape) * jax.numpy.dtype(job.dtype).itemsize
    token_bytes = size_of(jax.eval_shape(lambda model: model.init_cache(1, 1024), model)) / 1024
    distinct = sum(map(len, job.prompts)) - (job.groups - 1) * job.shared + job.groups * job.samples * job.new / 2
    options: dict[str, Any] = {"max_new_tokens": job.new, "eos_token_id": ()}

    def groups() -> int:
        engine, tokens = decode.Engine(model, batch_size=job.groups, cache_tokens=8 * math.ceil(distinct)), 0
        for index, prompt in enumerate(job.prompts):
            engine.submit(prompt, strategy=decode.Sample(job.samples), key=jax.random.key(index), **options)
        while engine.pending:
            tokens += sum(len(new) for update in engine.step() for new in update.tokens)
        wait_for_compilations()
        return tokens

    def alone() -> int:
        return int(decode.generate(model, [4, 5, 6], **options).lengths.sum())

    yield guarded(f"{job.shape}, groups: the engine", job.rate, groups, (weights + distinct * token_bytes) / devices)
    yield guarded(f"{job.shape}, one prompt: generate", job.rate, alone, weights / devices)


def _random_model(job: Job) -> tuple[Any, int]:
    """The model, and the number of devices that it is on."""
    import jax

    from jaxgen.models._checkpoints.blueprint import blueprint
    from jaxgen.models._checkpoints.placement import sharding_of

    devices = jax.local_devices()
    is_split = (devices[0].memory_stats() or {}).get("bytes_limit", np.inf) < _LEAST_DEVICE_BYTES and len(devices) > 1
    mesh = jax.sharding.Mesh(np.array(devices), ("model",))

    def draw(weight: Any) -> jax.Array:
        values = 0.02 * jax.random.normal(jax.random.key(0), weight.shape, job.dtype)
        return jax.device_put(values, sharding_of(weight, mesh)) if is_split else values

    return jax.tree.map(draw, blueprint(CONFIGS[job.shape])), len(devices) if is_split else 1


def transformers(job: Job, is_small: bool) -> Rows:
    if importlib.util.find_spec("torch") is None:
        yield [f"{job.shape}: transformers", "PyTorch is not installed"]
        return
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, logging

    if not (is_small or torch.cuda.is_available()):
        yield [f"{job.shape}: transformers", "PyTorch sees no GPU"]
        return
    logging.set_verbosity_error()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = AutoConfig.for_model(**CONFIGS[job.shape], eos_token_id=None)
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, job.dtype)).eval()
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": job.new, "pad_token_id": 0}

    def padded() -> int:
        width = max(map(len, job.prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in job.prompts], device=model.device)
        made = model.generate(ids, attention_mask=ids > 0, num_return_sequences=job.samples, **sampling)
        return int(made[:, width:].numel())

    def continuous() -> int:
        sizes = ContinuousBatchingConfig(**({"num_blocks": 64, "max_batch_tokens": 256} if is_small else {}))
        prompts = [prompt for prompt in job.prompts for _ in range(job.samples)]
        made = model.generate_batch(
            prompts, GenerationConfig(**sampling, eos_token_id=-1), sizes, persistent_manager=True
        )
        return sum(len(one.generated_tokens) for one in made.values())

    yield guarded(f"{job.shape}, groups: transformers' generate", job.rate, padded)
    torch.cuda.empty_cache()
    yield guarded(f"{job.shape}, groups: its continuous batching", job.rate, continuous)
