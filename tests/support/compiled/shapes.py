"""A type checker for jaxtyping's import hook that checks only the shapes and dtypes of arrays.

Other types are mypy's job, and bad input must still reach the package's own errors. `Array` admits NumPy's arrays,
which stand in for JAX's wherever values are known on the host.
"""

import functools
import inspect
import types
import typing

import jax
import jaxtyping
import numpy as np


@functools.cache
def _for_any_array(annotation):
    return annotation.dtype[typing.Any, annotation.dim_str]


def _fits(value, annotation):
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple and isinstance(value, tuple) and len(members) == len(value) and ... not in members:
        return all(map(_fits, value, members))
    if not isinstance(value, jax.Array | np.ndarray):
        return True
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, member) for member in members if member is not type(None))
    is_array = isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)
    return not is_array or isinstance(value, _for_any_array(annotation))


def checked(function):
    signature = inspect.signature(function)

    def check(name, value, annotation):
        if not _fits(value, annotation):
            raise TypeError(f"{name} does not fit {annotation}")

    @functools.wraps(function)
    def wrapped(*arguments, **keywords):
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            check(name, value, signature.parameters[name].annotation)
        check("the result", result := function(*arguments, **keywords), signature.return_annotation)
        return result

    return wrapped
