"""Weights with a shape and no values, for programs that are only lowered or compiled."""

import jax
import jax.numpy as jnp

from jaxgen.models._formats.fp8 import Fp8
from jaxgen.models._formats.int8 import Int8
from jaxgen.models._formats.mxfp4 import Mxfp4


def abstract_weight(stored, kind=None, sharding_of=lambda stored, rank: None):
    """A weight of a bfloat16 model in this format. As in gpt-oss, MXFP4 is only for experts."""

    def array(dtype, shape=stored.shape):
        return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=sharding_of(stored, len(shape)))

    if kind is None or not stored.is_projection or (kind is Mxfp4 and stored.copies is None):
        return array("float32" if stored.is_precise else "bfloat16")
    *rows, inputs = stored.shape
    if kind is Int8:
        return Int8(array("int8"), array("float32", rows), jnp.dtype("bfloat16"))
    words, groups = inputs * kind.bits // 32, max(1, inputs // (128 if kind is Fp8 else 32))
    arrays = (array(dtype, (*rows, words if name == "words" else groups)) for name, dtype in kind.array_dtypes.items())
    return kind(*arrays, jnp.dtype("bfloat16"))
