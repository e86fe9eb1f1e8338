"""ATen's operations in JAX, for one token. Arguments have ATen's names, and results are cast to its dtype later."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Axes = int | Sequence[int] | None


def _along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


def _slice(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return jax.lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


def _slice_scatter(x: Array, new: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    if step != 1:
        return x.at[_along(x, dim, slice(start, end, step))].set(new)
    return jax.lax.dynamic_update_slice_in_dim(x, new.astype(x.dtype), slice(start, end).indices(x.shape[dim])[0], dim)


def _elements(index: Array, dim: int) -> tuple[Any, ...]:
    """The indices of `gather` and `scatter`, whose `index` may be smaller than the array on every axis."""
    grid: list[Any] = list(np.indices(index.shape, sparse=True))
    grid[dim] = index
    return tuple(grid)


def _scattered(values: Any, index: Array) -> Any:
    return values[tuple(map(slice, index.shape))] if jnp.ndim(values) else values


def _indices(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False) -> Array:
    at = x.at[_indices(indices)]
    return at.add(values) if accumulate else at.set(values)


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim=None, keepdim=False: reduce(x, axis=None if dim == () else dim, keepdims=keepdim)


def _extreme(reduce: Callable[..., Array], find: Callable[..., Array], pick: Callable[..., Array]) -> Any:
    """`max` and `min` are of all elements, of two arrays, or along an axis with the index."""

    def extreme(x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, int):
            return reduce(x, dim, keepdims=keepdim), find(x, dim, keepdims=keepdim)
        return reduce(x) if dim is None else pick(x, dim)

    return extreme


def _variance(x: Array, dim: Axes = None, *, correction: int = 1, keepdim: bool = False) -> Array:
    return jnp.var(x, dim, ddof=correction, keepdims=keepdim)


def _norm(x: Array, order: Any = 2, dim: Any = None, keepdim: bool = False) -> Array:
    return jnp.linalg.vector_norm(x, axis=dim, keepdims=keepdim, ord=order)


def _normalized(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    mean = x.mean(axes, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + eps)
    return (x - mean) * scale, mean, scale


def _affine(x: Array, weight: Array | None, bias: Array | None, shape: Sequence[int]) -> Array:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Array, Array, Array]:
    y, mean, scale = _normalized(x, tuple(range(-len(shape), 0)), eps)
    return _affine(y, weight, bias, shape), mean, scale


def _group_norm(x: Array, weight: Any, bias: Any, n: int, channels: int, size: int, groups: int, eps: float) -> Any:
    y, mean, scale = _normalized(x.reshape(n, groups, -1), (2,), eps)
    return _affine(y.reshape(n, channels, size), weight, bias, (-1, 1)).reshape(x.shape), mean[..., 0], scale[..., 0]


def _convolution(
    x: Array, weight: Array, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any, groups: int
) -> Array:
    if transposed:
        raise NotImplementedError("it uses a transposed aten.convolution, which the bridge lacks")
    pads = [(size, size) for size in padding]
    if x.ndim == 3 and groups == x.shape[1] == len(weight) and stride == dilation == (1,):
        # A filter for each channel, over a few tokens: these products fuse with their neighbours.
        x, taps = jnp.pad(x, [(0, 0), (0, 0), *pads]), weight.shape[2]
        y = jnp.stack([(x[..., at : at + taps] * weight[:, 0]).sum(-1) for at in range(x.shape[2] - taps + 1)], -1)
    else:
        y = jax.lax.conv_general_dilated(x, weight, stride, pads, rhs_dilation=dilation, feature_group_count=groups)
    return _affine(y, None, bias, (-1, *[1] * (x.ndim - 2)))


def _pad(x: Array, sizes: Sequence[int], value: float = 0) -> Array:
    """The sizes start at the last axis, and negative ones cut."""
    edges = [(before, after, 0) for before, after in zip(sizes[::2], sizes[1::2], strict=True)]
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(edges)) + edges[::-1])


def _top_k(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, Array]:
    values, indices = jax.lax.top_k(x if largest else -x, k, axis=dim)
    return values if largest else -values, indices


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: bool = True) -> tuple[Array, Array]:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _divide(a: Array, b: Array, rounding_mode: str | None = None) -> Array:
    return a // b if rounding_mode == "floor" else jnp.trunc(a / b) if rounding_mode else a / b


def _power(a: Any, b: Any) -> Array:
    return a ** int(b) if isinstance(b, float) and b.is_integer() and 0 < b < 8 else a**b


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _concatenate(parts: Sequence[Array], dim: int = 0) -> Array:
    return jnp.concatenate([part for part in parts if part.shape != (0,)] or parts, dim)


_SAME_IN_NUMPY = """
    abs bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh exp exp2 expm1 flip floor floor_divide fmod isinf
    isnan log log1p log2 logical_and logical_not logical_or logical_xor maximum minimum reciprocal remainder round sign
    sin sinh sqrt tan tanh trunc where
