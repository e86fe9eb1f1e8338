"""bitsandbytes' NormalFloat (Dettmers et al. 2023): 4-bit codes for the quantiles of a normal distribution."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxgen._core.json import parse_json
from jaxgen._core.pytree import PyTree, static
from jaxgen.models._formats.module import FLOATS, Module, Reader, require
from jaxgen.models._formats.packed import Packed, as_words
from jaxgen.models._formats.quantized import Quantized

_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
_STATE = "weight.quant_state.bitsandbytes__nf4"


class Nf4(PyTree, Packed):
    words: UInt32[Array, "*experts outputs words"]
    scales: Float[Array, "*experts outputs groups"]
    dtype: Any = static(default=None)

    array_dtypes: ClassVar = {"words": "uint32", "scales": "float32"}
    bits = 4

    def value(self, codes: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
        # A choice for each bit, since a gather would not fuse with the product.
        levels: Any = list(_LEVELS)
        for bit in (1, 2, 4, 8):
            is_set = codes & bit != 0
            levels = [jnp.where(is_set, odd, even) for even, odd in zip(levels[::2], levels[1::2], strict=True)]
        return levels[0]


def reader(settings: Mapping[str, Any]) -> Reader:
    require(settings, load_in_8bit=[None, False], load_in_4bit=[True], bnb_4bit_quant_type=["nf4"])
    return _read


def _read(module: Module, rows: slice) -> Quantized | None:
    if not module.has(_STATE):
        return None
    state = parse_json(module.tensor(_STATE, ["uint8"]).tobytes(), f"{module.name}.{_STATE}")
    size, count = state["blocksize"], module.outputs * module.share_of_inputs(8) * 8
    pairs = module.tensor("weight", None).reshape(-1).view(np.uint8)
    if state["shape"] != [module.outputs, module.inputs] or 2 * len(pairs) != count:
        raise ValueError(
            f"{module.name} has {2 * len(pairs)} codes in the shape {state['shape']}, and config.json implies "
            f"{module.outputs, module.inputs}"
        )
    if not np.allclose(module.tensor("weight.quant_map", FLOATS, (16,)), _LEVELS, rtol=0, atol=1e-6):
        raise ValueError(f"{module.name}.weight.quant_map does not hold the levels of NF4")

    # Blocks run on from one row into the next, so a group is what divides both.
    starts = np.arange(rows.start * module.inputs, rows.stop * module.inputs, math.gcd(module.inputs, size))
    scales = _scales(module, state, -(-count // size), starts // size)
    pairs = pairs.reshape(module.outputs, -1)[rows]
    arrays: Any = as_words(pairs >> 4 | pairs << 4), scales.astype(np.float32).reshape(len(pairs), -1)
    return Nf4(*arrays)


def _scales(module: Module, state: Mapping[str, Any], count: int, blocks: np.ndarray) -> np.ndarray:
    """The scales of some blocks. With double quantisation they are 8-bit codes, which are decoded here."""
    if (size := state.get("nested_blocksize")) is None:
        return module.tensor("weight.absmax", FLOATS, (count,))[blocks]
    levels = module.tensor("weight.nested_quant_map", FLOATS, (256,))
    codes = module.tensor("weight.absmax", ["uint8"], (count,))
    scales = module.tensor("weight.nested_absmax", FLOATS, (-(-count // size),))
    return levels[codes[blocks]] * scales[blocks // size] + np.float32(state["nested_offset"])
