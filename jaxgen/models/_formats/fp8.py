"""8-bit floats with a scale for each block, as DeepSeek, Qwen and Mistral publish them."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxgen._core.pytree import PyTree, static
from jaxgen.models._formats.module import FLOATS, Module, Reader, require
from jaxgen.models._formats.packed import Packed, as_words
from jaxgen.models._formats.quantized import Quantized


class Fp8(PyTree, Packed):
    """A code is an E4M3 float. Each row has its own copy of its blocks' scales, so that it can be fused and sharded."""

    words: UInt32[Array, "*experts outputs words"]
    scales: Float[Array, "*experts outputs groups"]
    dtype: Any = static(default=None)

    array_dtypes: ClassVar = {"words": "uint32", "scales": "float32"}
    bits = 8

    def value(self, codes: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jax.lax.bitcast_convert_type(codes.astype(jnp.uint8), jnp.float8_e4m3fn).astype(jnp.float32)


def reader(settings: Mapping[str, Any]) -> Reader:
    require(settings, fmt=[None, "e4m3"], expert_dtype=[None, "fp8"])
    block = settings.get("weight_block_size", [128, 128])
    is_pair = isinstance(block, list) and len(block) == 2 and all(isinstance(size, int) and size > 0 for size in block)
    if block is not None and not (is_pair and block[1] % 4 == 0):
        raise ValueError(f"weight_block_size={block!r} in quantization_config must be a size and a multiple of 4")

    def read(module: Module, rows: slice) -> Quantized | None:
        if not module.has("weight_scale_inv"):
            return None
        module.skip("activation_scale")  # Activations are never quantised.
        module.share_of_inputs(4)
        codes = module.tensor("weight", ["float8_e4m3fn"], shape := (module.outputs, module.inputs))
        height, width = block or shape
        grid = -(-module.outputs // height), -(-module.inputs // width)
        scales = module.tensor("weight_scale_inv", [*FLOATS, "float8_e8m0fnu"], grid if block else None)
        if scales.size != math.prod(grid):
            raise ValueError(
                f"{module.name} has {scales.size} scales, and quantization_config has no weight_block_size"
            )
        # A row's last block may be narrower than the others, and groups are all of one size.
        starts = np.arange(0, module.inputs, math.gcd(module.inputs, width))
        scales = scales.reshape(grid)[np.arange(rows.start, rows.stop)[:, None] // height, starts // width]
        arrays: Any = as_words(codes[rows]), scales.astype(np.float32)
        return Fp8(*arrays)

    return read
