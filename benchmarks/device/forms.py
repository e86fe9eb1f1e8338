"""Checks each form of attention over pages against the plain one, and times one layer of it."""

from typing import Any

import jax
import numpy as np

from benchmarks.device.stages import FAILED, Rows, guarded
from benchmarks.processes import timed
from jaxgen._core.memory import size_of
from jaxgen.models._kernels.paged import choice, plain

_REPEATS = 20


def attention(is_small: bool, bandwidth: float) -> Rows:
    """At Llama-3-8B's shape. The device's plain form is held against the CPU's, and the kernel against that."""
    case, scale = choice.Case("bfloat16", 32, 8, 128, 128, 1), 1
    if is_small:
        case, scale = choice.Case("float32", 4, 2, 128, 16, 1), 16
    uneven = np.random.default_rng(0).lognormal(7 - np.log(scale), 0.7, 64 // scale).astype(int).tolist()
    loads = {
        "one long row": (case, [16384 // scale]),
        f"{len(uneven)} uneven rows": (case, uneven),
        "a chunk of a prompt": (case._replace(new=case.page_size), [8192 // scale] * 4),
    }
    kernel = choice.kernel_here()
    for load, (case, lengths) in loads.items():
        for form in (None, kernel) if kernel else (None,):
            name = f"Attention, {load}: {form.NAME if form else 'the plain form'}"
            yield guarded(name, _measure, form, case, lengths, bandwidth)


def _measure(kernel: Any, case: choice.Case, lengths: list[int], bandwidth: float) -> str:
    pool, step = choice.example(kernel, case, lengths)
    attend = jax.jit((kernel or plain).attend, donate_argnums=0)
    peer = (pool, step) if kernel else jax.device_put((pool, step), jax.local_devices(backend="cpu")[0])
    expected = np.asarray(jax.jit(plain.attend)(*peer)[1])
    pool, mixed = attend(pool, step)
    difference = np.abs(np.asarray(mixed) - expected).max()

    def repeat() -> None:
        nonlocal pool
        for _ in range(_REPEATS):
            pool, mixed = attend(pool, step)
        mixed.block_until_ready()

    seconds = min(timed(repeat)[0] for _ in range(3)) / _REPEATS
    figures = f"{1e6 * seconds:,.0f} µs, {size_of(pool) / seconds / bandwidth:.0%} of the bandwidth"
    return f"{figures}; differs by {difference:.1e}" + ("" if difference <= choice.TOLERANCE else f" {FAILED}")
