"""Chooses between this device's kernel and the plain form. A kernel is used only once it has been seen to agree."""

import functools
import importlib
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array

from jaxgen._core.arguments import is_switched_on
from jaxgen._core.mesh import MODEL, mesh_of
from jaxgen._core.warn import warn
from jaxgen._protocols.cache import PageTable
from jaxgen.models._kernels.paged import plain
from jaxgen.models._kernels.paged.layouts import KeysValues, Pages, Pool
from jaxgen.models._kernels.segments import Pattern

TOLERANCE = 0.05
"""For values of about 1. Rounding to bfloat16 changes a result by up to 0.02, and a wrong page or mask by about 1."""


class Kernel(Protocol):
    """A module with a form of attention for one kind of device."""

    NAME: str
    PLATFORM: str

    def laid_out(self, pages: Pages, shards: int) -> Pool:
        """The pages in the kernel's layout, if it could serve them, with their heads in so many shards."""

    def serves(self, pool: Pool, step: plain.Step) -> bool:
        """Whether it takes these shapes and this pattern."""

    def attend(self, pool: Any, step: plain.Step) -> tuple[Pool, Array]:
        """As `plain.attend`."""


class Case(NamedTuple):
    """The sizes that a kernel is compiled for, but for the numbers of rows and of pages."""

    dtype: Any
    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    new: int
    window: int | None = None
    soft_cap: float | None = None


_FAILED: set[str] = set()


def kernel_here() -> Kernel | None:
    """The kernel for the default device, if it has one. `JAXGEN_KERNELS=0` turns the kernels off."""
    device, name = jax.local_devices()[0], None
    if device.platform == "tpu":
        name = "tpu"
    elif "NVIDIA" in device.device_kind and device.compute_capability == "9.0":
        name = "hopper"
    if not is_switched_on("JAXGEN_KERNELS") or name is None:
        return None
    return importlib.import_module(f"{__package__}.{name}")  # Pallas takes a while to import.


def new_pool(pages: KeysValues) -> Pool:
    """These pages, in the layout that suits the device."""
    if (kernel := kernel_here()) is None:
        return Pages(*pages)
    shards = 1 if (mesh := mesh_of(pages)) is None else mesh.shape.get(MODEL, 1)
    return kernel.laid_out(Pages(*pages), shards if pages[0].shape[1] % shards == 0 else 1)


def kernel_for(pool: Pool, step: plain.Step) -> Kernel | None:
    """The kernel that serves this case. It is called while tracing, and runs the first check of each case."""
    kernel = kernel_here()
    if kernel is None or kernel.NAME in _FAILED or not kernel.serves(pool, step):
        return None
    (_, kv_heads, _, page_size, size), (_, _, new, heads, _) = pool.shapes[0].shape, step.queries.shape
    case = Case(pool.shapes[0].dtype, heads, kv_heads, size, page_size, new, step.pattern.window, step.pattern.soft_cap)
    if fault := _fault(kernel, case):  # type: ignore[arg-type]
        _FAILED.add(kernel.NAME)
        warn(f"{kernel.NAME} {fault}, so the engine uses the plain form of attention, which is slower")
        return None
    return kernel


@functools.cache
def _fault(kernel: Any, case: Case) -> str | None:
    lengths = [0, 3, case.page_size + 1, 5 * case.page_size + 7]
    with ThreadPoolExecutor(1) as thread:  # Another thread is outside the caller's trace.
        try:
            found = thread.submit(lambda: difference(kernel, *example(kernel, case, lengths))).result()
        except Exception as error:
            logging.getLogger("jaxgen").debug("%s has failed", kernel.NAME, exc_info=True)
            return f"does not run on this device ({type(error).__name__}: {error!s:.200})"
    return None if found <= TOLERANCE else f"differs from the plain form by {found:.2g} on this device"


def difference(kernel: Kernel, pool: Pool, step: plain.Step) -> float:
    """The largest difference between the two forms' results for real tokens."""
    ours, expected = (np.asarray(jax.jit(form.attend)(pool, step)[1]) for form in (kernel, plain))
    return float(np.abs(ours - expected)[np.asarray(step.mask)].max())


def example(kernel: Kernel | None, case: Case, lengths: list[int], seed: int = 0) -> tuple[Pool, plain.Step]:
    """Random pages and queries, for rows that hold so many tokens. A row with none is idle.

    The last two rows share their first page, if they both fill it.
    """
    rng, rows, size = np.random.default_rng(seed), len(lengths), case.page_size
    positions = np.array(lengths, np.int32)[:, None] + np.arange(case.new, dtype=np.int32)
    counts = positions[:, -1] // size + 1
    pages = np.zeros((rows, counts.max()), np.int32)
    pages[np.arange(counts.max()) < counts[:, None]] = rng.permutation(counts.sum())
    tiles, shared = np.full((1, 2), -1, np.int32), np.zeros(rows, np.int32)
    if rows > 1 and min(lengths[-2:]) >= size:
        pages[-1, 0], tiles[0], shared[-2:] = pages[-2, 0], (rows - 2, rows - 1), 1
    table: Any = pages, np.take_along_axis(pages, positions // size, axis=1), tiles, shared

    def vectors(count: int, slots: int) -> Any:
        return tuple(rng.standard_normal((2, count, case.kv_heads, 1, slots, case.head_size), "f4").astype(case.dtype))

    # Sharp attention, so that each result depends on which keys are seen.
    queries = 3 * case.head_size**-0.5 * rng.standard_normal((rows, 1, case.new, case.heads, case.head_size), "f4")
    mask = np.broadcast_to(positions[:, :1] > 0, positions.shape)
    inputs = jax.device_put((vectors(rows, case.new), queries, positions[:, None], mask[:, None], table))
    pool = Pages(*jax.device_put(vectors(counts.sum(), size)))
    pattern = Pattern(True, case.window, None, case.soft_cap)
    step = plain.Step(inputs[0], inputs[1], inputs[2], inputs[3], PageTable(*inputs[4]), pattern)
    return pool if kernel is None else kernel.laid_out(pool, 1), step
