"""Reads the packed integers of the compressed-tensors library, as GPTQ and AWQ in llm-compressor write them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgen.models._formats.int4 import GroupedInt8, Int4
from jaxgen.models._formats.module import FLOATS, Module, Reader, require
from jaxgen.models._formats.packed import as_words
from jaxgen.models._formats.quantized import Quantized


def reader(settings: Mapping[str, Any]) -> Reader:
    require(settings, format=["pack-quantized"], kv_cache_scheme=[None], transform_config=[None, {}])
    require(settings.get("sparsity_config") or {}, format=[None, "dense"])
    schemes = []
    for group in (settings.get("config_groups") or {}).values():
        require(group, input_activations=[None], output_activations=[None], format=[None, "pack-quantized"])
        schemes.append(scheme := group.get("weights") or {})
        require(scheme, type=["int", None], num_bits=[4, 8], strategy=["group", "channel"])
        require(scheme, actorder=[None, False, "weight", "static"])

    def read(module: Module, rows: slice) -> Quantized | None:
        if not module.has("weight_packed"):
            return None
        words = module.tensor("weight_packed", ["int32"], (module.outputs, None))
        scales = module.tensor("weight_scale", FLOATS, (module.outputs, None))
        if (shape := module.tensor("weight_shape", None).tolist()) != [module.outputs, module.inputs]:
            raise ValueError(
                f"{module.name} has shape {shape}, and config.json implies {module.outputs, module.inputs}"
            )
        # The config picks modules by patterns over transformers' classes. Their tensors tell the schemes apart too.
        found = words.shape[1] * 32, scales.shape[1], not module.has("weight_zero_point")
        if not (fitting := [each for each in schemes if _layout(each, module.inputs) == found]):
            raise ValueError(f"the tensors of {module.name} fit no scheme in the config_groups of quantization_config")
        bits = fitting[0]["num_bits"]
        if words.shape[1] % scales.shape[1]:
            raise ValueError(f"{module.name} has groups of {fitting[0]['group_size']}, which fill no whole words")
        points = np.full(scales[rows].shape, 128) if found[2] else _points(module, rows, bits, scales.shape[1])
        arrays: Any = as_words(words[rows]), scales[rows].astype(np.float32), points.astype(np.uint8)
        return (Int4 if bits == 4 else GroupedInt8)(*arrays)

    return read


def _layout(scheme: Mapping[str, Any], inputs: int) -> tuple[int, float, bool]:
    """A row's bits and groups, and whether it lacks zero points."""
    groups = inputs / (scheme.get("group_size") or inputs) if scheme["strategy"] == "group" else 1
    return inputs * scheme["num_bits"], groups, scheme.get("symmetric", True)


def _points(module: Module, rows: slice, bits: int, groups: int) -> np.ndarray:
    """Zero points are packed along the outputs."""
    words = module.tensor("weight_zero_point", ["int32"], (-(-module.outputs * bits // 32), groups))
    index, start = np.divmod(np.arange(rows.start, rows.stop) * bits, 32)
    return ((words[index] >> start[:, None]) & (2**bits - 1)) << (8 - bits)