"""

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME_IN_NUMPY.split()},
    **{name: _reduction(getattr(jnp, name)) for name in ("all", "amax", "amin", "any", "argmax", "argmin", "mean")},
    **{name: getattr(jax.nn, name) for name in ("relu", "sigmoid", "silu")},
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "add": lambda a, b, alpha=1: a + _times(b, alpha),
    "addmm": lambda bias, a, b, beta=1, alpha=1: _times(bias, beta) + _times(a @ b, alpha),
    "arange": jnp.arange,
    "bmm": jnp.matmul,
    "broadcast": jnp.broadcast_to,
    "cat": _concatenate,
    "clamp": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    "cumsum": jnp.cumsum,
    "div": _divide,
    "eq": jnp.equal,
    "erf": jax.lax.erf,
    "full": jnp.full,
    "gather": lambda x, dim, index: x.at[_elements(index, dim)].get(mode="clip"),
    "ge": jnp.greater_equal,
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "getitem": lambda results, index: results[index],
    "gt": jnp.greater,
    "index": lambda x, indices: x[_indices(indices)],
    "index_put": _index_put,
    "index_select": lambda x, dim, index: jnp.take(x, index.reshape(-1), dim, mode="clip"),
    "le": jnp.less_equal,
    "leaky_relu": jax.nn.leaky_relu,
    "linalg_vector_norm": _norm,
    "logsumexp": _reduction(jax.nn.logsumexp),
    "lt": jnp.less,
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
    "max": _extreme(jnp.max, jnp.argmax, jnp.maximum),
    "min": _extreme(jnp.min, jnp.argmin, jnp.minimum),
    "mm": jnp.matmul,
    "mul": jnp.multiply,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "ne": jnp.not_equal,
    "neg": jnp.negative,
    "permute": jnp.transpose,
    "polar": lambda size, angle: jax.lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)),
    "pow": _power,
    "prod": _reduction(jnp.prod),
    "repeat": jnp.tile,
    "reshape": jnp.reshape,
    "rsqrt": lambda x: jax.lax.rsqrt(x.astype(jnp.float32)),
    "scatter": lambda x, dim, index, new: x.at[_elements(index, dim)].set(_scattered(new, index)),
    "scatter_add": lambda x, dim, index, new: x.at[_elements(index, dim)].add(_scattered(new, index)),
    "select": lambda x, dim, index: jax.lax.index_in_dim(x, index, dim % x.ndim, keepdims=False),
    "select_scatter": lambda x, new, dim, index: x.at[_along(x, dim, index)].set(new),
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "softplus": _softplus,
    "sort": _sort,
    "split_with_sizes": lambda x, sizes, dim=0: tuple(jax.lax.split(x, sizes, dim % x.ndim)),
    "stack": lambda parts, dim=0: jnp.stack(parts, dim),
    "sub": lambda a, b, alpha=1: a - _times(b, alpha),
    "sum": _reduction(jnp.sum),
    "t": jnp.transpose,
    "topk": _top_k,
    "transpose": jnp.swapaxes,
    "var": _variance,
    "view_as_complex": lambda x: jax.lax.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
}

_COPIES = ("_to_copy", "alias", "clone", "detach", "lift_fresh", "lift_fresh_copy")
RESHAPES = frozenset({*_COPIES, "_unsafe_view", "squeeze", "unsqueeze", "view"})
"""These keep the elements and their order, so their result's shape and dtype say all."""

FILLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros"), lambda *_: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), lambda *arguments: arguments[-1]),
}
"""These make an array of one number, which each function finds among the arguments."""

KNOWN = frozenset({*OPERATIONS, *RESHAPES, *FILLS, "attend", "copy", "embedding", "expand"})
