"""MXFP4, in which gpt-oss is published: 4-bit floats, with a power of two for each 32 inputs."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8, UInt32

from jaxgen._core.pytree import PyTree, static
from jaxgen.models._formats.module import Module, Reader
from jaxgen.models._formats.packed import Packed, as_words
from jaxgen.models._formats.quantized import Quantized

_DOUBLED_MAGNITUDES = np.uint32(0xC8643210)
"""Twice 0, 0.5, 1, 1.5, 2, 3, 4 and 6, in four bits each, so that a shift looks one up."""


class Mxfp4(PyTree, Packed):
    """A code is a sign and a magnitude. A scale is the exponent of a float32."""

    words: UInt32[Array, "*experts outputs words"]
    scales: UInt8[Array, "*experts outputs groups"]
    dtype: Any = static(default=None)

    array_dtypes: ClassVar = {"words": "uint32", "scales": "uint8"}
    bits = 4

    def value(self, codes: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
        doubled = ((_DOUBLED_MAGNITUDES >> ((codes & 7) << 2)) & 15).astype(jnp.int32)
        return jnp.where(codes > 7, -doubled, doubled).astype(jnp.float32)

    def steps(self) -> Float[Array, "outputs groups"]:
        return jax.lax.bitcast_convert_type(self.scales.astype(jnp.uint32) << 23, jnp.float32) / 2


def reader(settings: Mapping[str, Any]) -> Reader:
    def read(module: Module, rows: slice) -> Quantized | None:
        if not module.has("blocks"):
            return None
        shape = module.outputs, module.share_of_inputs(32)
        blocks, scales = module.tensor("blocks", ["uint8"], (*shape, 16)), module.tensor("scales", ["uint8"], shape)
        arrays: Any = as_words(blocks[rows]), scales[rows]
        return Mxfp4(*arrays)

    return read
