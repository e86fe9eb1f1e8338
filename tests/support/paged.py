"""Random cases of attention over pages, their results by the formula, and kernels in place of the plain form."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen._core import programs
from jaxgen.models._caches.attention import storable
from jaxgen.models._kernels.paged import choice
from jaxgen.models._kernels.paged.layouts import Pages


@contextlib.contextmanager
def kernel_in_use(kernel, *, is_checked):
    """As if the default device had this kernel. Without a device, the check at its first use cannot run."""
    choice._fault.cache_clear()
    fault = choice._fault if is_checked else lambda kernel, case: None
    with mock.patch.multiple(choice, kernel_here=lambda: kernel, _FAILED=set(), _fault=fault):
        _forget_programs()
        yield
    _forget_programs()


@contextlib.contextmanager
def kernel_on_the_cpu(kernel):
    with kernel_in_use(kernel, is_checked=True), mock.patch.object(kernel, "PLATFORM", "cpu"):
        yield


def _forget_programs():
    programs._COMPILED._forms.clear()
    jax.clear_caches()


def random_step(kernel, case, lengths, *, has_sinks=False, seed=0):
    """Rows end in padding, and every slot past a row's last token has been given NaN as its key and its value."""
    pool, step = choice.example(None, case, lengths, seed)
    counts = np.maximum(case.new - np.arange(len(lengths)), 1)
    mask = np.asarray(step.mask) & (np.arange(case.new) < counts[:, None, None])
    is_stale = np.zeros((len(pool.keys), 1, case.page_size, 1, 1), bool)
    for row, end in enumerate(np.array(lengths) + mask.sum(axis=(1, 2))):
        if end % case.page_size:
            is_stale[step.table.pages[row, end // case.page_size], 0, end % case.page_size :] = True
    stale = (np.where(is_stale, np.nan, np.asarray(x, "f4").transpose(0, 2, 3, 1, 4)) for x in pool.shapes)
    pool = Pages(*storable(*map(jnp.asarray, stale), pool.keys))
    sinks = jnp.linspace(-1, 9, case.heads) if has_sinks else None
    step = step.replace(mask=jnp.asarray(mask), pattern=step.pattern.replace(sinks=sinks))
    return pool if kernel is None else kernel.laid_out(pool, 1), step


def in_numpy(pool, step):
    """The result for each real query, `[queries, heads, size]`."""
    step, pattern = jax.device_get(step), step.pattern
    held = [np.array(x[:, :, 0], "f8") for x in pool.take(step.table.pages)]
    results = np.zeros((0, *step.queries.shape[3:]))
    for row, _, index in np.argwhere(step.mask):
        position, query = step.positions[row, 0, index], step.queries[row, 0, index]
        for part, new in zip(held, step.new, strict=True):
            part[row, :, position] = new[row, :, 0, index]
        seen = slice(max(position + 1 - (pattern.window or 10**9), 0), position + 1)
        keys, values = (part[row, :, seen].repeat(len(query) // part.shape[1], axis=0) for part in held)
        scores = np.einsum("hd,hsd->hs", query, keys)
        weights = np.exp(scores if pattern.soft_cap is None else pattern.soft_cap * np.tanh(scores / pattern.soft_cap))
        total = weights.sum(axis=1) + (0 if pattern.sinks is None else np.exp(np.asarray(pattern.sinks)))
        results = np.append(results, [np.einsum("hs,hsd->hd", weights / total[:, None], values)], axis=0)
    return results
