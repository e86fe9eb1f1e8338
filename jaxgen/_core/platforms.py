"""Chooses among forms of a computation by platform, and makes a CPU's programs quick to trace and to compile."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.extend.backend import backends

T = TypeVar("T")

_IS_FOR_A_CPU = jax.make_user_context(default_value=False)  # JAX keeps the traces of each value apart.

_SMALL = 1500
"""The most operations for which the quick options pay. A block has fewer, and a whole pass many more."""


def by_platform(*arguments: Any, default: Callable[..., T], **forms: Callable[..., T]) -> T:
    """`jax.lax.platform_dependent`, which traces every form. Where the program can only run on a CPU, one is enough."""
    if _IS_FOR_A_CPU.value:
        return forms.get("cpu", default)(*arguments)
    return jax.lax.platform_dependent(*arguments, default=default, **forms)


def for_these_devices() -> contextlib.AbstractContextManager[object]:
    """For a program that this process will run. The caller's own `jit` may instead be lowered for any platform."""
    return _IS_FOR_A_CPU(_has_only_cpus())


def compiler_options(operations: int) -> dict[str, Any]:
    """On a CPU, options that nearly halve the time to compile a small program. They would slow a whole pass's.

    A block runs as fast, since its time is in the matrix kernels. `benchmarks/workarounds.py` has the gain.
    """
    return _quick_options() if operations <= _SMALL and _has_only_cpus() else {}


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether the processor has AVX-512's instruction for that, as Linux reports it."""
    features = Path("/proc/cpuinfo")
    return features.exists() and "avx512_bf16" in features.read_text()


@functools.cache
def _quick_options() -> dict[str, Any]:
    """Any that `XLA_FLAGS` names is left as the user has set it."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 2}
    if jax.__version_info__ < (0, 11):  # Later versions have only the new emitters.
        options["xla_cpu_use_fusion_emitters"] = False
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


@functools.cache
def _has_only_cpus() -> bool:
    return set(backends()) == {"cpu"}
